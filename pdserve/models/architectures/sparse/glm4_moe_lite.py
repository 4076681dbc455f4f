"""GLM-4.7-Flash: DeepSeek-V3's layers, with no indexer."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures import deepseek_v3
from pdserve.models.spec import ModelSpec

NAMES = ("Glm4MoeLiteForCausalLM", "glm4_moe_lite")


def describe(config: dict[str, Any]) -> ModelSpec:
    return replace(deepseek_v3.describe({"first_k_dense_replace": 1} | config), model_type="glm4_moe_lite")

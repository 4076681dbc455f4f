"""Qwen3-Next: Qwen3.5's layers, with their input projections packed differently, and with experts."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures import qwen2_moe
from pdserve.models.architectures.hybrid import qwen3_5
from pdserve.models.spec import ModelSpec

NAMES = ("Qwen3NextForCausalLM", "qwen3_next")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec = qwen3_5.describe(config)
    experts = qwen2_moe.read_experts({"norm_topk_prob": True} | config) if config["num_experts"] else None
    recurrent = spec.recurrent and replace(spec.recurrent, packed_by_key_head=True)
    return replace(spec, model_type="qwen3_next", recurrent=recurrent, experts=experts)

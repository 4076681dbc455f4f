"""DeepSeek-V3, R1 and Kimi-K2: V2 with sigmoid scores and a bias on the choice of experts."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures import deepseek_v2
from pdserve.models.spec import ModelSpec

NAMES = ("DeepseekV3ForCausalLM", "deepseek_v3", "kimi_k2")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec = deepseek_v2.describe(config | {"topk_method": "noaux_tc"})
    assert spec.experts
    routing = replace(spec.experts.routing, biased=True, normalise=bool(config.get("norm_topk_prob", True)))
    return replace(spec, model_type="deepseek_v3", experts=replace(spec.experts, routing=routing))

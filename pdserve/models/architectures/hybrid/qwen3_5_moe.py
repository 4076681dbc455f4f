"""Qwen3.5 with Qwen2-MoE's experts in every layer."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures import qwen2_moe
from pdserve.models.architectures.hybrid import qwen3_5
from pdserve.models.spec import ModelSpec

NAMES = ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text")


def describe(config: dict[str, Any]) -> ModelSpec:
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    experts = qwen2_moe.read_experts(config | fixed)
    spec = qwen3_5.describe(config | {"intermediate_size": experts.shared_intermediate})
    return replace(spec, model_type="qwen3_5_moe_text", experts=experts)

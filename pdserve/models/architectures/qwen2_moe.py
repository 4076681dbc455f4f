"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a shared expert that has a gate of its own."""

from dataclasses import replace
from typing import Any

from pdserve.kernels.routing import Routing
from pdserve.models.spec import ExpertSpec, ModelSpec, base_spec, patterned_windows

NAMES = ("Qwen2MoeForCausalLM", "qwen2_moe")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec = base_spec(config, "qwen2_moe")
    if config.get("use_sliding_window"):
        limit = config.get("max_window_layers", 28)
        kinds = ["full_attention" if i % 2 or i >= limit else "sliding_attention" for i in range(spec.layers)]
        spec = replace(
            spec, **patterned_windows(config | {"layer_types": config.get("layer_types") or kinds}, 2)
        )
    return replace(spec, qkv_bias=bool(config.get("qkv_bias", True)), experts=read_experts(config))


def read_experts(config: dict[str, Any]) -> ExpertSpec:
    step, layers = int(config.get("decoder_sparse_step", 1)), int(config["num_hidden_layers"])
    return ExpertSpec(
        Routing(
            int(config["num_experts"]), int(config["num_experts_per_tok"]), bool(config.get("norm_topk_prob"))
        ),
        int(config["moe_intermediate_size"]),
        frozenset(range(step - 1, layers, step)) - set(config.get("mlp_only_layers") or ()),
        int(config["shared_expert_intermediate_size"]),
        shared="shared_expert",
        shared_gate=True,
    )

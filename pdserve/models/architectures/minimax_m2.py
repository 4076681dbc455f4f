"""MiniMax-M2: partial rope, one norm across all heads of q and of k, and sigmoid routing."""

from dataclasses import replace
from typing import Any

from pdserve.kernels.routing import Routing
from pdserve.models.spec import ExpertSpec, ModelSpec, base_spec

NAMES = ("MiniMaxM2ForCausalLM", "minimax_m2")


def describe(config: dict[str, Any]) -> ModelSpec:
    config = {"head_dim": 128, "rope_theta": 5e6} | config
    rotated = {"partial_rotary_factor": (config.get("rotary_dim") or config["head_dim"]) / config["head_dim"]}
    spec = base_spec(rotated | config, "minimax_m2", partial_rope=True)
    experts = ExpertSpec(
        Routing(
            int(config["num_local_experts"]), int(config["num_experts_per_tok"]), normalise=True, biased=True
        ),
        spec.intermediate,
        frozenset(range(spec.layers)),
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
        correction_bias="e_score_correction_bias",
    )
    return replace(spec, qk_norm_across_heads=True, experts=experts)

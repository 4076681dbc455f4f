"""GLM-4.5 to 4.7: grouped-query attention with partial rope, and DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from pdserve.kernels.routing import Routing
from pdserve.models.spec import ExpertSpec, ModelSpec, base_spec

NAMES = ("Glm4MoeForCausalLM", "glm4_moe")


def read_routing(config: dict[str, Any]) -> Routing:
    """Sigmoid scores, with a bias on the choice of experts."""
    return Routing(
        int(config["n_routed_experts"]),
        int(config["num_experts_per_tok"]),
        normalise=bool(config.get("norm_topk_prob", True)),
        scale=float(config.get("routed_scaling_factor", 1)),
        groups=int(config.get("n_group", 1)),
        top_groups=int(config.get("topk_group", 1)),
        biased=True,
    )


def describe(config: dict[str, Any]) -> ModelSpec:
    defaults = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
    spec = base_spec(defaults | config, "glm4_moe", partial_rope=True)
    width = int(config["moe_intermediate_size"])
    layers = frozenset(range(config.get("first_k_dense_replace", 1), spec.layers))
    return replace(
        spec,
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm=bool(config.get("use_qk_norm")),
        experts=ExpertSpec(read_routing(config), width, layers, width * config.get("n_shared_experts", 1)),
    )

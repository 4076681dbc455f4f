"""DeepSeek-V2: latent attention, shared experts and grouped routing."""

import math
from dataclasses import replace
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.kernels.routing import Routing
from pdserve.models.spec import ExpertSpec, LatentSpec, ModelSpec, base_spec

NAMES = ("DeepseekV2ForCausalLM", "deepseek_v2")


def describe(config: dict[str, Any]) -> ModelSpec:
    if config.get("attention_bias") or config.get("mlp_bias") or config.get("moe_layer_freq", 1) != 1:
        raise UsageError(
            "DeepSeek models with biases or a moe_layer_freq are not supported: use a published one"
        )
    spec = base_spec(
        config | {"head_dim": config["qk_rope_head_dim"], "num_key_value_heads": 1}, "deepseek_v2"
    )
    key_dim = int(config["qk_nope_head_dim"])
    gain = 1 + 0.1 * (spec.rope.get("mscale_all_dim") or 0) * math.log(max(spec.rope.get("factor", 1), 1))
    latent = LatentSpec(
        query_rank=config.get("q_lora_rank"),
        rank=int(config["kv_lora_rank"]),
        key_dim=key_dim,
        value_dim=int(config["v_head_dim"]),
        scale=gain**2 / math.sqrt(key_dim + spec.head_dim),
        interleaved=bool(config.get("rope_interleave", True)),
    )
    grouped = config.get("topk_method", "greedy") != "greedy"
    routing = Routing(
        int(config["n_routed_experts"]),
        int(config["num_experts_per_tok"]),
        normalise=False,
        scale=float(config.get("routed_scaling_factor", 1)),
        groups=int(config["n_group"]) if grouped else 1,
        top_groups=int(config["topk_group"]) if grouped else 1,
    )
    width = int(config["moe_intermediate_size"])
    layers = list(range(config.get("first_k_dense_replace", 0), spec.layers))
    if kinds := config.get("mlp_layer_types"):
        if len(kinds) < spec.layers or set(kinds) - {"dense", "sparse"}:
            raise ValueError("mlp_layer_types must say dense or sparse for each layer")
        layers = [layer for layer in range(spec.layers) if kinds[layer] == "sparse"]
    experts = ExpertSpec(routing, width, frozenset(layers), width * (config.get("n_shared_experts") or 0))
    return replace(spec, latent=latent, experts=experts)

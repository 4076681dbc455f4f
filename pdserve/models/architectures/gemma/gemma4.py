"""Gemma 4: Gemma 3's layers, with larger heads where attention is full, and a norm on the values.

Its other blocks are in models/gemma4.py.
"""

from dataclasses import replace
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.kernels.routing import Routing
from pdserve.models.architectures.gemma import gemma2
from pdserve.models.spec import ExpertSpec, GroupedQuerySpec, ModelSpec, read_rope

NAMES = ("Gemma4ForCausalLM", "gemma4_text", "Gemma4UnifiedForCausalLM", "gemma4_unified_text")

DEFAULTS = {
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "global_head_dim": 512,
    "final_logit_softcapping": None,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def describe(config: dict[str, Any]) -> ModelSpec:
    is_unified = config.get("model_type") == "gemma4_unified_text"
    config = DEFAULTS | (UNIFIED_DEFAULTS if is_unified else {}) | config
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or [
        "sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in layers
    ]
    spec = gemma2.describe(
        config
        | {
            "layer_types": [*kinds[:-1], "full_attention"],  # as Transformers reads it
            "rope_parameters": None,
            "query_pre_attn_scalar": 1,
            "attn_logit_softcapping": None,
            # With "vision", only an image's tokens see what follows them.
            "use_bidirectional_attention": config.get("use_bidirectional_attention") == "all",
        }
    )
    spec = replace(
        spec,
        model_type="gemma4_text",
        rope=_rope(config, "sliding_attention" if spec.window else "full_attention"),
        full_attention=_full_attention(config, spec),
        qk_norm=True,
        v_norm=True,
        norm_offset=0.0,
        layer_scalars=True,
        experts=_experts(config) if config.get("enable_moe_block") else None,
        shared_kv_layers=int(config.get("num_kv_shared_layers") or 0),
        double_wide_mlp=bool(config.get("use_double_wide_mlp")),
        per_layer_input=int(config["hidden_size_per_layer_input"] or 0),
    )
    if spec.per_layer_input and config["vocab_size_per_layer_input"] != spec.vocab_size:
        raise ValueError("vocab_size_per_layer_input differs from vocab_size")
    own = spec.layers - spec.shared_kv_layers
    if not 0 < own <= spec.layers or any(spec.kv_source(layer) is None for layer in layers[own:]):
        raise ValueError("num_kv_shared_layers leaves a layer with no earlier one of its kind")
    return spec


def _rope(config: dict[str, Any], kind: str) -> dict[str, Any]:
    rope = (config.get("rope_parameters") or ROPES)[kind]
    if rope.get("rope_type") != "proportional":
        return read_rope(config | {"rope_parameters": rope})
    if not 0 <= (share := float(rope.get("partial_rotary_factor", 1))) <= 1:
        raise ValueError(f"a partial_rotary_factor of {share}")
    sizes = {"rope_theta": float(rope["rope_theta"]), "factor": float(rope.get("factor", 1))}
    return {"rope_type": "proportional", "partial_rotary_factor": share} | sizes


def _full_attention(config: dict[str, Any], spec: ModelSpec) -> GroupedQuerySpec:
    """Published configs give these layers' sizes as global_head_dim, and newer ones as per_layer_config."""
    keys_as_values = bool(config.get("attention_k_eq_v"))
    usual = {"num_key_value_heads": spec.kv_heads, "head_dim": spec.head_dim}
    if "per_layer_config" in config:
        changes = {int(layer): each for layer, each in (config["per_layer_config"] or {}).items()}
        sizes = usual | changes.get(spec.layers - 1, {})
        for layer in range(spec.layers):
            expected = usual if spec.window and layer not in spec.full_layers else sizes
            if usual | changes.get(layer, {}) != expected or len(sizes) > len(usual):
                raise UsageError(
                    f"per_layer_config is not supported as it is for layer {layer}: use a model in which it "
                    "only gives all full-attention layers one head_dim and num_key_value_heads"
                )
        kv_heads, head_dim = sizes["num_key_value_heads"], sizes["head_dim"]
    else:
        kv_heads = (keys_as_values and config.get("num_global_key_value_heads")) or spec.kv_heads
        head_dim = config["global_head_dim"]
    if head_dim < 2 or head_dim % 2 or kv_heads < 1 or spec.heads % kv_heads:
        raise ValueError(f"full-attention layers cannot have {kv_heads} KV heads of {head_dim}")
    rope = _rope(config, "full_attention")
    return GroupedQuerySpec(spec.heads, int(kv_heads), int(head_dim), None, rope, keys_as_values)


def _experts(config: dict[str, Any]) -> ExpertSpec:
    return ExpertSpec(
        Routing(int(config["num_experts"]), int(config["top_k_experts"]), normalise=True),
        int(config.get("expert_intermediate_size") or config["moe_intermediate_size"]),
        frozenset(range(config["num_hidden_layers"])),
        router="router.proj",
        beside_mlp=True,
    )

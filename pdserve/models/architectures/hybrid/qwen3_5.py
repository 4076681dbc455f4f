"""Qwen3.5: three Gated DeltaNet layers to each layer of gated attention, which has partial rope."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, RecurrentSpec, base_spec

NAMES = ("Qwen3_5ForCausalLM", "qwen3_5_text")


def describe(config: dict[str, Any]) -> ModelSpec:
    defaults = {"head_dim": 256, "partial_rotary_factor": 0.25}
    spec = base_spec(defaults | config, "qwen3_5_text", partial_rope=True)
    layers, kinds = range(spec.layers), config.get("layer_types")
    if kinds and (len(kinds) < len(layers) or set(kinds) - {"linear_attention", "full_attention"}):
        raise ValueError("layer_types must say linear_attention or full_attention for each layer")
    period = int(config.get("full_attention_interval", 4))
    recurrent = RecurrentSpec(
        "delta",
        frozenset(i for i in layers if (kinds[i] == "linear_attention" if kinds else (i + 1) % period)),
        heads=int(config["linear_num_value_heads"]),
        key_heads=int(config["linear_num_key_heads"]),
        key_dim=int(config["linear_key_head_dim"]),
        value_dim=int(config["linear_value_head_dim"]),
        conv_width=int(config["linear_conv_kernel_dim"]),
    )
    bias = bool(config.get("attention_bias"))
    return replace(
        spec,
        recurrent=recurrent if recurrent.layers else None,
        attention_gate=bool(config.get("attn_output_gate", True)),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        norm_offset=1.0,
    )

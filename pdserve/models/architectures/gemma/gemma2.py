"""Gemma 2: a norm before and after each block, GELU, soft caps, and a window on every other layer."""

from dataclasses import replace
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.models.spec import ModelSpec, base_spec, patterned_windows

NAMES = ("Gemma2ForCausalLM", "gemma2")

# Published configs leave out the settings that have these values.
DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def describe(config: dict[str, Any]) -> ModelSpec:
    config = DEFAULTS | config
    if (activation := config.get("hidden_activation")) not in (None, "gelu_pytorch_tanh"):
        raise UsageError(f"the activation {activation} is not supported in Gemma: use gelu_pytorch_tanh")
    if config.get("use_bidirectional_attention"):
        raise UsageError("bidirectional attention is not supported: use a Gemma model that generates text")
    spec = base_spec(config | {"hidden_act": "silu"}, "gemma2")  # Gemma does not read hidden_act
    bias = bool(config.get("attention_bias"))
    return replace(
        spec,
        qkv_bias=bias,
        output_bias=bias,
        activation="gelu",
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=spec.hidden**0.5,
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        attention_soft_cap=float(config["attn_logit_softcapping"] or 0) or None,
        logit_soft_cap=float(config["final_logit_softcapping"] or 0) or None,
        **patterned_windows(config, config.get("sliding_window_pattern", 2)),
    )

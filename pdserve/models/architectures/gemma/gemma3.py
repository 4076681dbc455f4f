"""Gemma 3: Gemma 2 with norms on q and k, and five window layers in six, which have their own rope."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures.gemma import gemma2
from pdserve.models.spec import ModelSpec, read_rope

NAMES = ("Gemma3ForCausalLM", "gemma3_text")

DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
}


def describe(config: dict[str, Any]) -> ModelSpec:
    config = DEFAULTS | config
    ropes = config.get("rope_parameters") or {}
    # Transformers does not apply attn_logit_softcapping to Gemma 3, and no published model sets it.
    spec = gemma2.describe(
        config | {"rope_parameters": ropes.get("full_attention"), "attn_logit_softcapping": None}
    )
    local = {
        "rope_parameters": ropes.get("sliding_attention"),
        "rope_scaling": None,
        "rope_theta": config["rope_local_base_freq"],
    }
    return replace(spec, model_type="gemma3_text", qk_norm=True, window_rope=read_rope(config | local))

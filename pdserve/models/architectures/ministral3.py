"""Ministral 3: Mistral whose queries grow with the position, by the rope's `llama_4_scaling_beta`."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec

NAMES = ("Ministral3ForCausalLM", "ministral3")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec = base_spec({"head_dim": 128, "rms_norm_eps": 1e-5} | config, "ministral3")
    return replace(spec, window=config.get("sliding_window"))

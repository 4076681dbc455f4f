"""Mistral: Llama with an optional sliding window."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec

NAMES = ("MistralForCausalLM", "mistral")


def describe(config: dict[str, Any]) -> ModelSpec:
    return replace(base_spec(config, "mistral"), window=config.get("sliding_window", 4096))

"""Qwen2 and 2.5: biases on q, k and v."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec, qwen_windows

NAMES = ("Qwen2ForCausalLM", "qwen2")


def describe(config: dict[str, Any]) -> ModelSpec:
    return replace(base_spec(config, "qwen2"), qkv_bias=True, **qwen_windows(config))

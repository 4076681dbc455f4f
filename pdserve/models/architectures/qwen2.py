"""Qwen2 and 2.5: biases on q, k and v. Also the text model of Qwen2-VL and Qwen2.5-VL."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec, qwen_windows

NAMES = (
    "Qwen2ForCausalLM",
    "qwen2",
    "Qwen2VLForConditionalGeneration",
    "qwen2_vl",
    "qwen2_vl_text",
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    "qwen2_5_vl_text",
)


def describe(config: dict[str, Any]) -> ModelSpec:
    return replace(base_spec(config, "qwen2"), qkv_bias=True, **qwen_windows(config))

"""Qwen3: a norm on each head of q and k. Also the text model of Qwen3-VL."""

from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec, qwen_windows

NAMES = ("Qwen3ForCausalLM", "qwen3", "qwen3_vl_text")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec, bias = base_spec({"head_dim": 128} | config, "qwen3"), bool(config.get("attention_bias"))
    return replace(spec, qk_norm=True, qkv_bias=bias, output_bias=bias, **qwen_windows(config))

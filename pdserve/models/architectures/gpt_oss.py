"""gpt-oss: attention sinks, a window on every other layer, biases, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.kernels.routing import SWIGLU_ALPHA, Routing
from pdserve.models.spec import ExpertSpec, ModelSpec, base_spec, patterned_windows

NAMES = ("GptOssForCausalLM", "gpt_oss")


def describe(config: dict[str, Any]) -> ModelSpec:
    if config.get("swiglu_alpha", SWIGLU_ALPHA) != SWIGLU_ALPHA:
        raise UsageError(f"a swiglu_alpha other than {SWIGLU_ALPHA} is not supported: use a published model")
    spec, bias = base_spec(config, "gpt_oss"), bool(config.get("attention_bias", True))
    experts = ExpertSpec(
        # A softmax of the top k logits equals the top k of a softmax, normalised.
        Routing(int(config["num_local_experts"]), int(config["num_experts_per_tok"]), normalise=True),
        spec.intermediate,
        frozenset(range(spec.layers)),
        router="router",
        linear_bias=True,
        interleaved=True,
        swiglu_limit=float(config.get("swiglu_limit", 7)),
    )
    return replace(
        spec, qkv_bias=bias, output_bias=bias, sinks=True, experts=experts, **patterned_windows(config, 2)
    )

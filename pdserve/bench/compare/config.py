"""The flags that say what the two engines run."""

import shlex
from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError

# With one of these, a side would do other work than the comparison says.
RESERVED_FLAGS = ("--model", "--model-path", "--shape", "--row", "--json", "--single-rank", "--config")


@dataclass(frozen=True)
class CompareConfig:
    """Both engines"""

    model_path: str = setting("8b", "A built-in shape, a hub name or a folder.", "--model", "--shape")
    load_format: Literal["auto", "dummy"] = setting(
        "auto", "dummy gives random weights, which a built-in shape always has."
    )
    dtype: Literal["bfloat16", "float16", "float32"] = setting("bfloat16", "Of weights and activations.")
    quantization: Literal["fp8"] | None = setting(None, "Quantise the weights at load.")
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = setting("auto", "auto follows --dtype.")
    context_length: int | None = setting(
        None, "Maximum prompt plus output tokens. Default: the model's.", minimum=2
    )
    max_running_requests: int = setting(256, "Requests in a batch.", minimum=1)
    chunked_prefill_size: int | None = setting(
        None, "Prompt tokens in a step; vLLM counts its decodes too. Default: each engine's own.", minimum=1
    )


@dataclass(frozen=True)
class SidesConfig:
    """One engine"""

    vllm_python: str | None = setting(None, "A Python that has vLLM. Default: this one, if it has.")
    vllm_flags: str = setting("", "More of vLLM's engine flags, as in --vllm-flags='--enforce-eager'.")
    pdserve_flags: str = setting("", "More flags that both `pdserve bench engine` and `pdserve up` take.")


def split_flags(flag: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{flag} is not valid ({error}): quote it as a shell would") from None
    if reserved := next((word for word in words if word.partition("=")[0] in RESERVED_FLAGS), None):
        raise UsageError(f"{flag} cannot take {reserved}: both engines run the same model and rows")
    return words

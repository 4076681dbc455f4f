"""One file for each architecture: its `NAMES` in config.json, and `describe`, which gives its spec."""

import importlib
import logging
import pkgutil
from dataclasses import replace
from types import ModuleType
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.models.spec import ModelSpec, reading_config

log = logging.getLogger(__name__)

_ASSISTANTS = "Gemma 4's assistant drafters, which read their target's KV"
MOST_LAYERS = 1024  # layers are described one by one, so a mistaken count would take hours
# What pdserve lacks for some well-known families, by the start of their model_type.
MISSING = {
    "deepseek_v41": "the layers that DeepSeek-V4.1 adds to V4",
    "gemma4_assistant": _ASSISTANTS,
    "gemma4_unified_assistant": _ASSISTANTS,
    "paligemma": "bidirectional attention over the prompt",
}


class UnknownArchitecture(UsageError):
    """No file describes it, though Transformers' layers may still serve it."""

    def __init__(self, name: str | None, known: str) -> None:
        super().__init__(f"the architecture {name} is not supported: use one of {known}")
        self.name = name


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings. A model with a vision tower nests them, and keeps a few outside."""
    if not config.get("text_config"):
        return config
    shared = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    return config["text_config"] | outer


def _families() -> dict[str, ModuleType]:
    """By each of their names. Related families may share a folder, and a file of helpers with no `NAMES`."""
    families: dict[str, ModuleType] = {}
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        for name in getattr(module, "NAMES", ()):
            if (other := families.setdefault(name, module)) is not module:
                log.warning(
                    "%s is described by %s, so %s is ignored for it", name, other.__name__, found.name
                )
    return families


def parse_spec(config: dict[str, Any]) -> ModelSpec:
    families = _families()
    with reading_config("model"):
        wanted, text = _name(config), text_config(config)
        for family, missing in MISSING.items():
            if any(str(each.get("model_type")).startswith(family) for each in (config, text)):
                raise UsageError(
                    f"the architecture {wanted} is not supported, because pdserve has no support for "
                    f"{missing}: use a family that docs/models.md lists"
                )
        if int(text.get("num_hidden_layers") or 0) > MOST_LAYERS:
            raise ValueError(f"more than {MOST_LAYERS} layers")
        if module := families.get(str(_name(text))):
            spec = module.describe(text)
            if not spec.layer_windows:
                raise UsageError("models with no attention layer are not supported: use a hybrid one")
            routing = spec.experts.routing if spec.experts else None
            if routing and not 1 <= routing.top_k <= routing.experts:
                raise ValueError(f"a token cannot choose {routing.top_k} of {routing.experts} experts")
            return _with_tying(spec, config)
    known = ", ".join(dict.fromkeys(each.NAMES[0] for each in families.values()))
    raise UnknownArchitecture(wanted, known)


def _name(config: dict[str, Any]) -> str | None:
    name = (config.get("architectures") or [config.get("model_type")])[0]
    # Copies of V3.2 get V3's name so that older tools load them. Dense attention would give other answers.
    if name in ("DeepseekV3ForCausalLM", "deepseek_v3") and config.get("index_topk"):
        return "DeepseekV32ForCausalLM"
    return name


def _with_tying(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    """Where the outer and the nested config disagree about tied embeddings, the checkpoint decides."""
    nested = (config.get("text_config") or {}).get("tie_word_embeddings")
    if nested is None or nested == spec.tied_embeddings:
        return spec
    return replace(spec, tied_embeddings=False, head_is_optional=True)

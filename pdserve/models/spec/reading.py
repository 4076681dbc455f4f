"""Reading the settings that many architectures' config.json files have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.models.formats.settings import read_quantization
from pdserve.models.spec.model import ModelSpec

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.pop("type", None) or "default"
    if rope["rope_type"] == "mrope":  # its three position axes are equal for text
        rope["rope_type"] = "default"
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 10000.0
    rope.setdefault("rope_theta", theta)
    if rope["rope_type"] not in ROPE_TYPES:
        raise UsageError(
            f"rope scaling of type {rope['rope_type']} is not supported: use a model with one of "
            f"{', '.join(ROPE_TYPES)}"
        )
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope["rope_type"] != "default":
        rope["factor"] = float(rope["factor"])
    return rope


def patterned_windows(config: dict[str, Any], period: int) -> dict[str, Any]:
    """A spec's `window` and `full_layers`: by `layer_types`, or else every `period`-th layer is full."""
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    if kinds and (len(kinds) < len(layers) or set(kinds) - {"sliding_attention", "full_attention"}):
        raise ValueError("layer_types must say sliding_attention or full_attention for each layer")
    full = frozenset(
        layer
        for layer in layers
        if (kinds[layer] == "full_attention" if kinds else (layer + 1) % period == 0)
    )
    if len(full) == len(layers):
        return {"window": None}
    return {"window": int(config["sliding_window"]), "full_layers": full}


def qwen_windows(config: dict[str, Any]) -> dict[str, Any]:
    """A spec's `window` and `full_layers`, from the settings that Qwen's models have."""
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    full = frozenset(
        layer
        for layer in layers
        if (kinds[layer] != "sliding_attention" if kinds else layer < config.get("max_window_layers", 28))
    )
    if not config.get("use_sliding_window") or not config.get("sliding_window") or len(full) == len(layers):
        return {"window": None}
    return {"window": int(config["sliding_window"]), "full_layers": full}


def qwen_window(config: dict[str, Any]) -> int | None:
    """For an architecture whose layers are all alike. Users' own files may call it."""
    windows = qwen_windows(config)
    if windows.get("full_layers"):
        raise UsageError(
            "only some layers have a sliding window: use qwen_windows in this architecture's file"
        )
    return windows["window"]


def base_spec(config: dict[str, Any], model_type: str, partial_rope: bool = False) -> ModelSpec:
    """The fields that all architectures name alike. Each one's file changes the rest."""
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UsageError(
            f"the activation {config['hidden_act']} is not supported natively: try --model-impl transformers"
        )
    if (config.get("sliding_window") or 0) < 0:
        raise ValueError("sliding_window is negative")
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    rope = read_rope(config)
    rotated = float(rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1)
    if rotated != 1 and not partial_rope:
        raise UsageError(
            f"partial rotary embeddings are not supported in {model_type} models: use one that rotates "
            "whole heads"
        )
    head_dim = int(config.get("head_dim") or hidden // heads)
    rotary_dim = int(head_dim * rotated)
    if rotated != 1 and (rotary_dim % 2 or not 0 < rotary_dim < head_dim):
        raise ValueError(f"rope cannot turn {rotary_dim} of a head's {head_dim} dimensions")
    positions = int(config["max_position_embeddings"])
    if rope["rope_type"] == "yarn":  # YaRN is switched on by hand, without raising the stated length
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelSpec(
        model_type=model_type,
        layers=int(config["num_hidden_layers"]),
        hidden=hidden,
        intermediate=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        vocab_size=int(config["vocab_size"]),
        max_positions=positions,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        stored_dtype=str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        quantization=read_quantization(config.get("quantization_config")),
        rotary_dim=None if rotated == 1 else rotary_dim,
    )


@contextmanager
def reading_config(owner: str) -> Iterator[None]:
    """Name a missing or bad value in the config.json of a model or a head."""
    try:
        yield
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}: restore the file from the {owner}'s source") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(
            f"config.json has a bad value ({error}): restore it from the {owner}'s source"
        ) from error

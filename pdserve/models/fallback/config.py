"""Finds the class that Transformers has for a config.json, and refuses what the config alone rules out."""

import inspect
from typing import Any

import transformers

from pdserve.models.fallback.spec import one_line, refusal

# Settings with which Transformers would load code from the hub, read other files, or change its outputs.
IGNORED = (
    "attn_implementation",
    "experts_implementation",
    "auto_map",
    "transformers_weights",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
)
PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
# What a model has if one of these words is in its other layer types.
LAYER_WORDS = {
    "chunked": "chunked attention",
    "conv": "convolution layers",
    "linear": "recurrent layers",
    "mamba": "recurrent layers",
    "hybrid": "recurrent layers",
    "recurrent": "recurrent layers",
    "sparse": "sparse attention",
    "indexed": "sparse attention",
    "compressed": "sparse attention",
}
# What a model has if one of these settings is on. The last three show only in long sequences.
FEATURE_SETTINGS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi position biases",
    "num_kv_shared_layers": "KV that is shared between layers",
    "index_topk": "sparse attention",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "an attention temperature that ignores the tokens' positions",
}


def resolve(settings: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config. Both are Transformers' own, and never from the model's repository."""
    kind, stated = str(settings.get("model_type")), (settings.get("architectures") or [None])[0]
    name = stated or kind
    if kind not in transformers.CONFIG_MAPPING:
        raise refusal(
            name,
            f"Transformers {transformers.__version__} has no model of type {kind}, and a model's own code "
            "is never run",
            "upgrade Transformers, or use a family that docs/models.md lists",
        )
    if any(each.get("quantization_config") for each in (settings, settings.get("text_config") or {})):
        raise refusal(name, "the checkpoint is quantised", "use its 16-bit version")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_cleaned(settings))
    except Exception as error:  # its validation raises errors of many kinds
        cause = f"Transformers rejects its config.json ({one_line(error)})"
        raise refusal(name, cause, "restore the file from the model's source") from None
    if feature := _unsupported_feature(config) or _unsupported_feature(config.get_text_config()):
        raise refusal(name, f"it has {feature}")
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    chosen = next((each for each in classes if stated in (None, each.__name__)), None)
    if not chosen:
        known = f"is {classes[0].__name__}" if classes else "does not exist"
        raise refusal(name, f"Transformers' text-generating decoder for the type {kind} {known}")
    # This is checked before a model is built, because building some of these downloads kernels.
    if config.get_text_config() is config and not hasattr(
        inspect.getmodule(chosen), "ALL_ATTENTION_FUNCTIONS"
    ):
        raise refusal(name, "its layers do not use Transformers' attention interface")
    return chosen, config


def longest_context(name: str, config: Any) -> tuple[int, str | None]:
    """The most positions that can be served, and why if the model itself has more."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 2:
        raise refusal(
            name, "its config.json has no max_position_embeddings", "add the model's longest context"
        )
    rope = getattr(text, "rope_parameters", None) or {}
    # Dynamic rope needs no limit here: it changes only beyond max_position_embeddings.
    for each in [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))]:
        original = each.get("original_max_position_embeddings") or positions
        if (each.get("rope_type") == "longrope" or "long_mscale" in each) and original < positions:
            return (
                original,
                "in a longer sequence its rope (longrope) changes the keys that are already cached",
            )
    return positions, None


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if "__float__" in value:  # how Transformers saves infinity
        return float(value["__float__"])
    kept = (key for key in value if key not in IGNORED and not str(key).startswith("_"))
    return {key: _cleaned(value[key]) for key in kept}


def _unsupported_feature(config: Any) -> str | None:
    for kind in sorted(set(getattr(config, "layer_types", None) or ()) - PLAIN_LAYERS):
        feature = next((feature for word, feature in LAYER_WORDS.items() if word in kind), "unknown layers")
        return f"{feature} ({kind})"
    return next((feature for key, feature in FEATURE_SETTINGS.items() if getattr(config, key, None)), None)

"""A model's shape and variant, read from its config.json."""

from dataclasses import dataclass
from typing import Any

from pdserve.common.errors import UsageError

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope: dict[str, Any]  # rope_type, rope_theta and that type's parameters
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    window: int | None
    stored_dtype: str
    stored_fp8: bool

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden * (attention + 3 * self.intermediate)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden * (1 if self.tied_embeddings else 2)


def _model_type(config: dict[str, Any]) -> str:
    names = config.get("architectures") or []
    if names and names[0] in ARCHITECTURES:
        return ARCHITECTURES[names[0]]
    if not names and config.get("model_type") in ARCHITECTURES.values():
        return str(config["model_type"])
    found = names[0] if names else config.get("model_type")
    raise UsageError(f"the architecture {found} is not supported: use one of {', '.join(ARCHITECTURES)}")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.pop("type", None) or "default"
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 10000.0
    rope.setdefault("rope_theta", theta)
    if rope["rope_type"] not in ROPE_TYPES:
        raise UsageError(
            f"rope scaling of type {rope['rope_type']} is not supported: use a model with one of "
            f"{', '.join(ROPE_TYPES)}"
        )
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise UsageError("partial rotary embeddings are not supported: use a model that rotates whole heads")
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope["rope_type"] != "default":
        rope["factor"] = float(rope["factor"])
    return rope


def _window(config: dict[str, Any], model_type: str) -> int | None:
    if model_type == "mistral":
        return config.get("sliding_window", 4096)
    if not config.get("use_sliding_window") or not config.get("sliding_window"):
        return None
    layers = range(config["num_hidden_layers"])
    sliding = [kind == "sliding_attention" for kind in config.get("layer_types") or []] or [
        layer >= config.get("max_window_layers", 28) for layer in layers
    ]
    if any(sliding) and not all(sliding):
        raise UsageError(
            "a sliding window on only some layers is not supported: set use_sliding_window to false in "
            "config.json and keep --context-length within the window"
        )
    return int(config["sliding_window"]) if all(sliding) else None


def _is_fp8(config: dict[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    if not quantization:
        return False
    method = quantization.get("quant_method")
    schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    plain = all(
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        and scheme.get("strategy") in ("tensor", "channel")
        for scheme in schemes
    )
    if method not in FP8_METHODS or not plain or quantization.get("weight_block_size"):
        raise UsageError(
            f"this checkpoint's {method} quantisation is not supported: use its 16-bit version, or fp8 "
            "with per-tensor or per-channel scales"
        )
    return True


def parse_spec(config: dict[str, Any]) -> ModelSpec:
    try:
        return _parse(config, _model_type(config))
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}: restore the file from the model's source") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(
            f"config.json has a bad value ({error}): restore it from the model's source"
        ) from None


def _parse(config: dict[str, Any], model_type: str) -> ModelSpec:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UsageError(f"the activation {config['hidden_act']} is not supported: use a model with silu")
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    rope = _rope(config)
    positions = int(config["max_position_embeddings"])
    if rope["rope_type"] == "yarn":  # YaRN is switched on by hand, without raising the stated length
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    attention_bias = model_type in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return ModelSpec(
        model_type=model_type,
        layers=int(config["num_hidden_layers"]),
        hidden=hidden,
        intermediate=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=int(config.get("head_dim") or (128 if model_type == "qwen3" else hidden // heads)),
        vocab_size=int(config["vocab_size"]),
        max_positions=positions,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        qkv_bias=attention_bias or model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=model_type == "llama" and bool(config.get("mlp_bias")),
        qk_norm=model_type == "qwen3",
        window=_window(config, model_type),
        stored_dtype=str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        stored_fp8=_is_fp8(config),
    )

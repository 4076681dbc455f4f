"""How a checkpoint takes images, read from its config.json and its processor's settings."""

import hashlib
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.images.prompt import FixedSize, ImageRule, NativeSize, Tiles, TokenBudget
from pdserve.common.system.extras import how_to_install
from pdserve.models.fallback.spec import FallbackSpec
from pdserve.models.spec import ModelSpec, reading_config

Settings = dict[str, Any]
FAMILIES = "SmolVLM, Qwen3-VL, Qwen3.5, Gemma 3 and Gemma 4"
# By model_type. A family has a describer here, a tower and a processor.
FAMILY_OF = {
    **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen"),
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}
MOST_TILED_PIXELS = 4096  # along a side; beyond it, Transformers scales an image down a second time


class NoImages(Exception):
    """Why a model that has a vision tower serves only text."""


@dataclass(frozen=True)
class VisionSpec:
    settings: Settings  # all of config.json
    processor: Settings  # of the image processor
    rule: ImageRule
    most_tokens: int  # of one image
    layers: int  # of the tower
    parameters: int  # roughly
    depth: int = 1  # features for each token: its embedding, and one for each first layer that adds one
    rope_sections: tuple[int, ...] = ()  # with multi-axis rope: the frequencies of time, height and width
    both_ways: Literal["no", "windows", "all"] = "no"  # the layers in which an image's tokens see later ones
    pad_token: int | None = None  # stands for an image's tokens in per-layer embeddings

    @property
    def fingerprint(self) -> str:
        """Of all but the weights that decides an image's features."""
        tower = {key: value for key, value in self.settings["vision_config"].items() if "dtype" not in key}
        tower.pop("transformers_version", None)
        text = json.dumps([tower, self.processor, repr(self.rule), self.both_ways], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Model(NamedTuple):
    settings: Settings
    processor: Settings  # all of processor_config.json
    spec: ModelSpec
    most_tokens: int | None  # --max-image-tokens

    @property
    def tower(self) -> Settings:
        return self.settings["vision_config"]

    def describe(
        self, rule: Callable[..., ImageRule], most_tokens: int, patches: int, defaults: tuple[int, int, int]
    ) -> VisionSpec:
        """With the `patches` that make one token, and the tower's default layers, width and MLP width."""
        layers = int(self.tower.get("depth") or self.tower.get("num_hidden_layers") or defaults[0])
        hidden = int(self.tower.get("hidden_size") or defaults[1])
        mlp = int(self.tower.get("intermediate_size") or defaults[2])
        parameters, token = layers * hidden * (4 * hidden + 2 * mlp), self.spec.active_parameters
        work = {
            "token_work": patches * parameters / token,
            "pair_work": 2 * patches**2 * hidden * layers / token,
        }
        images = self.processor["image_processor"]
        return VisionSpec(self.settings, images, rule(**work), most_tokens, layers, parameters)


def _smolvlm(model: _Model) -> VisionSpec:
    images, token = model.processor["image_processor"], int(model.settings.get("image_token_id", 128257))
    tile, patches = int(images["max_image_size"]["longest_edge"]), model.settings.get("scale_factor", 2) ** 2
    longest = int(images["size"]["longest_edge"]) if images.get("do_image_splitting", True) else 0
    if longest > MOST_TILED_PIXELS:
        raise NoImages(f"its processor's longest_edge is beyond {MOST_TILED_PIXELS}")
    tile_tokens = (tile // int(model.tower.get("patch_size", 32))) ** 2 // patches

    def rule(**work: Any) -> Tiles:
        return Tiles(longest, tile, tile_tokens, marker=token, placeholder=token, **work)

    return model.describe(rule, ((-(-longest // tile)) ** 2 + 1) * tile_tokens, patches, (12, 1152, 3072))


def _qwen(model: _Model) -> VisionSpec:
    images, token = model.processor["image_processor"], int(model.settings.get("image_token_id", 151655))
    merge = int(images.get("merge_size", 2))
    square = int(images.get("patch_size", 14)) * merge
    least = int(images.get("min_pixels") or images["size"]["shortest_edge"])
    most = int(images.get("max_pixels") or images["size"]["longest_edge"])
    most = min(most, model.most_tokens * square**2) if model.most_tokens else most
    least = min(least, most)

    def rule(**work: Any) -> NativeSize:
        return NativeSize(square, least, most, marker=token, placeholder=token, **work)

    # Rounding can take a narrow image beyond the limit, as each side has at least one token.
    narrow = max(int((200 * most) ** 0.5) // square, 2 * least // square**2 + 30)
    vision = model.describe(rule, max(most // square**2, narrow), merge**2, (27, 1152, 4304))
    is_hybrid = model.settings["model_type"].startswith("qwen3_5")
    added = () if is_hybrid else model.tower.get("deepstack_visual_indexes", (8, 16, 24))
    limits = {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": None, "max_pixels": None}
    return replace(
        vision,
        processor=images | limits,
        depth=1 + sum(layer < vision.layers for layer in added),
        rope_sections=tuple(
            model.spec.rope.get("mrope_section") or ((11, 11, 10) if is_hybrid else (24, 20, 20))
        ),
    )


def _gemma3(model: _Model) -> VisionSpec:
    settings, tokens = model.settings, int(model.settings.get("mm_tokens_per_image", 256))
    if model.processor["image_processor"].get("do_pan_and_scan"):
        raise NoImages("its processor has do_pan_and_scan, which is not supported")

    def rule(**work: Any) -> FixedSize:
        closing, marker = settings.get("eoi_token_index", 256000), settings.get("boi_token_index", 255999)
        placeholder = settings.get("image_token_index", 262144)
        return FixedSize(tokens, closing, marker=marker, placeholder=placeholder, **work)

    patches = (int(model.tower.get("image_size", 224)) // int(model.tower.get("patch_size", 16))) ** 2
    return replace(model.describe(rule, tokens, patches // tokens, (12, 768, 3072)), both_ways="all")


def _gemma4(model: _Model) -> VisionSpec:
    settings, images, text = model.settings, model.processor["image_processor"], model.settings["text_config"]
    pooling, tokens = int(images.get("pooling_kernel_size", 3)), int(images.get("max_soft_tokens", 280))

    def rule(**work: Any) -> TokenBudget:
        ends = settings.get("boi_token_id", 255999), settings.get("eoi_token_id", 258882)
        token, square = settings.get("image_token_id", 258880), int(images.get("patch_size", 16)) * pooling
        return TokenBudget(square, tokens, *ends, marker=token, placeholder=token, **work)

    vision = model.describe(rule, tokens, pooling**2, (16, 768, 3072))
    both_ways = text.get("use_bidirectional_attention") == "vision"
    return replace(
        vision, both_ways="windows" if both_ways else "no", pad_token=text.get("pad_token_id") or 0
    )


_DESCRIBERS = {"smolvlm": _smolvlm, "qwen": _qwen, "gemma3": _gemma3, "gemma4": _gemma4}


def describe_vision(
    config: ModelConfig, settings: Settings, processor: Settings, spec: ModelSpec
) -> VisionSpec | None:
    """None for a model with no vision tower. Raises NoImages for one whose tower is not served."""
    kind = str(settings.get("model_type"))
    if not settings.get("vision_config"):
        return None
    if config.language_model_only:
        raise NoImages("its workers have --language-model-only")
    if kind not in FAMILY_OF:
        raise NoImages(f"the vision tower of {kind} is not supported, only those of {FAMILIES}")
    if isinstance(spec, FallbackSpec):
        raise NoImages("images need pdserve's own layers, and it runs with --model-impl transformers")
    if not processor.get("image_processor"):
        raise NoImages("its checkpoint has no preprocessor_config.json")
    if not importlib.util.find_spec("transformers"):
        raise NoImages(f"its workers lack Transformers: {how_to_install('transformers')}")
    if processor["image_processor"].get("do_resize") is False:
        raise NoImages("its processor has do_resize off, which is not supported")
    with reading_config("model"):
        vision = _DESCRIBERS[FAMILY_OF[kind]](_Model(settings, processor, spec, config.max_image_tokens))
    if config.max_image_tokens and not isinstance(vision.rule, NativeSize):
        raise UsageError(
            "--max-image-tokens is for Qwen's models, whose images keep their size: leave it out"
        )
    if not 0 <= vision.rule.placeholder < spec.vocab_size:
        raise NoImages("its image token is outside its vocabulary")
    return vision

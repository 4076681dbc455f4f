"""A model's files, from a folder or the hub, and the card that describes it to routers."""

import importlib.util
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdserve.common.card import ModelCard
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import Folder, locate
from pdserve.common.system.extras import how_to_install
from pdserve.models.architectures import UnknownArchitecture, parse_spec, text_config
from pdserve.models.fallback.spec import refusal
from pdserve.models.formats.settings import SETTINGS_FILES
from pdserve.models.loading.pooling_files import MODULES, DenseLayer, read_pooling, without_head
from pdserve.models.shapes import SHAPES
from pdserve.models.spec import ModelSpec, reading_config
from pdserve.models.vision.spec import NoImages, VisionSpec, describe_vision

log = logging.getLogger(__name__)

TEXT_FILES = [
    *SETTINGS_FILES,
    MODULES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    # These are the only named templates that a request can select.
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
UNSHARDED_WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
USER_TURN = "<｜User｜>"  # in DeepSeek's chats, no other token marks the end of the system message


@dataclass(frozen=True)
class ModelFiles:
    spec: ModelSpec
    card: ModelCard
    source: Folder | None  # of the weights; None for dummy ones
    dense: tuple[DenseLayer, ...] = ()  # an embedding model's projections
    vision: VisionSpec | None = None

    @property
    def weights(self) -> Path | None:
        return self.source.path if self.source else None

    def turn_ends(self) -> frozenset[int]:
        """The tokens that end a chat's messages."""
        text = self.card.tokenizer_json if self.spec.compressed else None  # parsing it takes a while
        added = json.loads(text or "{}").get("added_tokens") or []
        openers = [each["id"] for each in added if each["content"] == USER_TURN]
        return frozenset([*self.card.eos_token_ids, *openers])


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} ({error}): it must be readable UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON ({error}): fix it or fetch it again") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} is not a JSON object: fix it or fetch it again")
    return value


def shard_names(folder: Path) -> list[str]:
    """The files that the checkpoint's index names, or none if it has no index."""
    index = read_json(folder / WEIGHT_INDEX).get("weight_map") or {}
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise UsageError(f"{folder / WEIGHT_INDEX} does not map tensors to files: fetch it again")
    return sorted(set(index.values()))


def fetch_weights(source: Folder) -> None:
    source.fetch([WEIGHT_INDEX])
    if shards := shard_names(source.path):
        source.fetch(shards)
        return
    source.fetch([UNSHARDED_WEIGHTS])
    if not (source.path / UNSHARDED_WEIGHTS).exists():  # only a listing can name shards that have no index
        source.fetch(source.listed("model*.safetensors"))


def _fetch_text(source: Folder) -> Path:
    source.fetch(TEXT_FILES)
    return source.path


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    found = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    templates = (
        {"default": found} if isinstance(found, str) else {t["name"]: t["template"] for t in found or []}
    )
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = _text(path)
    if (folder / "chat_template.jinja").exists():
        templates["default"] = _text(folder / "chat_template.jinja")
    return templates


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _tokenizer(folder: Path, vocab_size: int) -> tuple[str, dict[str, str], dict[str, str], list[int]]:
    """The tokenizer's JSON, chat templates, special tokens and end-of-sequence ids."""
    from tokenizers import Tokenizer

    if not (folder / "tokenizer.json").exists():
        raise UsageError(
            f"{folder} has no tokenizer.json: name a tokenizer with --tokenizer-path, or serve token ids "
            "with --skip-tokenizer-init"
        )
    text = _text(folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises the base class
        raise UsageError(f"{folder / 'tokenizer.json'} is damaged ({error}): fetch it again") from None
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocab_size:
        raise UsageError(
            f"the tokenizer in {folder} has {size} tokens, but the model only {vocab_size}: name the model's "
            "own with --tokenizer-path"
        )
    settings = {
        **read_json(folder / "special_tokens_map.json"),
        **read_json(folder / "tokenizer_config.json"),
    }
    special = _special_tokens(settings)
    eos = tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
    eos_ids = [eos] if eos is not None and eos < vocab_size else []
    return text, _chat_templates(folder, settings), special, eos_ids


def _has_encoder(settings: dict[str, Any]) -> bool:
    """The common cases, which need no Transformers to tell. Its trial run finds the others."""
    kind = str(settings.get("model_type"))
    if settings.get("is_encoder_decoder") or "ForMaskedLM" in str(settings.get("architectures")):
        return True
    is_decoder = settings.get("is_decoder") or kind.endswith("decoder")
    return ("bert" in kind or kind in ("electra", "mpnet")) and not is_decoder


def _choose_spec(config: ModelConfig, settings: dict[str, Any]) -> ModelSpec:
    """The native spec, or that of Transformers' layers, as --model-impl says."""
    unknown = None
    if config.model_impl != "transformers":
        try:
            return parse_spec(settings)
        except UnknownArchitecture as error:
            if _has_encoder(settings):
                raise UsageError(
                    f"{config.model_path} is an encoder or has one ({error.name}), and only decoders are "
                    "served: use a family that docs/models.md lists"
                ) from None
            if config.model_impl == "native":
                raise
            unknown = error
    if not importlib.util.find_spec("transformers"):
        remedy = how_to_install("transformers")
        if unknown:
            raise UsageError(f"{unknown}; or, to run it with Transformers' layers, {remedy}")
        raise UsageError(f"--model-impl transformers needs Transformers: {remedy}")
    from pdserve.models.fallback.describe import describe  # it takes seconds to import

    with reading_config("model"):
        spec = describe(settings, config.context_length)
    if config.quantization == "fp8":
        raise refusal(spec.model_type, "its weights cannot be quantised", "leave out --quantization")
    if unknown:
        log.warning(
            "%s has no native implementation: using Transformers' layers, which are slower", unknown.name
        )
    return spec


def _vision(
    config: ModelConfig, settings: dict[str, Any], spec: ModelSpec, folder: Path | None
) -> tuple[VisionSpec | None, str]:
    """The vision tower, or else why one that the model has is not served."""
    processor = read_json(folder / "processor_config.json") if folder else settings.get("processor", {})
    if folder and "image_processor" not in processor:
        processor["image_processor"] = read_json(folder / "preprocessor_config.json")
    try:
        return describe_vision(config, settings, processor, spec), ""
    except NoImages as reason:
        return None, str(reason)


def _other_quantization(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Its settings from a library's own file, or under the key that compressed-tensors once used."""
    for name, method in SETTINGS_FILES.items():
        if found := read_json(folder / name):
            return {"quant_method": method} | found
    return settings.get("compression_config")


def _locate_model(name: str, revision: str | None) -> Folder:
    try:
        return locate(name, revision, "model")
    except UsageError as error:
        if "/" in name or not name[0].isdigit():
            raise
        raise UsageError(f"{error}; or give a built-in shape: {', '.join(SHAPES)}") from None


def describe_model(config: ModelConfig) -> ModelFiles:
    """Find or download the small files, and check them. The weights are left to `fetch_weights`."""
    name = config.model_path
    if not name:
        raise UsageError("no model was given: name one on the hub or in a folder, as MODEL or --model-path")
    source = folder = None
    if name.lower() in SHAPES and not Path(name).is_dir():
        settings = SHAPES[name.lower()]
    else:
        source = _locate_model(name, config.revision)
        folder = _fetch_text(source)
        settings = read_json(folder / "config.json")
        if not settings:
            raise UsageError(f"{name} has no config.json: give a model in the Hugging Face format")
    is_declared = settings.get("quantization_config")
    if folder and not is_declared and (found := _other_quantization(folder, settings)):
        settings["quantization_config"] = found
    with reading_config("model"):
        pooling = read_pooling(config, source, settings)
    spec = _choose_spec(config, without_head(settings) if pooling.pooling else settings)
    spec = replace(spec, pooling=pooling.describe())
    if spec.recurrent:
        spec = replace(spec, recurrent=replace(spec.recurrent, matrix_dtype=config.mamba_ssm_dtype))
    if config.context_length and config.context_length > spec.max_positions:
        raise UsageError(
            f"--context-length {config.context_length} is beyond this model's {spec.max_positions} tokens: "
            "lower it, or leave it out"
        )
    generation = read_json(folder / "generation_config.json") if folder else {}

    text_folder = folder
    if config.tokenizer_path:
        text_folder = _fetch_text(locate(config.tokenizer_path, None, "tokenizer", "tokenizer.json"))
    dummy = folder is None or config.load_format == "dummy"
    bare = dummy and not config.tokenizer_path and not (folder and (folder / "tokenizer.json").exists())
    tokenizer_json, templates, special, tokenizer_eos = (
        (None, {}, {}, [])
        if text_folder is None or bare or config.skip_tokenizer_init
        else _tokenizer(text_folder, spec.vocab_size)
    )
    eos = generation.get("eos_token_id", text_config(settings).get("eos_token_id"))
    eos_ids = [eos] if isinstance(eos, int) else list(eos or [])
    numbers = {key: value for key, value in generation.items() if isinstance(value, int | float)}
    embedding = pooling.card(spec.hidden, special.get("eos_token"))
    vision, why_no_images = (None, "") if embedding else _vision(config, settings, spec, folder)
    card = ModelCard(
        name=config.served_model_name or name,
        model_path=name,
        tokenizer_path=(config.tokenizer_path or name) if tokenizer_json else None,
        model_type=spec.model_type,
        architectures=list(settings.get("architectures") or []),
        vocab_size=spec.vocab_size,
        context_length=config.context_length or spec.max_positions,
        eos_token_ids=[token for token in dict.fromkeys(eos_ids + tokenizer_eos) if token < spec.vocab_size],
        sampling_defaults={key: numbers[key] for key in SAMPLING_DEFAULTS if key in numbers},
        tokenizer_json=tokenizer_json,
        chat_templates=templates,
        special_tokens=special,
        weight_version=config.weight_version or "",
        embedding=embedding,
        rerank_labels=pooling.rerank_labels,
        images=vision.rule if vision else None,
        why_no_images=why_no_images,
    )
    return ModelFiles(spec, card, None if dummy else source, pooling.dense, vision)

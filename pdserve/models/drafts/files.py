"""Finding a drafter's files, and checking that they suit the target.

EAGLE-3 heads are read as the EAGLE authors, SpecForge and the speculators library publish them.
"""

import json
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import Folder, locate
from pdserve.models.architectures import llama
from pdserve.models.drafts.mtp_files import FAMILIES, MtpSpec, describe_mtp
from pdserve.models.fallback.spec import FallbackSpec, refusal
from pdserve.models.loading.files import ModelFiles, describe_model, fetch_weights, read_json
from pdserve.models.shapes import SHAPES
from pdserve.models.spec import ModelSpec, reading_config

VOCABULARY_PADDING = 1024  # the most by which two models of one tokenizer are taken to differ
STATE_DICT = "pytorch_model.bin"
DUMMY_VOCABULARY = 32000
VARIANTS = ("fc_norm", "norm_before_fc", "norm_output", "bias")


@dataclass(frozen=True)
class EagleSpec:
    layer: ModelSpec  # its `vocab_size` is the reduced one
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    norm_before_residual: bool = False

    @property
    def parameters(self) -> int:
        layer = self.layer
        wider = (layer.heads + 2 * layer.kv_heads) * layer.head_dim + len(self.taps) * layer.hidden
        return layer.layer_parameters + (wider + layer.vocab_size) * layer.hidden


def _usual_taps(target: ModelSpec) -> tuple[int, ...]:
    return min(2, target.layers), target.layers // 2, max(target.layers - 3, 0)


def _dummy_head(target: ModelSpec) -> EagleSpec:
    """The shape that published heads have for such a target."""
    vocabulary = min(DUMMY_VOCABULARY, target.vocab_size)
    # A head is a Llama layer, whatever its target is. So it takes the sizes, and none of the options.
    sizes = {field.name: getattr(target, field.name) for field in fields(target) if field.default is MISSING}
    layer = replace(ModelSpec(**sizes), layers=1, vocab_size=vocabulary, window=target.window)
    return EagleSpec(layer, _usual_taps(target))


def _head_spec(config: dict[str, Any], target: ModelSpec) -> EagleSpec:
    inner = config.get("transformer_layer_config") or config
    nested = config.get("eagle_config") or {}
    if "draft_vocab_size" not in config or inner["num_hidden_layers"] != 1:
        raise UsageError(
            "it is not an EAGLE-3 head, which has one layer and a draft_vocab_size: for a full model, use "
            "--speculative-algorithm STANDALONE"
        )
    unknown = [name for name in VARIANTS if config.get(name)]
    if unknown or nested.get("use_aux_hidden_state") is False:
        variant = unknown[0] if unknown else "use_aux_hidden_state off"
        raise UsageError(f"heads with {variant} are not supported: use one of the original EAGLE-3 form")
    layer = llama.describe(inner)
    for what, theirs, ours in (
        ("hidden size", config.get("target_hidden_size") or layer.hidden, target.hidden),
        ("layer width", layer.hidden, target.hidden),
        ("vocabulary", layer.vocab_size, target.vocab_size),
    ):
        if theirs != ours:
            raise UsageError(
                f"the head has a {what} of {theirs}, and the target needs {ours}: use a head that was "
                "trained for this model"
            )
    # At the top level these name the layers whose inputs are read; in eagle_config, whose outputs.
    key = "eagle_aux_hidden_state_layer_ids"
    taps = tuple(config.get(key) or [index + 1 for index in nested.get(key) or []]) or _usual_taps(target)
    if not all(isinstance(index, int) and 0 <= index <= target.layers for index in taps):
        raise UsageError(
            f"the head reads layers {list(taps)}, and the target has {target.layers}: use a head that was "
            "trained for this model"
        )
    vocabulary = int(config["draft_vocab_size"] or layer.vocab_size)
    layer = replace(layer, model_type="eagle3", vocab_size=vocabulary)
    return EagleSpec(layer, taps, bool(config.get("norm_before_residual")))


def _read_config(name: str, revision: str | None) -> dict[str, Any]:
    return read_json(locate(name, revision, "draft model").path / "config.json")


def _describe_head(name: str, revision: str | None, target: ModelSpec) -> tuple[EagleSpec, Folder]:
    """The head's shape, and where its weights come from."""
    source = locate(name, revision, "head")
    config = read_json(source.path / "config.json")
    if not config:
        raise UsageError("it has no config.json: give a head in the Hugging Face format")
    with reading_config("head"):
        return _head_spec(config, target), source


def _head_weights(folder: Path) -> Path:
    """The folder if it has safetensors, or else its one state dict."""
    return folder if any(folder.glob("*.safetensors")) else folder / STATE_DICT


def _fetch_head(source: Folder) -> None:
    fetch_weights(source)
    if _head_weights(source.path) != source.path:
        source.fetch([STATE_DICT])
    if not _head_weights(source.path).exists():
        raise UsageError(
            f"the head in --speculative-draft-model-path has neither safetensors nor {STATE_DICT}: fetch all "
            "of its files again"
        )


@dataclass(frozen=True)
class DraftFiles:
    spec: ModelSpec
    source: Folder | None  # of the weights; None for dummy ones
    eagle: EagleSpec | None = None
    mtp: MtpSpec | None = None

    @property
    def is_head(self) -> bool:
        """Whether it reads the target's hidden states."""
        return bool(self.eagle or self.mtp)

    @property
    def feature_size(self) -> int:
        """Of what a head reads for a token. DeepSeek-V4's own head reads all of its residual streams."""
        return self.spec.hidden * self.spec.residual_streams

    @property
    def weights(self) -> Path | None:
        if not self.source:
            return None
        if self.mtp:
            return self.mtp.weights(self.source.path)
        return _head_weights(self.source.path) if self.eagle else self.source.path

    def weight_bytes(self, flag: str | None, value_bytes: int) -> int:
        """Roughly, for the memory budget. `--quantization` applies only to the target's own head."""
        if self.mtp:
            return self.mtp.weight_bytes(flag, value_bytes)
        if self.eagle:
            return self.eagle.parameters * value_bytes
        return (self.spec.layer_parameters + self.spec.embedding_parameters) * value_bytes


def _describe_own_head(config: SpeculationConfig, model: ModelConfig, target: ModelFiles) -> DraftFiles:
    name, revision = config.speculative_draft_model_path, config.speculative_draft_model_revision
    # SGLang's users often repeat the model's own name here.
    if (name and Path(name) != Path(target.card.model_path)) or revision not in (None, model.revision):
        raise UsageError(
            f"{config.speculative_algorithm} drafts with the head inside the model's own checkpoint: leave "
            "out --speculative-draft-model-path and its revision, or use EAGLE3 for a separate EAGLE-3 head"
        )
    mtp = describe_mtp(target.card.model_path, target.spec)
    return DraftFiles(mtp.layer, target.source, mtp=mtp)


def describe_drafter(
    config: SpeculationConfig, model: ModelConfig, target: ModelFiles, tp_sizes: Iterable[int]
) -> DraftFiles | None:
    """None if the drafter needs no model. The weights are left to `fetch_drafter`."""
    if config.speculative_algorithm in (None, "NGRAM"):
        return None
    name, revision = config.speculative_draft_model_path, config.speculative_draft_model_revision
    if config.speculative_algorithm != "STANDALONE" and isinstance(target.spec, FallbackSpec):
        cause = f"its layers do not give the {config.speculative_algorithm} head their hidden states"
        raise refusal(target.spec.model_type, cause, "use --speculative-algorithm NGRAM or STANDALONE")
    if config.uses_own_head:
        return _describe_own_head(config, model, target)
    if not name and target.weights:
        own = ", or use NEXTN for the checkpoint's own" if target.spec.model_type in FAMILIES else ""
        raise UsageError(
            f"EAGLE3 needs a head trained for this model: name it in --speculative-draft-model-path{own}"
        )
    try:
        if not name:
            eagle = _dummy_head(target.spec)
            files = DraftFiles(eagle.layer, None, eagle)
        elif config.speculative_algorithm == "EAGLE3":
            eagle, source = _describe_head(name, revision, target.spec)
            files = DraftFiles(eagle.layer, None if model.load_format == "dummy" else source, eagle)
        else:
            if name.lower() not in SHAPES and "draft_vocab_size" in _read_config(name, revision):
                raise UsageError("it is a head, and not a full model: use --speculative-algorithm EAGLE3")
            wanted = ModelConfig(name, revision=revision, model_impl="native", skip_tokenizer_init=True)
            small = describe_model(replace(wanted, load_format=model.load_format))
            _check_vocabulary(small, target)
            if small.spec.recurrent:
                raise UsageError("a draft model cannot have recurrent layers: use NGRAM, or an EAGLE3 head")
            if len(small.spec.head_shapes) > 1:
                raise UsageError(
                    "a draft model cannot have layers with different head sizes or KV heads, as Gemma 4 has: "
                    "use NGRAM, or an EAGLE3 head"
                )
            files = DraftFiles(small.spec, small.source)
        for size in tp_sizes:
            files.spec.check_sizes(size, 1)
    except UsageError as error:
        raise UsageError(f"--speculative-draft-model-path {name}: {error}") from None
    return files


def fetch_drafter(files: DraftFiles) -> None:
    if files.source and files.mtp:
        files.mtp.fetch(files.source)
    elif files.source:
        (_fetch_head if files.eagle else fetch_weights)(files.source)


def _check_vocabulary(small: ModelFiles, target: ModelFiles) -> None:
    remedy = "use a smaller model of the same family"
    if abs(small.spec.vocab_size - target.spec.vocab_size) > VOCABULARY_PADDING:
        raise UsageError(
            f"it has {small.spec.vocab_size} tokens, and the target {target.spec.vocab_size}: {remedy}"
        )
    theirs = read_json(small.weights / "tokenizer.json").get("model") if small.weights else None
    if theirs and target.card.tokenizer_json:
        ours = json.loads(target.card.tokenizer_json)["model"]["vocab"]
        if theirs.get("vocab") != ours:
            raise UsageError(f"its tokenizer numbers tokens differently from the target's: {remedy}")

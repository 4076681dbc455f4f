"""An EAGLE-3 head's files, as the EAGLE authors, SpecForge and the speculators library publish them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import Folder, locate
from pdserve.models.loading.files import fetch_weights, read_json
from pdserve.models.spec import ModelSpec, base_spec, reading_config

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


def dummy_head(target: ModelSpec) -> EagleSpec:
    """The shape that published heads have for such a target."""
    vocabulary = min(DUMMY_VOCABULARY, target.vocab_size)
    layer = replace(target, layers=1, vocab_size=vocabulary, experts=None, latent=None, qk_norm=False)
    return EagleSpec(layer, _usual_taps(target))


def _describe(config: dict[str, Any], target: ModelSpec) -> EagleSpec:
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
    layer = base_spec(inner, "eagle3")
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
    bias = bool(inner.get("attention_bias"))
    layer = replace(
        layer,
        vocab_size=int(config["draft_vocab_size"] or layer.vocab_size),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bool(inner.get("mlp_bias")),
    )
    return EagleSpec(layer, taps, bool(config.get("norm_before_residual")))


def read_config(name: str, revision: str | None) -> dict[str, Any]:
    return read_json(locate(name, revision, "draft model").path / "config.json")


def describe_head(name: str, revision: str | None, target: ModelSpec) -> tuple[EagleSpec, Folder]:
    """The head's shape, and where its weights come from."""
    source = locate(name, revision, "head")
    config = read_json(source.path / "config.json")
    if not config:
        raise UsageError("it has no config.json: give a head in the Hugging Face format")
    with reading_config("head"):
        return _describe(config, target), source


def head_weights(folder: Path) -> Path:
    """The folder if it has safetensors, or else its one state dict."""
    return folder if any(folder.glob("*.safetensors")) else folder / STATE_DICT


def fetch_head(source: Folder) -> None:
    fetch_weights(source)
    if head_weights(source.path) != source.path:
        source.fetch([STATE_DICT])
    if not head_weights(source.path).exists():
        raise UsageError(
            f"the head in --speculative-draft-model-path has neither safetensors nor {STATE_DICT}: fetch all "
            "of its files again"
        )

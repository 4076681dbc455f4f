"""Finding a drafter's files, and checking that they suit the target."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import Folder
from pdserve.models.drafts.eagle_files import (
    EagleSpec,
    describe_head,
    dummy_head,
    fetch_head,
    head_weights,
    read_config,
)
from pdserve.models.loading.files import ModelFiles, describe_model, fetch_weights, read_json
from pdserve.models.shapes import SHAPES
from pdserve.models.spec import ModelSpec

VOCABULARY_PADDING = 1024  # the most by which two models of one tokenizer are taken to differ


@dataclass(frozen=True)
class DraftFiles:
    spec: ModelSpec
    source: Folder | None  # of the weights; None for dummy ones
    eagle: EagleSpec | None = None

    @property
    def weights(self) -> Path | None:
        if not self.source:
            return None
        return head_weights(self.source.path) if self.eagle else self.source.path

    @property
    def parameters(self) -> int:
        """Roughly, for the memory budget."""
        if self.eagle:
            return self.eagle.parameters
        return self.spec.layer_parameters + self.spec.embedding_parameters


def describe_drafter(
    config: SpeculationConfig, model: ModelConfig, target: ModelFiles, tp_sizes: Iterable[int]
) -> DraftFiles | None:
    """None if the drafter needs no model. The weights are left to `fetch_drafter`."""
    if config.speculative_algorithm in (None, "NGRAM"):
        return None
    name, revision = config.speculative_draft_model_path, config.speculative_draft_model_revision
    if not name and target.weights:
        raise UsageError(
            "EAGLE3 needs a head trained for this model: name it in --speculative-draft-model-path"
        )
    try:
        if not name:
            eagle = dummy_head(target.spec)
            files = DraftFiles(eagle.layer, None, eagle)
        elif config.speculative_algorithm == "EAGLE3":
            eagle, source = describe_head(name, revision, target.spec)
            files = DraftFiles(eagle.layer, None if model.load_format == "dummy" else source, eagle)
        else:
            if name.lower() not in SHAPES and "draft_vocab_size" in read_config(name, revision):
                raise UsageError("it is a head, and not a full model: use --speculative-algorithm EAGLE3")
            wanted = ModelConfig(name, revision=revision, skip_tokenizer_init=True)
            small = describe_model(replace(wanted, load_format=model.load_format))
            _check_vocabulary(small, target)
            files = DraftFiles(small.spec, small.source)
        for size in tp_sizes:
            files.spec.check_sizes(size, 1)
    except UsageError as error:
        raise UsageError(f"--speculative-draft-model-path {name}: {error}") from None
    return files


def fetch_drafter(files: DraftFiles) -> None:
    if files.source:
        (fetch_head if files.eagle else fetch_weights)(files.source)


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

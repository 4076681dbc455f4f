"""Reads a LoRA adapter as PEFT saves it. Whatever plain LoRA would compute differently is refused."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import locate
from pdserve.models.adapters.tracing import StoredProjection
from pdserve.models.loading.files import read_json
from pdserve.models.loading.sources import TEXT_MODEL_PREFIX, DummyWeights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# torch.compile puts _orig_mod before every name.
TENSOR_NAME = re.compile(r"(?:_orig_mod\.)?(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
MERGE = "merge it into the model with PEFT's merge_and_unload, and serve that"
# Settings that make an adapter more than a pair of matrices for each projection.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "lora_bias": "a bias of its own",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "LoRA on parameters, such as routed experts",
    "layer_replication": "repeated layers",
}
# The others, such as PiSSA and OLoRA, also change the base weights.
PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraPair(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class AdapterWeights(NamedTuple):
    pairs: dict[str, LoraPair]  # by the projection's name in a checkpoint of the text model
    digest: bytes  # of the contents, whatever the name or the path


def read_adapter(path: str) -> AdapterWeights:
    """From a folder or the hub. Raises UsageError."""
    folder = locate(path, None, "adapter", CONFIG)
    folder.fetch([WEIGHTS])
    if not (config := read_json(folder.path / CONFIG)):
        raise UsageError(f"{path} has no {CONFIG}: give the folder that PEFT's save_pretrained wrote")
    _check_kind(config)
    pairs, digest = {}, hashlib.sha256()
    for module, (a, b) in sorted(_read_matrices(folder.path / WEIGHTS).items()):
        name = checkpoint_name(module)
        pairs[name] = pair = LoraPair(a, b, _scale(config, module, len(a)))
        digest.update(repr((name, a.shape, b.shape, a.dtype, b.dtype, pair.scale)).encode())
        for matrix in a, b:
            digest.update(matrix.view(torch.uint8).numpy().data)
    return AdapterWeights(pairs, digest.digest()[:16])


def dummy_adapter(rank: int, seed: int, projections: Iterable[StoredProjection]) -> AdapterWeights:
    source = DummyWeights(torch.device("cpu"))
    pairs = {
        name: LoraPair(
            source.read(f"{seed}.{name}.a", (rank, inputs)),
            source.read(f"{seed}.{name}.b", (rank, outputs)).t(),
            1.0,
        )
        for name, outputs, inputs, _ in projections
    }
    return AdapterWeights(pairs, hashlib.sha256(f"dummy {rank} {seed}".encode()).digest()[:16])


def _check_kind(config: dict[str, Any]) -> None:
    if str(kind := config.get("peft_type")).upper() != "LORA":
        raise UsageError(f"its peft_type is {kind}, and only LORA is served: {MERGE}")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise UsageError(
            f"its task_type is {task}: use an adapter that was trained for CAUSAL_LM or embeddings"
        )
    for setting, value in config.items():
        is_new_variant = setting.startswith("use_") and setting != "use_rslora"
        if value and (setting in UNSUPPORTED or is_new_variant):
            what = UNSUPPORTED.get(setting, "a variant of LoRA")
            raise UsageError(f"it has {what} ({setting}), which is not supported: {MERGE}")
    if (method := config.get("init_lora_weights")) not in PLAIN_INITIALIZATIONS:
        raise UsageError(
            f"its init_lora_weights is {method}, which changes the base weights: save it as plain LoRA, with "
            "PEFT's path_initial_model_for_weight_conversion"
        )


def _read_matrices(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B, by the name of their module in Transformers."""
    if not path.is_file():
        raise UsageError(f"it has no {WEIGHTS}: save it with safe_serialization=True; pickles are not read")
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if not (parts := TENSOR_NAME.fullmatch(name)):
                    raise UsageError(f"its tensor {name} is not a LoRA matrix of a linear layer: {MERGE}")
                # A copy, because the file is mapped, and a trainer may write to it again.
                found[parts[1]][parts[2]] = file.get_tensor(name).clone()
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {path} ({error}): save or fetch it again") from None
    if not found:
        raise UsageError(f"{path} has no tensors: with FSDP or DeepSpeed, gather the weights before saving")
    for module, matrices in found.items():
        if len(matrices) != 2:
            raise UsageError(f"it has only one of lora_A and lora_B for {module}: save it again")
        a, b = matrices["A"], matrices["B"]
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not (a.numel() and b.numel()):
            raise UsageError(
                f"its matrices for {module} are {list(a.shape)} and {list(b.shape)}, which is not LoRA on a "
                "linear layer: save it again"
            )
        if not all(each.is_floating_point() and each.itemsize > 1 for each in (a, b)):
            raise UsageError(f"its matrices for {module} are {a.dtype}: save them in 16 or 32 bits")
    return {module: (matrices["A"], matrices["B"]) for module, matrices in found.items()}


def _scale(config: dict[str, Any], module: str, stored_rank: int) -> float:
    def setting(patterns: str, default: str) -> Any:
        """As in PEFT: the first pattern that matches the end of the module's name wins."""
        given = (config.get(patterns) or {}).items()
        matching = (value for pattern, value in given if re.match(rf"(.*\.)?({pattern})$", module))
        return next(matching, config.get(default, 8))

    try:
        rank, alpha = int(setting("rank_pattern", "r")), float(setting("alpha_pattern", "lora_alpha"))
    except (TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
        raise UsageError(f"{CONFIG} has a bad rank, alpha or pattern ({error}): restore the file") from None
    if rank != stored_rank:
        raise UsageError(
            f"{CONFIG} gives {module} the rank {rank}, but its matrices have {stored_rank}: use the config "
            "that belongs to these weights"
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def checkpoint_name(module: str) -> str:
    """An adapter may have been trained on a model with a vision tower, or on one without an LM head."""
    prefix = TEXT_MODEL_PREFIX.match(module)
    name = module[prefix.end() :] if prefix else module
    return f"model.{name}" if name.startswith("layers.") else name

"""Loads a model's weights with Transformers, sums them for the fingerprint, and checks the result."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from pdserve.common.errors import UsageError
from pdserve.models.fallback.config import resolve
from pdserve.models.fallback.describe import build
from pdserve.models.fallback.self_check import check_against_own_forward
from pdserve.models.fallback.spec import FallbackSpec, one_line, refusal
from pdserve.models.loading.fingerprint import Checksum
from pdserve.models.loading.sources import Checkpoint, DummyWeights


def load_module(
    spec: FallbackSpec, folder: Path | None, device: torch.device, dtype: torch.dtype
) -> tuple[Any, str]:
    """Transformers' model, with dummy weights if there is no folder, and the checksum of its weights."""
    model_class, config = resolve(spec.settings)
    if folder:
        module = _read(model_class, config, folder, dtype).to(device)
    else:
        module = _dummy(model_class, config, device, dtype)
    module.requires_grad_(False)
    checksum = Checksum(device)
    for name, tensor in module.state_dict().items():
        if tensor.numel():
            checksum.add(name, tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.flatten())
    check_against_own_forward(module, spec)
    return module, f"{int(checksum.value) % 2**64:016x}"


def _read(model_class: Any, config: Any, folder: Path, dtype: torch.dtype) -> Any:
    Checkpoint(folder)  # it names a missing or damaged file
    transformers.logging.disable_progress_bar()  # it would be drawn into the worker's log
    try:
        module, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are reported, and named below
            output_loading_info=True,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"cannot read the weights in {folder} ({one_line(error)}): fetch them again"
        ) from None
    # Transformers would fill these tensors with random values.
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"the checkpoint in {folder} lacks {missing[0]}: fetch all of its files again")
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise UsageError(
            f"{name} is {list(stored)} in {folder}, but config.json implies {list(implied)}: use the config "
            "that belongs to these weights"
        )
    linears = {name for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    for name in sorted(report["unexpected_keys"]):
        if name.rpartition(".")[0] in linears and "scale" in name.rpartition(".")[2]:
            cause = f"the checkpoint is quantised (it has {name})"
            raise refusal(model_class.__name__, cause, "use its 16-bit version")
    return module


def _dummy(model_class: Any, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        module = build(model_class, config, dtype)
    source = DummyWeights(device)
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):  # a norm's, whatever it is called
            parameter.data.fill_(1)
        elif parameter.numel():
            width = parameter.shape[-1] if parameter.ndim else 1
            parameter.data.copy_(source.read(name, (parameter.numel() // width, width)).view(parameter.shape))
    return module

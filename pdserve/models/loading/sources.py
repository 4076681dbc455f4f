"""Named tensors from safetensors files or from a seed."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.models.loading.files import shard_names

# Where checkpoints with a vision tower keep their text model, and Nemotron's name for it.
TEXT_MODEL_PREFIX = re.compile(r"backbone\.|(model\.)?(language_model|text_model)\.(model\.)?")


@dataclass(frozen=True)
class TensorSlice:
    """The part of a tensor that a rank loads. None is all of that axis."""

    rows: range | None = None
    columns: range | None = None
    in_checksum: bool = True  # true on only one of the ranks that load the same part

    @property
    def origin(self) -> tuple[int, int]:
        row, column = (0 if axis is None else axis.start for axis in (self.rows, self.columns))
        return row, column

    def slices(self, dimensions: int) -> tuple[slice, ...]:
        axes = (self.rows, self.columns)[:dimensions]
        return tuple(slice(None) if axis is None else slice(axis.start, axis.stop) for axis in axes)


class Source(Protocol):
    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor: ...

    def has(self, name: str) -> bool:
        """Whether a tensor of this name is stored."""


def _text_model_name(stored: str) -> str:
    """The name that a tensor would have in a checkpoint of the text model alone."""
    if not (prefix := TEXT_MODEL_PREFIX.match(stored)):
        return stored
    name = stored[prefix.end() :]
    return name if name.startswith("lm_head.") else f"model.{name}"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        paths = [folder / name for name in shard_names(folder)] or list(folder.glob("*.safetensors"))
        if not paths:
            raise UsageError(
                f"{folder} has no safetensors weights: convert the checkpoint, or use --load-format dummy"
            )
        self._files: dict[str, Any] = {}
        for path in sorted(paths):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read the weights in {path} ({error}): fetch them again") from None
            names = file.keys()
            self._files.update({_text_model_name(name): (file, name) for name in names})

    def has(self, name: str) -> bool:
        return name in self._files

    def _tensor(self, name: str) -> Tensor:
        file, stored = self._files[name]
        return file.get_tensor(stored)  # mapped: only what is copied is read

    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor:
        if name not in self._files:
            raise UsageError(f"the checkpoint in {self._folder} lacks {name}: fetch all of its files again")
        tensor = self._tensor(name)
        if shape and tensor.shape != shape:
            raise UsageError(
                f"{name} is {list(tensor.shape)} in {self._folder}, but config.json implies {list(shape)}: "
                "use the config that belongs to these weights"
            )
        return tensor[part.slices(tensor.ndim)] if part else tensor


class StateDict(Checkpoint):
    """A file from `torch.save`, in which some EAGLE-3 heads are published. Only tensors are read."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=True)
            self._files = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
        except Exception:  # torch raises errors of its archive reader, its unpickler and the OS alike
            raise UsageError(
                f"{path} is damaged, or contains more than plain tensors: fetch it again, or convert it to "
                "safetensors"
            ) from None

    def _tensor(self, name: str) -> Tensor:
        return self._files[name].detach()


class DummyWeights:
    """Normal(0, 0.02) weights that are equal on every machine and device.

    A GPU's own generator depends on the card, so rows are cut from one host-made sequence instead.
    """

    STARTS = 4_194_301  # a prime, so that the rows of a tensor all start at different places
    WIDEST = 1 << 17

    def __init__(self, device: torch.device) -> None:
        values = np.random.RandomState(0).standard_normal(self.STARTS + self.WIDEST) * 0.02
        self._values = torch.from_numpy(values).to(torch.bfloat16).to(device)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor:
        assert shape, "dummy weights take their shape from the model"
        if name.endswith(("norm.weight", "norm_f.weight")):
            return self._values.new_ones(shape)[(part or TensorSlice()).slices(1)]
        first, stride = zlib.crc32(name.encode()), zlib.crc32(name[::-1].encode()) % (self.STARTS - 1) + 1
        windows, wanted = self._values.unfold(0, shape[-1], 1), (part or TensorSlice()).slices(len(shape))
        if len(shape) == 1:
            return windows[first % self.STARTS][wanted]
        rows = torch.arange(shape[0], device=self._values.device)[wanted[0]]
        return windows[:, wanted[1]][(first + stride * rows) % self.STARTS]

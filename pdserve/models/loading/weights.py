"""Named tensors from safetensors files or from a seed, converted for serving."""

import copy
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.kernels.interface import Linear
from pdserve.kernels.reference.linear import FP8, quantize_rows
from pdserve.models.loading.files import shard_names
from pdserve.models.loading.fingerprint import Checksum

UNSCALED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Where checkpoints with a vision tower keep their text model.
TEXT_MODEL_PREFIX = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")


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
        assert shape, "dummy weights have no scales"
        if name.endswith("norm.weight"):
            return self._values.new_ones(shape)[(part or TensorSlice()).slices(1)]
        first, stride = zlib.crc32(name.encode()), zlib.crc32(name[::-1].encode()) % (self.STARTS - 1) + 1
        windows, wanted = self._values.unfold(0, shape[-1], 1), (part or TensorSlice()).slices(len(shape))
        if len(shape) == 1:
            return windows[first % self.STARTS][wanted]
        rows = torch.arange(shape[0], device=self._values.device)[wanted[0]]
        return windows[:, wanted[1]][(first + stride * rows) % self.STARTS]


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    quantize: bool = False
    scale_block: tuple[int, int] | None = None


class Loader:
    """Reads a rank's tensors onto its device in the serving precision, and sums them for the fingerprint."""

    def __init__(self, source: Source, device: torch.device, precision: Precision, shard: Shard) -> None:
        self.device = device
        self.shard = shard
        self.replicated = TensorSlice(in_checksum=shard.rank == 0)
        self.checksum = Checksum(device)
        self.source = source
        self._precision = precision

    def reading(self, source: Source) -> "Loader":
        """A loader of another source, which adds to the same checksum."""
        other = copy.copy(self)
        other.source = source
        return other

    def tensor(
        self, name: str, *shape: int, part: TensorSlice | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        part, dtype = part or self.replicated, dtype or self._precision.dtype
        if len(shape) == 2:  # any matrix may be stored in fp8
            weight, scale = self._weight(name.removesuffix(".weight"), shape[0], shape[1], part)
            return (weight if scale is None else weight.float().mul_(scale[:, None])).to(dtype)
        tensor = self._read(name, shape, part)
        if dtype.is_floating_point and tensor.dtype not in UNSCALED:
            raise _unsupported(name, tensor)
        return tensor.to(dtype)

    def linear(self, name: str, outputs: int, inputs: int, part: TensorSlice, bias: bool = False) -> Linear:
        weight, scale = self._weight(name, outputs, inputs, part)
        offset = None
        # A row-parallel layer is all-reduced, so only one rank adds its bias.
        if bias and (part.columns is None or part.columns.start == 0):
            offset = self.tensor(f"{name}.bias", outputs, part=replace(part, columns=None))
        if scale is None and self._precision.quantize:
            weight, scale = quantize_rows(weight)
        return Linear(weight.to(self._precision.dtype) if scale is None else weight, offset, scale)

    def _weight(
        self, name: str, outputs: int, inputs: int, part: TensorSlice
    ) -> tuple[Tensor, Tensor | None]:
        """The weight, and if it is still in fp8, the scale of each row."""
        weight = self._read(f"{name}.weight", (outputs, inputs), part)
        if weight.dtype in UNSCALED:
            return weight, None
        if weight.dtype != FP8:
            raise _unsupported(f"{name}.weight", weight)
        rows, columns = part.slices(2)
        if block := self._precision.scale_block:
            grid = (-(-outputs // block[0]), -(-inputs // block[1]))
            scales = self._scales(f"{name}.weight_scale_inv", grid, part)
            down, across = (torch.arange(size, device=self.device) for size in (outputs, inputs))
            return weight.float() * scales[down[rows] // block[0]][:, across[columns] // block[1]], None
        # Mistral's checkpoints give a tensor's one scale the name that others use for scales by block.
        suffix = "weight_scale_inv" if self.source.has(f"{name}.weight_scale_inv") else "weight_scale"
        scale = self._scales(f"{name}.{suffix}", None, part)
        if scale.numel() != 1 and scale.shape not in ((outputs,), (outputs, 1)):
            raise UsageError(
                f"{name} has fp8 scales of shape {list(scale.shape)}: expected one, or one for each row"
            )
        return weight, scale.flatten().expand(outputs)[rows].contiguous()

    def _scales(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice) -> Tensor:
        """All the scales of a weight, of which this rank loads `part`."""
        if not self.source.has(name):
            raise UsageError(
                f"the checkpoint has an fp8 weight but lacks its scale, {name}: fetch all of its files "
                "again, or use its 16-bit version"
            )
        stored = self.source.read(name, shape)
        if not stored.is_floating_point():
            raise _unsupported(name, stored)
        scales = stored.float().to(self.device, copy=True)
        if part.in_checksum and part.origin == (0, 0):  # true of exactly one rank
            self.checksum.add(name, scales.flatten())
        return scales

    def _read(self, name: str, shape: tuple[int, ...], part: TensorSlice) -> Tensor:
        tensor = self.source.read(name, shape, part).to(self.device, copy=True).contiguous()
        if part.in_checksum:
            self.checksum.add(name, tensor, *part.origin)
        return tensor


def open_weights(path: Path | None, device: torch.device) -> Source:
    """A folder of safetensors, a state dict, or dummy weights for None."""
    if path is None:
        return DummyWeights(device)
    return StateDict(path) if path.is_file() else Checkpoint(path)


def _unsupported(name: str, tensor: Tensor) -> UsageError:
    return UsageError(
        f"{name} is stored as {str(tensor.dtype).removeprefix('torch.')}, which is not supported: use the "
        "16-bit checkpoint, or one whose matrices are float8_e4m3fn with floating-point scales"
    )

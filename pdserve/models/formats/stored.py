"""What a format is, and the part of a checkpoint that it reads."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.interface import Linear
from pdserve.models.formats.settings import Scheme
from pdserve.models.loading.sources import Source, TensorSlice

UNSCALED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def unsupported(name: str, tensor: Tensor) -> UsageError:
    return UsageError(
        f"{name} is stored as {str(tensor.dtype).removeprefix('torch.')}, which is not supported or is not "
        "what config.json says: use the 16-bit checkpoint, or a format that docs/quantization.md lists"
    )


def covering(span: range, unit: int) -> range:
    """The units of this size that `span` touches."""
    return range(span.start // unit, -(-span.stop // unit))


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix's tensors in a checkpoint, and the rows and columns of it that a rank needs."""

    source: Source
    name: str
    shape: tuple[int, int]  # outputs and inputs, unsharded
    rows: range
    columns: range
    device: torch.device

    def has(self, suffix: str) -> bool:
        return self.source.has(f"{self.name}.{suffix}")

    def holds(self, suffix: str, dtype: torch.dtype) -> bool:
        return self.has(suffix) and self.whole(suffix).dtype == dtype

    def whole(self, suffix: str, dtypes: Collection[torch.dtype] | None = None) -> Tensor:
        """A tensor as the source has it. Its bytes are read only if they are used."""
        if not self.has(suffix):
            raise UsageError(
                f"the checkpoint has a quantised weight but lacks its scale, {self.name}.{suffix}: fetch all "
                "of its files again, or use its 16-bit version"
            )
        tensor = self.source.read(f"{self.name}.{suffix}", None)
        if dtypes and tensor.dtype not in dtypes:
            raise unsupported(f"{self.name}.{suffix}", tensor)
        return tensor

    def read(
        self,
        suffix: str,
        dtypes: Collection[torch.dtype],
        rows: int = 1,
        columns: int | None = 1,
        transposed: bool = False,
    ) -> Tensor:
        """This rank's part of a tensor in which one entry stands for so many rows and columns, on the device.

        With None for `columns`, an entry stands for whole rows. The result is never transposed.
        """
        self.whole(suffix, dtypes)
        units, step = (rows, columns or self.shape[1]), -1 if transposed else 1
        shape = tuple(-(-size // unit) for size, unit in zip(self.shape, units, strict=True))
        down, across = (covering(self.rows, units[0]), covering(self.columns, units[1]))[::step]
        tensor = self.source.read(f"{self.name}.{suffix}", shape[::step], TensorSlice(down, across))
        tensor = tensor.to(self.device, copy=True)
        return (tensor.T if transposed else tensor).contiguous()

    def own_rows(self, tensor: Tensor, unit: int) -> Tensor:
        """This rank's rows of a tensor that begins with the first of its units of so many rows."""
        first = self.rows.start % unit
        return tensor[first : first + len(self.rows)].contiguous()

    def row_scales(self, suffix: str) -> Tensor:
        """A float32 scale for each of this rank's rows. The checkpoint may have one for all."""
        scale, outputs = self.whole(suffix, UNSCALED), self.shape[0]
        shapes = [(outputs,), (outputs, 1)]
        if outputs != self.shape[1]:  # in a square matrix, this shape could mean a scale for each column
            shapes.append((1, outputs))
        if scale.numel() != 1 and scale.shape not in shapes:
            raise UsageError(
                f"{self.name} has scales of shape {list(scale.shape)}: expected one, or one for each row"
            )
        own = scale.flatten().expand(outputs)[self.rows.start : self.rows.stop]
        return own.to(self.device, torch.float32, copy=True).contiguous()


class Format(Protocol):
    """One way of storing a matrix. It reads into a `Linear`, whose meaning `dequantize` defines."""

    def is_stored(self, matrix: StoredMatrix) -> bool:
        """False of a matrix that the checkpoint has left in 16 bits."""

    def read(self, matrix: StoredMatrix, scheme: Scheme) -> Linear:
        """The columns begin and end where groups do."""

    def dummy(self, values: Tensor, scheme: Scheme) -> Linear:
        """Dummy weights rounded to this format. Scales are powers of two, so every device rounds alike."""


def constant_scales(values: Tensor, group: int, scale: float, dtype: torch.dtype) -> Tensor:
    return values.new_full((len(values), -(-values.shape[1] // group)), scale, dtype=torch.float32).to(dtype)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Two columns in each byte, the first in its low half."""
    nibbles = nibbles.to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous()

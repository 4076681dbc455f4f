"""A rank's weights, read from a source and converted for serving."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from pdserve.common.layout import Shard
from pdserve.kernels.interface import Linear, Packing
from pdserve.kernels.reference.linear import quantize_rows
from pdserve.kernels.reference.packed import dequantize
from pdserve.models.formats.catalog import all_formats
from pdserve.models.formats.int4 import PER_WORD
from pdserve.models.formats.settings import Quantization, Scheme
from pdserve.models.formats.sizing import in_memory
from pdserve.models.formats.stored import UNSCALED, StoredMatrix, covering, unsupported
from pdserve.models.loading.fingerprint import Checksum
from pdserve.models.loading.sources import Checkpoint, DummyWeights, Source, StateDict, TensorSlice
from pdserve.models.loading.units import Units


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    flag: str | None = None  # the value of --quantization
    stored: Quantization | None = None
    fp8_kv: bool = False  # then the checkpoint's KV scales are applied


class Loader:
    """Reads a rank's tensors onto its device in the serving precision, and sums them for the fingerprint."""

    def __init__(self, source: Source, device: torch.device, precision: Precision, shard: Shard) -> None:
        self.device = device
        self.shard = shard
        self.replicated = TensorSlice(in_checksum=shard.rank == 0)
        self.checksum = Checksum(device)
        self.units = Units(source, self.checksum)
        self.source: Source = self.units
        self.precision = precision

    @property
    def is_dummy(self) -> bool:
        return isinstance(self.units.source, DummyWeights)

    def reading(self, source: Source) -> "Loader":
        """A loader of another source, which adds to the same checksum."""
        other = copy.copy(self)
        other.source = source
        return other

    def tensor(
        self, name: str, *shape: int, part: TensorSlice | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        part, dtype = part or self.replicated, dtype or self.precision.dtype
        if len(shape) == 2 and name.endswith(".weight") and not self.is_dummy:  # any matrix may be quantised
            matrix = self._matrix(name.removesuffix(".weight"), shape[0], shape[1], part)
            return self._dequantized(matrix, self._scheme(matrix), part).to(dtype)
        tensor = self._read(name, shape, part)
        if dtype.is_floating_point and tensor.dtype not in UNSCALED:
            raise unsupported(name, tensor)
        return tensor.to(dtype)

    def linear(self, name: str, outputs: int, inputs: int, part: TensorSlice, bias: bool = False) -> Linear:
        matrix = self._matrix(name, outputs, inputs, part)
        stored = self._scheme(matrix)
        served = in_memory(stored, self.precision.flag)
        if stored and served == stored and _has_whole_bytes(matrix, stored):
            linear = _own_columns(self._quantized(matrix, stored, part), matrix, stored)
        elif served and served != stored:
            values, scale = quantize_rows(self._dequantized(matrix, stored, part))
            linear = Linear(values, scale=scale)
        else:
            linear = Linear(self._dequantized(matrix, stored, part).to(self.precision.dtype).contiguous())
        # A row-parallel layer is all-reduced, so only one rank adds its bias.
        if bias and matrix.columns.start == 0:
            linear.bias = self.tensor(f"{name}.bias", outputs, part=replace(part, columns=None))
        return linear

    def _matrix(self, name: str, outputs: int, inputs: int, part: TensorSlice) -> StoredMatrix:
        rows, columns = part.slices(2)
        shape = outputs, inputs
        return StoredMatrix(
            self.source, name, shape, range(outputs)[rows], range(inputs)[columns], self.device
        )

    def _scheme(self, matrix: StoredMatrix) -> Scheme | None:
        """How a matrix is stored. The files decide, as settings often leave out what was not quantised."""
        settings = self.precision.stored
        if self.is_dummy:
            return settings.scheme(matrix.name) if settings else None
        schemes = filter(None, (settings.rule(matrix.name) if settings else None, Scheme("fp8")))
        return next((scheme for scheme in schemes if all_formats()[scheme.format].is_stored(matrix)), None)

    def _dequantized(self, matrix: StoredMatrix, scheme: Scheme | None, part: TensorSlice) -> Tensor:
        if scheme:
            first = matrix.columns.start - _whole_groups(matrix, scheme).start
            return dequantize(self._quantized(matrix, scheme, part))[:, first : first + len(matrix.columns)]
        weight = self._read(f"{matrix.name}.weight", matrix.shape, part)
        if weight.dtype not in UNSCALED:
            raise unsupported(f"{matrix.name}.weight", weight)
        return weight

    def _quantized(self, matrix: StoredMatrix, scheme: Scheme, part: TensorSlice) -> Linear:
        """The rank's part, extended to whole groups."""
        columns, stored_as = _whole_groups(matrix, scheme), all_formats()[scheme.format]
        if self.is_dummy:
            values = self.source.read(
                f"{matrix.name}.weight", matrix.shape, TensorSlice(matrix.rows, columns)
            )
            linear = stored_as.dummy(values.to(self.device), scheme)
        else:
            linear = stored_as.read(replace(matrix, columns=columns), scheme)
        if part.in_checksum:
            self._add_to_checksum(matrix, scheme, linear)
        return linear

    def _add_to_checksum(self, matrix: StoredMatrix, scheme: Scheme, linear: Linear) -> None:
        """An entry that several ranks have loaded is counted by the one that has its first column."""
        loaded, own, inputs = _whole_groups(matrix, scheme).start, matrix.columns, matrix.shape[1]
        spans = {"weight": 2 if linear.weight.dtype == torch.uint8 else 1, "scale": inputs}  # of an entry
        for kind, tensor in linear.tensors.items():
            span = spans.get(kind, scheme.group or inputs)
            first, last = -(-own.start // span), -(-own.stop // span)
            entries = tensor if tensor.ndim == 2 else tensor[:, None]
            entries = entries[:, first - loaded // span : last - loaded // span]
            self.checksum.add(f"{matrix.name}.{kind}", entries, matrix.rows.start, first)

    def _read(self, name: str, shape: tuple[int, ...], part: TensorSlice) -> Tensor:
        tensor = self.source.read(name, shape, part).to(self.device, copy=True).contiguous()
        if part.in_checksum:
            self.checksum.add(name, tensor, *part.origin)
        return tensor


def _whole_groups(matrix: StoredMatrix, scheme: Scheme) -> range:
    """The rank's columns, extended to where the format can be cut."""
    unit = scheme.group or (1 if scheme.bits == 8 else PER_WORD)
    units = covering(matrix.columns, unit)
    return range(units.start * unit, min(units.stop * unit, matrix.shape[1]))


def _has_whole_bytes(matrix: StoredMatrix, scheme: Scheme) -> bool:
    """False if the rank's columns begin or end between two 4-bit weights of one byte."""
    return scheme.bits == 8 or matrix.columns.start % 2 == matrix.columns.stop % 2 == 0


def _own_columns(linear: Linear, matrix: StoredMatrix, scheme: Scheme) -> Linear:
    """The rank's columns of whole groups. If it splits one, groups get smaller and their scales repeat."""
    loaded, width = _whole_groups(matrix, scheme), len(matrix.columns)
    if loaded == matrix.columns:
        return linear
    assert linear.packing
    first, per_byte = matrix.columns.start - loaded.start, 1 if linear.packing.element == "fp8" else 2
    group = math.gcd(scheme.group, first, width) if scheme.group else width
    owners = torch.arange(first, first + width, group, device=matrix.device) // linear.packing.group

    def regroup(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[:, owners].contiguous()

    return replace(
        linear,
        weight=linear.weight[:, first // per_byte : (first + width) // per_byte].contiguous(),
        packing=Packing(linear.packing.element, group),
        group_scale=regroup(linear.group_scale),
        zero_point=regroup(linear.zero_point),
    )


def open_weights(path: Path | None, device: torch.device) -> Source:
    """A folder or a file of safetensors, a state dict, or dummy weights for None."""
    if path is None:
        return DummyWeights(device)
    if not path.is_file():
        return Checkpoint(path)
    return Checkpoint(path.parent, [path.name]) if path.suffix == ".safetensors" else StateDict(path)

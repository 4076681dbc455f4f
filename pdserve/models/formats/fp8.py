"""fp8 (e4m3) weights, with a scale for the tensor, for each row, or for each block."""

import torch
from torch import Tensor

from pdserve.kernels.interface import Linear, Packing
from pdserve.kernels.reference.linear import FP8, FP8_MAX
from pdserve.models.formats.settings import Scheme
from pdserve.models.formats.stored import UNSCALED, StoredMatrix, constant_scales

EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)  # power-of-two (ue8m0) scales
DUMMY_SCALE = 2.0**-12


def _scale_name(matrix: StoredMatrix) -> str:
    """Despite their names, both multiply the weight."""
    return "weight_scale_inv" if matrix.has("weight_scale_inv") else "weight_scale"


def _round(values: Tensor) -> Tensor:
    return (values.float() / DUMMY_SCALE).clamp(-FP8_MAX, FP8_MAX).to(FP8)


class Fp8:
    def is_stored(self, matrix: StoredMatrix) -> bool:
        return matrix.holds("weight", FP8)

    def read(self, matrix: StoredMatrix, scheme: Scheme) -> Linear:
        return Linear(matrix.read("weight", [FP8]), scale=matrix.row_scales(_scale_name(matrix)))

    def dummy(self, values: Tensor, scheme: Scheme) -> Linear:
        return Linear(_round(values), scale=values.new_full((len(values),), DUMMY_SCALE, dtype=torch.float32))


class BlockFp8:
    """Each row gets a copy of its blocks' scales, so that rows can be cut and reordered freely."""

    def is_stored(self, matrix: StoredMatrix) -> bool:
        return matrix.holds("weight", FP8)

    def read(self, matrix: StoredMatrix, scheme: Scheme) -> Linear:
        assert scheme.group
        scales = matrix.read(_scale_name(matrix), UNSCALED + EXPONENTS, scheme.block_rows, scheme.group)
        scales = scales.view(torch.uint8) if scales.dtype in EXPONENTS else scales.float()
        scales = matrix.own_rows(scales.repeat_interleave(scheme.block_rows, 0), scheme.block_rows)
        return Linear(matrix.read("weight", [FP8]), packing=Packing("fp8", scheme.group), group_scale=scales)

    def dummy(self, values: Tensor, scheme: Scheme) -> Linear:
        assert scheme.group
        scales = constant_scales(values, scheme.group, DUMMY_SCALE, torch.float32)
        return Linear(_round(values), packing=Packing("fp8", scheme.group), group_scale=scales)

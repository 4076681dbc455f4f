"""The CPU path: the reference operations, with matrix products arranged for speed."""

import torch
from torch import Tensor

from pdserve.kernels.interface import Linear
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.kernels.reference.packed import BLOCK_ELEMENTS

NARROW_ROWS = 3  # up to this many tokens a 16-bit matmul is memory-bound, and beats converting


class CpuKernels(ReferenceKernels):
    def __init__(self) -> None:
        self._has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._converted = torch.empty(BLOCK_ELEMENTS)

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        is_native = x.dtype == torch.bfloat16 and self._has_bf16
        if linear.is_quantized or is_native or len(x) <= (1 if x.dtype == torch.float32 else NARROW_ROWS):
            return super().project(x, linear)
        # With the weight on the left, BLAS streams it instead of repacking it.
        out = weight @ x.t() if x.dtype == torch.float32 else self._float32_matmul(weight, x.float().t())
        if linear.bias is not None:
            out += linear.bias[:, None]
        return out.t().to(x.dtype).contiguous()

    def _float32_matmul(self, weight: Tensor, columns: Tensor) -> Tensor:
        """Multiplies in float32: with no hardware support, torch's 16-bit matmul is 8 times slower."""
        out, rows = torch.empty(len(weight), columns.shape[1]), BLOCK_ELEMENTS // weight.shape[1]
        for block, result in zip(weight.split(rows), out.split(rows), strict=True):
            torch.mm(self._converted[: block.numel()].view(block.shape).copy_(block), columns, out=result)
        return out

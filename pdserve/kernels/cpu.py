"""The CPU path: the reference operations, with matrix products arranged for speed."""

import torch
from torch import Tensor

from pdserve.kernels.interface import Linear
from pdserve.kernels.reference.backend import ReferenceKernels

BLOCK_ELEMENTS = 1 << 19  # of a weight, widened at a time; they stay in the cache until they are used
NARROW_ROWS = 3  # up to here, 16-bit products are bound by memory, and so beat widening


class CpuKernels(ReferenceKernels):
    def __init__(self) -> None:
        self._has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._widened = torch.empty(BLOCK_ELEMENTS)

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        is_native = x.dtype == torch.bfloat16 and self._has_bf16
        if (
            linear.scale is not None
            or is_native
            or len(x) <= (1 if x.dtype == torch.float32 else NARROW_ROWS)
        ):
            return super().project(x, linear)
        # With the weight on the left, BLAS streams it instead of repacking it.
        out = weight @ x.t() if x.dtype == torch.float32 else self._widening_product(weight, x.float().t())
        if linear.bias is not None:
            out += linear.bias[:, None]
        return out.t().to(x.dtype).contiguous()

    def _widening_product(self, weight: Tensor, columns: Tensor) -> Tensor:
        """Without hardware for it, torch's 16-bit product is eight times slower than float32's."""
        out, rows = torch.empty(len(weight), columns.shape[1]), BLOCK_ELEMENTS // weight.shape[1]
        for block, result in zip(weight.split(rows), out.split(rows), strict=True):
            torch.mm(self._widened[: block.numel()].view(block.shape).copy_(block), columns, out=result)
        return out

"""Chooses the kernels for a linear layer, by the number of tokens and the weights' dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.linear import rowwise
from pdserve.kernels.cuda.linear.matmul import choose_tile, matmul, token_counts
from pdserve.kernels.cuda.linear.matvec import matvec
from pdserve.kernels.cuda.linear.packed import PackedProjections
from pdserve.kernels.cuda.linear.rowwise import Quantized
from pdserve.kernels.cuda.linear.small_batch import MAX_TOKENS, TILES, small_batch_linear
from pdserve.kernels.interface import Linear, Norm
from pdserve.kernels.routing import Activation


def _is_small_batch(x: Tensor) -> bool:
    return 0 < x.shape[0] <= MAX_TOKENS and x.dtype != torch.float32


def _scaled_product(x: Quantized, linear: Linear, dtype: torch.dtype) -> Tensor:
    assert linear.scale is not None
    # torch supports row-wise scales only with a bfloat16 output.
    fused_bias = linear.bias if dtype == torch.bfloat16 else None
    out = torch._scaled_mm(
        x.values, linear.weight.t(), x.scale, linear.scale[None], fused_bias,
        out_dtype=torch.bfloat16, use_fast_accum=True,
    ).to(dtype)  # fmt: skip
    return out if linear.bias is None or fused_bias is not None else out + linear.bias


class Projections:
    """The first use of a layer's shape compiles its kernels for every number of tokens."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._packed = gpu, PackedProjections(gpu)
        self._lacks_fp8 = not gpu.has_fp8  # then fp8 by channel is dequantised as packed weights are
        self._compiled: set[tuple[object, ...]] = set()
        self._activation: Quantized | None = None  # the last one that was quantised for its down projection

    def norm_linear(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        activation: Activation | None,
        down: Linear | None = None,
    ) -> Tensor:
        """With an `activation`, `linear` is a fused gate and up projection. `Kernels` explains `down`."""
        if linear.packing or (self._lacks_fp8 and linear.scale is not None):
            return self._packed.project(x, norm, linear, activation)
        quantizes = down is not None and down.scale is not None and not down.packing
        for sample in self._first_use(activation or "plain", x, x.dtype, linear, norm is None, quantizes):
            self.norm_linear(sample, norm, linear, activation, down)
        gpu, tokens, height = self._gpu, x.shape[0], linear.weight.shape[0]
        shape = (tokens, height // 2 if activation else height)
        if tokens == 1:
            return matvec(gpu, x, norm, linear, x.new_empty(shape), activation)
        if linear.scale is not None:
            product = _scaled_product(rowwise.quantize(gpu, x, norm), linear, x.dtype)
            if activation and quantizes:
                self._activation = rowwise.activate_and_quantize(gpu, product, activation)
                return self._activation.values
            return rowwise.activate(gpu, product, activation) if activation else product
        x = rowwise.normalize(gpu, x, norm)
        if _is_small_batch(x):
            return small_batch_linear(gpu, x, linear, x.new_empty(shape), activation)
        if tile := choose_tile(gpu, tokens, linear, gated=activation is not None):
            return matmul(gpu, x, linear.weight, x.new_empty(shape), tile, activation)
        product = F.linear(x, linear.weight, linear.bias)
        return rowwise.activate(gpu, product, activation) if activation else product

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        if linear.packing or (self._lacks_fp8 and linear.scale is not None):
            self._packed.add(x, linear, residual)
            return
        gpu, tokens = self._gpu, x.shape[0]
        activation, self._activation = self._activation, None
        for sample in self._first_use("add", x, residual.dtype, linear):
            self.linear_add(sample, linear, sample.new_zeros((sample.shape[0], residual.shape[1])))
        if tokens == 1:
            matvec(gpu, x, None, linear, residual, add=True)
        elif linear.scale is not None:
            if activation and activation.values is x:
                quantized = activation
            else:
                assert x.dtype != torch.float8_e4m3fn, "another layer ran first, so its scales are lost"
                quantized = rowwise.quantize(gpu, x)
            residual += _scaled_product(quantized, linear, residual.dtype)
        elif _is_small_batch(x):
            small_batch_linear(gpu, x, linear, residual, add=True)
        elif tile := choose_tile(gpu, tokens, linear, gated=False):
            matmul(gpu, x, linear.weight, residual, tile, add=True)
        else:
            residual.addmm_(x, linear.weight.t())
            if linear.bias is not None:
                residual += linear.bias

    def _first_use(
        self, kind: str, x: Tensor, dtype: torch.dtype, linear: Linear, *options: object
    ) -> list[Tensor]:
        """Warm-up inputs that together launch every kernel for this layer shape; none after its first use."""
        key = (kind, dtype, linear.weight.shape, linear.bias is None, linear.scale is None, *options)
        if key in self._compiled:
            return []
        self._compiled.add(key)
        counts = token_counts(self._gpu, linear, kind not in ("plain", "add"), fewest=MAX_TOKENS + 1)
        sizes = (1, *(tile.tokens for tile in TILES), *counts)
        return [x.new_zeros((tokens, x.shape[1]), dtype=dtype) for tokens in sizes]

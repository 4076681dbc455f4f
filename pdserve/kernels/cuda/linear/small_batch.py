"""A linear layer for up to 16 tokens, fused with the activation or the residual add.

The warps of a program split the K dimension, so a program needs only a few rows of weights. Even a small
layer then has enough programs to use all the memory bandwidth.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div
from pdserve.kernels.cuda.linear.rowwise import act_and_mul
from pdserve.kernels.interface import Linear
from pdserve.kernels.routing import Activation


class SmallBatchTile(NamedTuple):
    tokens: int
    warps: int
    stages: int


TILES = (SmallBatchTile(8, 4, 3), SmallBatchTile(16, 2, 4))  # each takes 96 KiB of shared memory
MAX_TOKENS = TILES[-1].tokens
_BLOCK_N, _BLOCK_K = 16, 256


@triton.jit(do_not_specialize=["tokens"])
def _small_batch_kernel(
    x, weight, bias, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    clamped = tl.minimum(row, N - 1)
    rows, inputs = weight + clamped[None, :, None].to(tl.int64) * K, x + token[None, :, None] * K
    lanes = tl.arange(0, WARPS)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    products = tl.zeros([WARPS, BLOCK_N, BLOCK_M], tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, K, WARPS * BLOCK_K):
        column = start + lanes
        tile = tl.load(rows + column, mask=column < K, other=0.0, eviction_policy="evict_first")
        values = tl.load(inputs + column, mask=(column < K) & (token[None, :, None] < tokens), other=0.0)
        products = tl.dot(tile, tl.permute(values, 0, 2, 1), products)
    result = tl.trans(tl.sum(products, 0))
    if bias is not None:
        result += tl.load(bias + clamped).to(tl.float32)[None, :]
    valid = token[:, None] < tokens
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        pair = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        pairs = out + token[:, None] * (N // 2) + pair
        tl.store(pairs, act_and_mul(gate, up, ACTIVATION), mask=valid & (pair < N // 2))
    else:
        target, valid = out + token[:, None] * N + row[None, :], valid & (row[None, :] < N)
        if ADD:
            result += tl.load(target, mask=valid).to(tl.float32)
        tl.store(target, result, mask=valid)


def small_batch_linear(
    gpu: Gpu, x: Tensor, linear: Linear, out: Tensor, activation: Activation | None = None, add: bool = False
) -> Tensor:
    height, width = linear.weight.shape
    tile = next(tile for tile in TILES if tile.tokens >= x.shape[0])
    _small_batch_kernel[(ceil_div(height, _BLOCK_N),)](
        x, linear.weight, linear.bias, out, x.shape[0], height, width, activation, add, tile.tokens,
        _BLOCK_N, _BLOCK_K, tile.warps, num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out

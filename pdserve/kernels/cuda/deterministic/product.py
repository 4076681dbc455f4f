"""Sums in a fixed order: a matmul that never splits its inputs among programs, and a row's mean square."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.cuda.linear.rowwise import act_and_mul
from pdserve.kernels.interface import Linear
from pdserve.kernels.routing import Activation


class ProductTile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


# They fit every card's shared memory, and have not been tuned on any.
TILES = (ProductTile(16, 32, 256, 4, 4), ProductTile(64, 64, 64, 4, 4), ProductTile(128, 128, 64, 8, 3))
ANY_BATCH = TILES[1]  # for products too small to be worth a choice
_GROUP = tl.constexpr(8)  # rows of tiles that run together, and so share their weights in the L2 cache


@triton.jit(do_not_specialize=["tokens"])
def _product_kernel(
    x, x_scale, weight, scale, bias, out, tokens, N: tl.constexpr, K: tl.constexpr,
    X_HEAD: tl.constexpr, X_ROW: tl.constexpr, W_HEAD: tl.constexpr, W_ROW: tl.constexpr,
    W_COLUMN: tl.constexpr, OUT_HEAD: tl.constexpr, OUT_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    top, within = tl.program_id(0) // (_GROUP * TILES_N) * _GROUP, tl.program_id(0) % (_GROUP * TILES_N)
    group, head = tl.minimum(tl.cdiv(tokens, BLOCK_M) - top, _GROUP), tl.program_id(1)
    token = (top + within % group).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column, depth = within // group * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    # Triton cannot tell that clamped columns are adjacent, and would load a transposed weight one by one.
    line, is_token = (column if N % BLOCK_N == 0 else tl.minimum(column, N - 1)).to(tl.int64), token < tokens
    inputs = x + head * X_HEAD + token * X_ROW + depth
    weights = weight + head * W_HEAD + line[:, None] * W_ROW + depth * W_COLUMN
    result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    await_inputs(OVERLAP)
    for done in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(inputs + done, mask=is_token, other=0.0), tl.load(weights + done * W_COLUMN)
        else:
            a = tl.load(inputs + done, mask=is_token & (done + depth < K), other=0.0)
            b = tl.load(weights + done * W_COLUMN, mask=done + depth < K, other=0.0)
        result = tl.dot(a, tl.trans(b), result)
    if scale is not None:
        result *= tl.load(scale + line)[None, :] * tl.load(x_scale + token, mask=is_token, other=0.0)
    if bias is not None:
        result += tl.load(bias + line).to(tl.float32)[None, :]
    out += head * OUT_HEAD + token * OUT_ROW
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        half = within // group * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        tl.store(out + half, act_and_mul(gate, up, ACTIVATION), mask=is_token & (half < N // 2))
    else:
        target, valid = out + column[None, :], is_token & (column[None, :] < N)
        if ADD:  # rounded first, as in the Hopper kernel that takes the larger batches
            result = result.to(out.dtype.element_ty).to(tl.float32) + tl.load(target, valid).to(tl.float32)
        tl.store(target, result, mask=valid)


@triton.jit(do_not_specialize_on_alignment=["x"])
def _mean_square_kernel(x, out, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * STRIDE + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token, tl.sum(row * row) / WIDTH)


def product(
    gpu: Gpu,
    x: Tensor,
    x_scale: Tensor | None,
    linear: Linear,
    out: Tensor,
    tile: ProductTile,
    activation: Activation | None = None,
    add: bool = False,
) -> Tensor:
    """`x` and `out` may have a head axis after the tokens. The weight then has one in front."""
    weight, tokens, is_by_head = linear.weight, len(x), linear.weight.ndim == 3
    heads, height, width = weight.shape if is_by_head else (1, *weight.shape)
    x_head, weight_head, out_head = (
        (x.stride(1), weight.stride(0), out.stride(1)) if is_by_head else (0, 0, 0)
    )
    _product_kernel[(ceil_div(tokens, tile.tokens) * ceil_div(height, tile.outputs), heads)](
        x, x_scale, weight, linear.scale, linear.bias, out, tokens, height, width,
        x_head, x.stride(0), weight_head, *weight.stride()[-2:], out_head, out.stride(0), activation, add,
        *tile[:3], num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out


def mean_square(x: Tensor) -> Tensor:
    out, width = x.new_empty((len(x), 1), dtype=torch.float32), x.shape[1]
    _mean_square_kernel[(len(x),)](x, out, x.stride(0), width, power_of_two(width))
    return out

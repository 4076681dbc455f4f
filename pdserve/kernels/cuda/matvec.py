"""A linear layer for one token, with the norm before it and the activation or residual after it.

The step is bound by reading weights, so each program asks for its first weights before it waits for
the previous kernel. fp8 weights meet the token unquantised.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.cuda.rowwise import silu_mul
from pdserve.kernels.interface import Linear, Norm


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


@triton.jit
def _load_weights(rows, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    # Eight to a thread, as for the token, also in fp8.
    column = tl.max_contiguous(tl.arange(start, start + COLUMNS), 8)[None, :]
    return tl.load(rows + column, mask=column < WIDTH, other=0.0, eviction_policy="evict_first")


@triton.jit
def _matvec_kernel(
    x, gain, weight, scale, bias, out, eps,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    readable = tl.minimum(row, HEIGHT - 1)
    rows = weight + readable[:, None].to(tl.int64) * WIDTH
    tile = _load_weights(rows, 0, WIDTH, COLUMNS)
    await_inputs(OVERLAP)
    if ADD:
        residual = tl.load(out + readable)
    products = tl.zeros([ROWS, COLUMNS // 8], tl.float32)
    squares = tl.zeros([1, COLUMNS], tl.float32)
    for start in tl.static_range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        current = tile
        if start + COLUMNS < WIDTH:
            tile = _load_weights(rows, start + COLUMNS, WIDTH, COLUMNS)
        values = tl.load(x + column[None, :], mask=column[None, :] < WIDTH, other=0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + column[None, :], mask=column[None, :] < WIDTH, other=0.0).to(tl.float32)
        # A thread holds eight neighbours; summing them at once saves registers.
        products += tl.sum(tl.reshape(current.to(tl.float32) * values, [ROWS, COLUMNS // 8, 8]), 2)
    result = tl.sum(products, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    if scale is not None:
        result *= tl.load(scale + readable)
    if bias is not None:
        result += tl.load(bias + readable).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS // 2, 2]))
        pair = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + pair, silu_mul(gate, up), mask=pair < HEIGHT // 2)
    else:
        if ADD:
            result += residual.to(tl.float32)
        tl.store(out + row, result, mask=row < HEIGHT)


def choose_tile(weight: Tensor) -> Tile:
    width = weight.shape[1]
    if width >= 4096:
        return Tile(4, 4096, 8)
    if width == 2048:
        return Tile(8, 2048, 8)
    return Tile(8 if width <= 1024 else 4, max(8, min(power_of_two(width), 1024)), 4)


def matvec(
    gpu: Gpu,
    x: Tensor,
    norm: Norm | None,
    linear: Linear,
    out: Tensor,
    gated: bool = False,
    add: bool = False,
) -> Tensor:
    height, width = linear.weight.shape
    tile = choose_tile(linear.weight)
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    _matvec_kernel[(ceil_div(height, tile.rows),)](
        x, gain, linear.weight, linear.scale, linear.bias, out, eps,
        height, width, gated, add, tile.rows, tile.columns, num_warps=tile.warps, **gpu.overlap,
    )  # fmt: skip
    return out

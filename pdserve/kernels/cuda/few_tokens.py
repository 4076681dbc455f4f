"""A linear layer for up to 16 tokens, with the activation or the residual after it.

Each warp takes its own slice of the inputs, so a program needs only a few rows of weights, and even a
small layer has enough programs to keep the memory busy.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div
from pdserve.kernels.cuda.rowwise import silu_mul
from pdserve.kernels.interface import Linear


class Tile(NamedTuple):
    tokens: int
    warps: int
    stages: int


TILES = (Tile(8, 4, 3), Tile(16, 2, 4))  # each takes 96 KiB of shared memory
MOST_TOKENS = TILES[-1].tokens
_ROWS, _COLUMNS = 16, 256


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens_kernel(
    x, weight, bias, out, tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TOKENS)
    readable = tl.minimum(row, HEIGHT - 1)
    rows, inputs = weight + readable[None, :, None].to(tl.int64) * WIDTH, x + token[None, :, None] * WIDTH
    lanes = tl.arange(0, WARPS)[:, None, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    products = tl.zeros([WARPS, ROWS, TOKENS], tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, WIDTH, WARPS * COLUMNS):
        column = start + lanes
        tile = tl.load(rows + column, mask=column < WIDTH, other=0.0, eviction_policy="evict_first")
        values = tl.load(inputs + column, mask=(column < WIDTH) & (token[None, :, None] < tokens), other=0.0)
        products = tl.dot(tile, tl.permute(values, 0, 2, 1), products)
    result = tl.trans(tl.sum(products, 0))
    if bias is not None:
        result += tl.load(bias + readable).to(tl.float32)[None, :]
    real = token[:, None] < tokens
    if GATED:
        gate, up = tl.split(tl.reshape(result, [TOKENS, ROWS // 2, 2]))
        pair = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)[None, :]
        tl.store(
            out + token[:, None] * (HEIGHT // 2) + pair, silu_mul(gate, up), mask=real & (pair < HEIGHT // 2)
        )
    else:
        target, real = out + token[:, None] * HEIGHT + row[None, :], real & (row[None, :] < HEIGHT)
        if ADD:
            result += tl.load(target, mask=real).to(tl.float32)
        tl.store(target, result, mask=real)


def project_few(
    gpu: Gpu, x: Tensor, linear: Linear, out: Tensor, gated: bool = False, add: bool = False
) -> Tensor:
    height, width = linear.weight.shape
    tile = next(tile for tile in TILES if tile.tokens >= x.shape[0])
    _few_tokens_kernel[(ceil_div(height, _ROWS),)](
        x, linear.weight, linear.bias, out, x.shape[0], height, width, gated, add,
        tile.tokens, _ROWS, _COLUMNS, tile.warps, num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out

"""A matrix product with the gated activation or the residual add in its epilogue, on Hopper.

It is used where it beats cuBLAS: for about 64 tokens, for small layers, and for the gated layer, whose
activation would otherwise be a pass of its own over memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div
from pdserve.kernels.cuda.rowwise import silu_mul
from pdserve.kernels.interface import Linear


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


_NARROW = Tile(64, 32, 256, 4, 4)
_WIDE = Tile(128, 256, 64, 8, 4)
_FEWEST_TOKENS = 48  # descriptors are slow to fill a tile that lies mostly outside the tensor


@triton.jit(do_not_specialize=["tokens"])
def _matmul_kernel(
    x, weight, out, tokens, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    down = tl.cdiv(tokens, TOKENS)
    await_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        # Tiles go in bands of tokens, so that those in flight share their inputs in the L2 cache.
        top = tile // (BAND * ACROSS) * BAND
        band, within = tl.minimum(down - top, BAND), tile % (BAND * ACROSS)
        token, row = (top + within % band) * TOKENS, within // band * ROWS
        result = tl.zeros([TOKENS, ROWS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            result = tl.dot(x.load([token, start]), weight.load([row, start]).T, result)
        if GATED:
            gate, up = tl.split(tl.reshape(result, [TOKENS, ROWS // 2, 2]))
            out.store([token, row // 2], silu_mul(gate, up).to(out.dtype))
        elif ADD:
            out.atomic_add([token, row], result.to(out.dtype))
        else:
            out.store([token, row], result.to(out.dtype))


def _count_tiles(tile: Tile, tokens: int, height: int) -> int:
    return ceil_div(tokens, tile.tokens) * ceil_div(height, tile.rows)


def choose_tile(gpu: Gpu, tokens: int, linear: Linear, gated: bool) -> Tile | None:
    """None where cuBLAS is the better choice, or the only one."""
    height, width = linear.weight.shape
    fits = linear.weight.dtype in (torch.bfloat16, torch.float16) and height % 16 == width % 8 == 0
    if not gpu.is_hopper or not fits or linear.bias is not None or tokens < _FEWEST_TOKENS:
        return None
    if tokens <= _NARROW.tokens or _count_tiles(_NARROW, tokens, height) <= gpu.processors:
        return _NARROW
    tiles = _count_tiles(_WIDE, tokens, height)
    busy = tiles / (ceil_div(tiles, gpu.processors) * gpu.processors)
    return _WIDE if gated and busy >= 0.7 else None


def token_counts(gpu: Gpu, linear: Linear, gated: bool, fewest: int) -> list[int]:
    """A small number of tokens for each answer that `choose_tile` gives from `fewest` on."""
    candidates = [fewest, *range(_NARROW.tokens, 1 << 15, _NARROW.tokens)]
    return list({choose_tile(gpu, tokens, linear, gated): tokens for tokens in reversed(candidates)}.values())


def matmul(
    gpu: Gpu, x: Tensor, weight: Tensor, out: Tensor, tile: Tile, gated: bool = False, add: bool = False
) -> Tensor:
    tokens, (height, width) = x.shape[0], weight.shape
    tiles = _count_tiles(tile, tokens, height)
    _matmul_kernel[(min(tiles, gpu.processors),)](
        TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(out, [tile.tokens, tile.rows // 2 if gated else tile.rows]),
        tokens, height, width, gated, add, tile.tokens, tile.rows, tile.depth, 16,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out

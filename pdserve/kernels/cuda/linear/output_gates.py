"""Output gates: a sigmoid after attention, and an RMS norm with SiLU after a recurrence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.interface import GatedNorm

_BLOCK = 1024  # elements for each program, unless one group is larger


@triton.jit
def _sigmoid_gate_kernel(
    x, gate, out, WIDTH: tl.constexpr, GATE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_inputs(OVERLAP)
    row = tl.load(x + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    logit = tl.load(gate + token * GATE_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, row * tl.sigmoid(logit), mask=inside)


@triton.jit
def _gated_norm_kernel(
    x, gate, weight, out, eps,
    WIDTH: tl.constexpr, GATE_STRIDE: tl.constexpr, GROUP: tl.constexpr, GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program has ROWS groups of one token."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]) * GROUP + lane
    inside = (lane < GROUP) & (column < WIDTH)
    factor = tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    await_inputs(OVERLAP)
    rows = tl.load(x + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    logit = tl.load(gate + token * GATE_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    if GATE_FIRST:
        rows *= logit * tl.sigmoid(logit)
    else:
        factor *= logit * tl.sigmoid(logit)
    inverse = tl.rsqrt(tl.sum(rows * rows, 1) / GROUP + eps)
    tl.store(out + token * WIDTH + column, rows * inverse[:, None] * factor, mask=inside)


def sigmoid_gate(gpu: Gpu, x: Tensor, gate: Tensor) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    _sigmoid_gate_kernel[(tokens, ceil_div(width, _BLOCK))](
        x, gate, out, width, gate.stride(0), _BLOCK, **gpu.overlap
    )
    return out


def gated_norm(gpu: Gpu, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    (tokens, width), out, block = x.shape, torch.empty_like(x), power_of_two(norm.group)
    rows = max(1, _BLOCK // block)
    _gated_norm_kernel[(tokens, ceil_div(width, rows * norm.group))](
        x, gate, norm.weight, out, norm.eps,
        width, gate.stride(0), norm.group, norm.gate_first, rows, block, **gpu.overlap,
    )  # fmt: skip
    return out

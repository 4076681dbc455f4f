"""RMS norm, gated activation and fp8 quantisation: the row-wise kernels between matmuls."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.interface import Norm
from pdserve.kernels.routing import SWIGLU_ALPHA, Activation

_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)


class Quantized(NamedTuple):
    values: Tensor  # [tokens, width] float8_e4m3fn
    scale: Tensor  # [tokens, 1] float32


@triton.jit
def act_and_mul(gate, up, ACTIVATION: tl.constexpr):
    """Both activations are the gate times a sigmoid, because (1 + tanh(x)) / 2 is sigmoid(2x)."""
    logit = gate
    if ACTIVATION == "gelu":
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)  # the factor is 2 * sqrt(2 / pi)
    return tl.fdiv(gate * up, 1.0 + tl.exp(-logit))


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr):
    """LIMIT is as `Experts.swiglu_limit`."""
    if LIMIT is None:
        return act_and_mul(gate, up, ACTIVATION)
    else:
        # Comparisons keep a NaN, which tl.minimum would drop.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if ACTIVATION == "clamped_silu":
            return act_and_mul(gate, up, "silu")
        return tl.fdiv(gate * (up + 1.0), 1.0 + tl.exp(-gate * _SWIGLU_ALPHA))


@triton.jit
def _store_quantized(row, values, scale, mask):
    step = tl.maximum(tl.max(tl.abs(row)), 1e-12) / 448.0
    tl.store(values, (row * (1.0 / step)).to(tl.float8e4nv), mask=mask)
    tl.store(scale, step)


@triton.jit
def _norm_kernel(x, weight, out, scale, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Normalises if there is a `weight`, and quantises if there is a `scale`."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if weight is not None:
        norm_w = tl.load(weight + column, mask=inside, other=0.0)
    await_inputs(OVERLAP)
    row = tl.load(x + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * norm_w.to(tl.float32)
    if scale is not None:
        _store_quantized(row, out + token * WIDTH + column, scale + token, inside)
    else:
        tl.store(out + token * WIDTH + column, row, mask=inside)


@triton.jit
def _activate_kernel(
    pairs, out, scale,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    await_inputs(OVERLAP)
    both = tl.load(pairs + token * 2 * WIDTH + source, mask=source < 2 * WIDTH, other=0.0)
    gate, up = tl.split(tl.reshape(both, [BLOCK, 2]))
    row = act_and_mul(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    if scale is not None:
        _store_quantized(row, out + token * WIDTH + column, scale + token, column < WIDTH)
    else:
        tl.store(out + token * WIDTH + column, row, mask=column < WIDTH)


@triton.jit
def _squared_relu_kernel(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    await_inputs(OVERLAP)
    row = tl.load(values, mask=column < WIDTH, other=0.0).to(tl.float32)
    # A comparison keeps a NaN, which tl.maximum would drop.
    tl.store(values, tl.where(row < 0, 0.0, row * row), mask=column < WIDTH)


def _empty_quantized(like: Tensor, width: int) -> Quantized:
    values = like.new_empty((like.shape[0], width), dtype=torch.float8_e4m3fn)
    return Quantized(values, like.new_empty((like.shape[0], 1), dtype=torch.float32))


def _launch_norm(gpu: Gpu, x: Tensor, norm: Norm | None, out: Tensor, scale: Tensor | None) -> None:
    tokens, width = x.shape
    block = power_of_two(width)
    weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    warps = min(16, max(1, block // 512))
    _norm_kernel[(tokens,)](x, weight, out, scale, eps, width, block, num_warps=warps, **gpu.overlap)


def normalize(gpu: Gpu, x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    out = torch.empty_like(x)
    _launch_norm(gpu, x, norm, out, None)
    return out


def quantize(gpu: Gpu, x: Tensor, norm: Norm | None = None) -> Quantized:
    out = _empty_quantized(x, x.shape[1])
    _launch_norm(gpu, x, norm, *out)
    return out


def activate(gpu: Gpu, pairs: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, for columns that alternate between gate and up."""
    tokens, width = pairs.shape[0], pairs.shape[1] // 2
    out = pairs.new_empty((tokens, width))
    _activate_kernel[(tokens, ceil_div(width, 1024))](
        pairs, out, None, activation, width, 1024, **gpu.overlap
    )
    return out


def squared_relu(gpu: Gpu, x: Tensor) -> Tensor:
    """In place."""
    tokens, width = x.shape
    _squared_relu_kernel[(tokens, ceil_div(width, 1024))](x, width, 1024, **gpu.overlap)
    return x


def activate_and_quantize(gpu: Gpu, pairs: Tensor, activation: Activation) -> Quantized:
    tokens, width = pairs.shape[0], pairs.shape[1] // 2
    out = _empty_quantized(pairs, width)
    block = power_of_two(width)
    warps = min(16, max(1, block // 512))
    _activate_kernel[(tokens, 1)](pairs, *out, activation, width, block, num_warps=warps, **gpu.overlap)
    return out

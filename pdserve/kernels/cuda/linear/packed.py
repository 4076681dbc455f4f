"""A linear layer whose weights stay packed: each tile is dequantised in registers, and multiplied in 16 bits.

Block fp8 is multiplied in fp8 instead, where the card can and there are enough tokens for arithmetic to
matter. The input is then quantised in groups of 128, as such models were trained.
This kernel is for any card. Hopper has a faster one, for all but unusual sizes.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div
from pdserve.kernels.cuda.linear import block_cublas, packed_check, rowwise
from pdserve.kernels.cuda.linear.hopper import layers as hopper
from pdserve.kernels.cuda.linear.hopper.product import HopperTile, product
from pdserve.kernels.cuda.linear.matvec import matvec, reads_blocks
from pdserve.kernels.cuda.linear.operands import FP8_BLOCKS, quantized_groups
from pdserve.kernels.cuda.linear.rowwise import act_and_mul
from pdserve.kernels.interface import Linear, Norm, Packing
from pdserve.kernels.routing import Activation


class PackedTile(NamedTuple):
    rows: int  # tokens
    columns: int  # outputs
    depth: int
    warps: int
    stages: int


# (most tokens, tile). They fit every card's shared memory, and have not been tuned on any.
PACKED_TILES = (
    (16, PackedTile(16, 32, 256, 4, 3)),
    (64, PackedTile(64, 64, 128, 4, 3)),
    (1 << 30, PackedTile(128, 128, 64, 8, 3)),
)
FLOAT32_TILES = ((1 << 30, PackedTile(16, 32, 64, 4, 2)),)
FP8_MIN_ROWS = 64


@triton.jit
def _decode_fp8(stored):
    """From uint8, on a card that has no fp8 type. The bits are moved to where float16 has them."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    else:
        return stored.to(tl.float32)


@triton.jit
def _decode(stored, ELEMENT: tl.constexpr):
    if ELEMENT == "fp8":
        return _decode_fp8(stored)
    else:
        nibbles = tl.interleave(stored & 15, stored >> 4)
        if ELEMENT == "int4":
            return nibbles.to(tl.float32)
        else:
            bits = nibbles.to(tl.uint16)
            half = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
            return half.to(tl.float32) * 16384.0


@triton.jit
def _decode_scales(stored, EXPONENTS: tl.constexpr):
    if EXPONENTS:
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return _decode_fp8(stored)


@triton.jit
def packed_product(
    x, x_scale, weight, scale, group_scale, zero_point, bias, token, expert, output, N: tl.constexpr,
    K: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, EXPONENTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """These rows of x times these of an expert's weight, with the bias. SPAN divides GROUP and BLOCK_K."""
    PER_BYTE: tl.constexpr = 1 if ELEMENT == "fp8" else 2
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    line, first_group = expert * N + output, expert * GROUPS * N + output
    depth, byte = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    inputs, weights = x + token[:, None] * K + depth, weight + line[:, None] * (K // PER_BYTE) + byte
    # The weights are the left operand, which Hopper can take from registers.
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        done, first_byte = step * BLOCK_K, step * (BLOCK_K // PER_BYTE)
        if K % BLOCK_K == 0:
            a, stored = tl.load(inputs + done), tl.load(weights + first_byte)
        else:
            a = tl.load(inputs + done, mask=done + depth < K, other=0.0)
            stored = tl.load(weights + first_byte, mask=first_byte + byte < K // PER_BYTE, other=0.0)
        if x_scale is not None:  # a step is one group
            scales = _decode_scales(tl.load(group_scale + first_group + step * N), EXPONENTS)
            acc += (
                tl.dot(stored, tl.trans(a))
                * scales[:, None]
                * tl.load(x_scale + token * GROUPS + step)[None, :]
            )
        else:
            values = _decode(stored, ELEMENT)
            if group_scale is not None:
                group = tl.minimum((done + tl.arange(0, BLOCK_K // SPAN) * SPAN) // GROUP, GROUPS - 1)
                place = first_group[:, None] + group[None, :] * N
                spans = tl.reshape(values, [BLOCK_N, BLOCK_K // SPAN, SPAN])
                if zero_point is not None:
                    spans -= tl.load(zero_point + place).to(tl.float32)[:, :, None]
                elif ELEMENT == "int4":
                    spans -= 8.0
                spans *= _decode_scales(tl.load(group_scale + place), EXPONENTS)[:, :, None]
                values = tl.reshape(spans, [BLOCK_N, BLOCK_K])
            summed = tl.dot(values.to(a.dtype), tl.trans(a), acc, input_precision="ieee")
            # The condition always holds, but it makes Hopper wait for the product. Otherwise Triton 3.6
            # reuses the weights' registers while the tensor cores may still read them.
            acc = tl.where(step < K, summed, acc)
    if scale is not None:
        acc *= tl.load(scale + line)[:, None]
    if bias is not None:
        acc += tl.load(bias + line).to(tl.float32)[:, None]
    return tl.trans(acc)


@triton.jit(do_not_specialize=["tokens"])
def _packed_kernel(
    x, x_scale, weight, scale, group_scale, zero_point, bias,
    K: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, EXPONENTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    out, tokens, N: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    await_inputs(OVERLAP)
    result = packed_product(
        x, x_scale, weight, scale, group_scale, zero_point, bias,
        tl.minimum(token, tokens - 1), 0, tl.minimum(column, N - 1).to(tl.int64), N,
        K, ELEMENT, GROUP, SPAN, EXPONENTS, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    valid = token[:, None] < tokens
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        half = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        activated = act_and_mul(gate, up, ACTIVATION)
        tl.store(out + token[:, None] * (N // 2) + half, activated, mask=valid & (half < N // 2))
    else:
        target, valid = out + token[:, None] * N + column[None, :], valid & (column[None, :] < N)
        if ADD:
            result += tl.load(target, mask=valid).to(tl.float32)
        tl.store(target, result, mask=valid)


def packed_tiles(dtype: torch.dtype) -> tuple[tuple[int, PackedTile], ...]:
    return FLOAT32_TILES if dtype == torch.float32 else PACKED_TILES


def product_arguments(gpu: Gpu, x: Tensor, linear: Linear, tile: PackedTile) -> tuple[Any, ...]:
    """The first arguments of a kernel that calls `packed_product`. This may launch one that quantises x."""
    width, depth, x_scale = x.shape[1], tile.depth, None
    element, group = linear.packing or Packing("fp8", width)  # by channel, on a card without fp8
    if linear.packing == FP8_BLOCKS and gpu.has_fp8 and tile.rows >= FP8_MIN_ROWS:
        (x, x_scale, _), depth = quantized_groups(gpu, x), group
    weight = linear.weight
    # Only a slice of a layer's rows is copied here.
    scales, zeros = (
        each if each is None else each.mT.contiguous() for each in (linear.group_scale, linear.zero_point)
    )
    exponents = scales is not None and scales.dtype == torch.uint8
    if not gpu.has_fp8:
        weight = weight.view(torch.uint8)
        if scales is not None and scales.dtype == torch.float8_e4m3fn:
            scales = scales.view(torch.uint8)
    return (
        x, x_scale, weight, linear.scale, scales, zeros, linear.bias,
        width, element, group, math.gcd(group, depth), exponents, tile.rows, tile.columns, depth,
    )  # fmt: skip


def packed_linear(
    gpu: Gpu,
    x: Tensor,
    norm: Norm | None,
    linear: Linear,
    out: Tensor,
    tile: PackedTile | HopperTile,
    activation: Activation | None,
    add: bool,
) -> None:
    if isinstance(tile, HopperTile):
        product(gpu, hopper.operand(gpu, x, linear, norm), linear, out, tile, activation=activation, add=add)
        return
    tokens, height = len(x), len(linear.weight)
    x = rowwise.normalize(gpu, x, norm)
    _packed_kernel[(ceil_div(tokens, tile.rows), ceil_div(height, tile.columns))](
        *product_arguments(gpu, x, linear, tile), out, tokens, height, activation, add,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip


class PackedProjections:
    """The first use of a layer's shape compiles its kernels for every number of tokens, and checks them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._compiled: set[tuple[object, ...]] = set()

    def project(self, x: Tensor, norm: Norm | None, linear: Linear, activation: Activation | None) -> Tensor:
        self.compile(x, norm, linear, activation, add=False)
        if not activation and self._prefers_cublas(x, linear):
            return block_cublas.block_product(self._gpu, x, norm, linear)
        height = len(linear.weight)
        out = x.new_empty((len(x), height // 2 if activation else height))
        self._run(x, norm, linear, out, activation, add=False)
        return out

    def add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self.compile(x, None, linear, None, add=True)
        if self._prefers_cublas(x, linear):
            residual += block_cublas.block_product(self._gpu, x, None, linear)
        else:
            self._run(x, None, linear, residual, None, add=True)

    def _prefers_cublas(self, x: Tensor, linear: Linear) -> bool:
        return len(x) >= block_cublas.MIN_TOKENS and block_cublas.serves(self._gpu, linear, x.dtype)

    def _run(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        out: Tensor,
        activation: Activation | None,
        add: bool,
    ) -> None:
        gpu, tokens = self._gpu, len(x)
        if tokens == 1 and reads_blocks(gpu, linear):
            matvec(gpu, x, norm, linear, out, activation, add)
            return
        tile: PackedTile | HopperTile
        if hopper.serves(gpu, linear, x.dtype):
            tile = hopper.linear_tile(gpu, tokens, linear)
        else:
            tile = next(tile for most, tile in packed_tiles(x.dtype) if tokens <= most)
        packed_linear(gpu, x, norm, linear, out, tile, activation, add)

    def compile(
        self, x: Tensor, norm: Norm | None, linear: Linear, activation: Activation | None, add: bool
    ) -> None:
        gpu, is_served = self._gpu, hopper.serves(self._gpu, linear, x.dtype)
        form = linear.weight.shape, linear.precision, linear.block_rows, linear.bias is None, is_served
        if (key := (x.dtype, *form, norm and norm.weight.dtype, activation, add)) in self._compiled:
            return
        self._compiled.add(key)
        height = len(linear.weight)
        sample, unused = x.new_zeros((2, x.shape[1])), x.new_zeros((2, height // 2 if activation else height))
        tiles: list[tuple[int, PackedTile | HopperTile]] = list(packed_tiles(x.dtype))
        if is_served:
            tiles = [(1 << 30, tile) for tile in hopper.linear_tiles(linear)]
        for most, tile in tiles:
            packed_linear(gpu, sample, norm, linear, unused, tile, activation, add)
            if packed_check.is_wanted(x):
                self._check(x, linear, packed_check.token_count(most, tile[0]), tile, activation, add)
        self._run(sample[:1], norm, linear, unused[:1], activation, add)

    def _check(
        self,
        like: Tensor,
        linear: Linear,
        tokens: int,
        tile: PackedTile | HopperTile,
        activation: Activation | None,
        add: bool,
    ) -> None:
        x, height = packed_check.exact_inputs(tokens, like.shape[1]), len(linear.weight)
        expected = packed_check.Expected(x, linear, like.dtype, activation)
        out = like.new_zeros((tokens, height // 2 if activation else height))
        if add:
            expected.add_residual(out)
        packed_linear(self._gpu, x.to(like), None, linear, out, tile, activation, add)
        expected.require(out, "linear")

"""Decodes and short chunks, token by token. The state is read into registers once, and written once."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs
from pdserve.kernels.cuda.recurrent.plan import RecurrentPlan, load_sequence
from pdserve.kernels.cuda.recurrent.state import (
    UNSPECIALIZED,
    head_channels,
    head_sizes,
    matrix_rows,
    softplus,
    state_arguments,
)
from pdserve.kernels.cuda.recurrent.tiles import Tiles
from pdserve.kernels.interface import Batch, Recurrence


@triton.jit(
    do_not_specialize=[*UNSPECIALIZED, "gates", "gates_stride", "decay_rate", "step_bias", "skip", "clears"]
)
def _step_kernel(
    mixed, gates, gates_stride, decay_rate, step_bias, skip, out, sequences, clears,
    SHORT: tl.constexpr, TILE: tl.constexpr,
    pool, live, snapshot, table_stride, first, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each row of a matrix advances by itself, so a program takes TILE rows of one head."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    head, row = tl.program_id(0) // (VALUE // TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
    offset, length, slot, has_state, writes, cut = load_sequence(sequences, tl.program_id(1))
    if (length == 0) | (length > SHORT):
        await_inputs(OVERLAP)
        if clears != 0:
            tl.store(out + offset * (HEADS * VALUE) + row, 0.0)
        return
    # The convolution, which may still be running, does not write the matrices.
    pages, copy = live + slot * table_stride, snapshot + slot * table_stride
    first_row = first // KEY + tl.program_id(0) * TILE
    address = matrix_rows(pool, pages, first_row, TILE, KEY, PAGE, PAGE_STRIDE)
    state = tl.zeros([TILE, KEY], tl.float32)
    if has_state:
        state = tl.load(address)
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    q_at, k_at, _ = head_channels(head, HEADS, KEY_HEADS, KEY, VALUE)
    dim = tl.arange(0, KEY)[None, :]
    await_inputs(OVERLAP)
    for token in range(length):
        own, gate = mixed + (offset + token) * CHANNELS, gates + (offset + token) * gates_stride + head
        q, k = tl.load(own + q_at + dim).to(tl.float32), tl.load(own + k_at + dim).to(tl.float32)
        v = tl.load(own + 2 * KEY_HEADS * KEY + row).to(tl.float32)
        step = softplus(tl.load(gate).to(tl.float32) + bias)
        state *= tl.exp(step * rate)
        if DELTA:
            update = tl.sigmoid(tl.load(gate + HEADS).to(tl.float32)) * (v - tl.sum(state * k, 1))
        else:
            update = step * v
        state += update[:, None] * k
        result = tl.sum(state * q, 1)
        if skip is not None:
            result += tl.load(skip + head) * v
        tl.store(out + (offset + token) * (HEADS * VALUE) + row, result)
        if token + 1 == cut:
            tl.store(matrix_rows(pool, copy, first_row, TILE, KEY, PAGE, PAGE_STRIDE), state)
    if writes:
        tl.store(address, state)


def advance_tokens(
    gpu: Gpu,
    tiles: Tiles,
    mixed: Tensor,
    gates: Tensor,
    recurrence: Recurrence,
    pool: Tensor,
    batch: Batch,
    plan: RecurrentPlan,
    out: Tensor,
) -> None:
    assert batch.states
    _step_kernel[(out.shape[1] // tiles.step_values, len(plan.sequences))](
        mixed, gates, gates.stride(0), recurrence.decay_rate, recurrence.step_bias, recurrence.skip,
        out, plan.sequences, int(not len(batch.chunks)), tiles.short, tiles.step_values,
        **state_arguments(pool, batch.states, recurrence.layout.matrices(recurrence.layer)),
        **head_sizes(recurrence), **gpu.overlap, num_warps=tiles.step_warps,
    )  # fmt: skip

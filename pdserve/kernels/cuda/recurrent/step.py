"""Decodes and short chunks, token by token. The state is read into registers once."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs
from pdserve.kernels.cuda.recurrent.matrices import (
    MATRIX_UNSPECIALIZED,
    load_count,
    load_matrix,
    locate_tile,
    matrix_arguments,
    store_count,
    store_matrix,
    store_pending,
)
from pdserve.kernels.cuda.recurrent.plan import load_sequence
from pdserve.kernels.cuda.recurrent.state import head_channels, head_sizes, softplus
from pdserve.kernels.cuda.recurrent.tiles import RecurrentTiles
from pdserve.kernels.interface import Batch, Recurrence

STEP_UNSPECIALIZED = [
    *MATRIX_UNSPECIALIZED, "gates", "gates_stride", "decay_rate", "step_bias", "skip", "sequences",
    "clears", "repeats",
]  # fmt: skip


@triton.jit(do_not_specialize=STEP_UNSPECIALIZED)
def _step_kernel(
    mixed, gates, gates_stride, decay_rate, step_bias, skip, out, sequences, clears, repeats,
    SHORT: tl.constexpr, PENDING: tl.constexpr,
    pool, live, snapshot, table_stride, first, first_pending, SHAPE: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each row of a matrix advances by itself, so a program takes TILE rows of one head."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    TILE: tl.constexpr = SHAPE.tile
    head, row = tl.program_id(0) // (VALUE // TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
    offset, length, slot, has_state, writes, cut = load_sequence(sequences, tl.program_id(1))
    if (length == 0) | (length > SHORT):
        await_inputs(OVERLAP)
        if clears != 0:
            tl.store(out + offset * (HEADS * VALUE) + row, 0.0)
        return
    # The convolution, which may still be running, does not write the matrices.
    pages, copy = live + slot * table_stride, snapshot + slot * table_stride
    tile = locate_tile(pool, first, first_pending, SHAPE)
    if (repeats != 0) & has_state & (cut == 0):
        count = load_count(pages, tile, SHAPE) + length
        if count <= SHAPE.pending:  # the round left these tokens' updates beyond the old count
            await_inputs(OVERLAP)
            store_count(pages, tile, count, SHAPE)
            return
    # A state that starts here has no stored matrix to append to.
    state, count = tl.zeros([TILE, KEY], tl.float32), tl.full([], SHAPE.pending, tl.int32)
    if has_state:
        count = load_count(pages, tile, SHAPE)
        state = load_matrix(pages, tile, count, SHAPE)
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    q_at, k_at, _ = head_channels(head, HEADS, KEY_HEADS, KEY, VALUE)
    dim = tl.arange(0, KEY)[None, :]
    await_inputs(OVERLAP)
    for token in range(length):
        own, gate = mixed + (offset + token) * CHANNELS, gates + (offset + token) * gates_stride + head
        q, k = tl.load(own + q_at + dim).to(tl.float32), tl.load(own + k_at + dim).to(tl.float32)
        v = tl.load(own + 2 * KEY_HEADS * KEY + row).to(tl.float32)
        step = softplus(tl.load(gate).to(tl.float32) + bias)
        decay = tl.exp(step * rate)
        state *= decay
        if DELTA:
            update = tl.sigmoid(tl.load(gate + HEADS).to(tl.float32)) * (v - tl.sum(state * k, 1))
        else:
            update = step * v
        state += update[:, None] * k
        result = tl.sum(state * q, 1)
        if skip is not None:
            result += tl.load(skip + head) * v
        tl.store(out + (offset + token) * (HEADS * VALUE) + row, result)
        if count + token < PENDING:
            store_pending(pages, tile, count + token, k, update, decay, SHAPE)
        if token + 1 == cut:
            store_matrix(copy, tile, state, SHAPE)
    if writes:
        if count + length <= PENDING:
            store_count(pages, tile, count + length, SHAPE)
        else:
            store_matrix(pages, tile, state, SHAPE)


def advance_tokens(
    gpu: Gpu,
    tiles: RecurrentTiles,
    mixed: Tensor,
    gates: Tensor,
    recurrence: Recurrence,
    pool: Tensor,
    batch: Batch,
    sequences: Tensor,
    out: Tensor,
) -> None:
    assert batch.states
    # Blocks leave no updates, so this kernel must have run all of the round's chunks.
    repeats = batch.repeats_round and (batch.max_chunk_length or tiles.short + 1) <= tiles.short
    pending = 0 if tiles.is_deterministic else recurrence.layout.pending_tokens
    _step_kernel[(out.shape[1] // tiles.step_values, len(sequences))](
        mixed, gates, gates.stride(0), recurrence.decay_rate, recurrence.step_bias, recurrence.skip,
        out, sequences, int(not len(batch.chunks)), int(repeats and pending > 0), tiles.short, pending,
        **matrix_arguments(pool, batch.states, recurrence, tiles.step_values),
        **head_sizes(recurrence), **gpu.overlap, num_warps=tiles.step_warps,
    )  # fmt: skip

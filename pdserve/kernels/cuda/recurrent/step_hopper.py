"""Decodes and rounds of drafts on Hopper, in Gluon. One warp takes 16 rows of a head's matrix.

The true matrix is the stored one plus a *term* for each pending or new token: an update times a key. A token
needs only that matrix's products with its key and its query. Those come from the stored matrix's products and
from the terms, so the true matrix is formed only when it has to be written.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pdserve.kernels.cuda.launch import Gpu, await_inputs
from pdserve.kernels.cuda.recurrent.matrices import (
    load_count,
    locate_tile,
    matrix_arguments,
    pending_floats,
)
from pdserve.kernels.cuda.recurrent.plan import load_sequence
from pdserve.kernels.cuda.recurrent.state import head_channels, head_sizes, softplus
from pdserve.kernels.cuda.recurrent.step import STEP_UNSPECIALIZED
from pdserve.kernels.interface import Batch, Recurrence

MOST_TOKENS = 4  # each has its own code, and its own registers
_ROWS, _KEY = gl.constexpr(16), gl.constexpr(128)
_MATRIX = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [1, 1], [1, 0]))
_BY_ROW = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class _Term(NamedTuple):
    """A token that does not exist has zeros, and a decay of 1."""

    key: Any
    update: Any
    decay: Any  # of all that came before it


@gluon.jit
def _dims():
    return gl.arange(0, _KEY, gl.SliceLayout(0, _MATRIX))


@gluon.jit
def _matrix_at(pages, tile, SHAPE: gl.constexpr):
    ROWS: gl.constexpr = SHAPE.page * SHAPE.per_float // _KEY
    DTYPE: gl.constexpr = (
        gl.float32 if SHAPE.per_float == 1 else gl.bfloat16 if SHAPE.is_bfloat16 else gl.float16
    )
    page = gl.load(pages + tile[1] // ROWS).to(gl.int64)
    start = (tile[0] + page * SHAPE.page_stride).to(gl.pointer_type(DTYPE)) + tile[1] % ROWS * _KEY
    return start + gl.arange(0, _ROWS, gl.SliceLayout(1, _MATRIX))[:, None] * _KEY + _dims()[None, :]


@gluon.jit
def _updates_at(pages, tile, token, SHAPE: gl.constexpr):
    """The counts lie where one more token's updates would."""
    at = SHAPE.pending * _KEY + token * SHAPE.value_dim + tile[2]
    return pending_floats(pages, tile, at, SHAPE) + gl.arange(0, _ROWS, _BY_ROW)


@gluon.jit
def _term_at(pages, tile, token, SHAPE: gl.constexpr):
    key = gl.multiple_of(pending_floats(pages, tile, token * _KEY, SHAPE) + _dims(), 16)
    decay = SHAPE.pending * _KEY + (SHAPE.pending + 1) * SHAPE.value_dim + token
    return _Term(key, _updates_at(pages, tile, token, SHAPE), pending_floats(pages, tile, decay, SHAPE))


@gluon.jit
def _only_if(exists, term):
    key, update, decay = term
    return _Term(gl.where(exists, key, 0.0), gl.where(exists, update, 0.0), gl.where(exists, decay, 1.0))


@gluon.jit
def _times(stored, terms, vector):
    """The true matrix's rows, times a key or a query."""
    result = gl.convert_layout(gl.sum(stored.to(gl.float32) * vector[None, :], 1), _BY_ROW)
    for index in gl.static_range(len(terms)):
        key, update, decay = terms[index]
        result = result * decay + update * gl.sum(key * vector, 0)
    return result


@gluon.jit
def _write(pages, tile, stored, terms, count, SHAPE: gl.constexpr):
    """The true matrix after `count` of the terms."""
    kept, decayed = gl.to_tensor(1.0), ()  # type: Any, Any
    for index in gl.static_range(len(terms) - 1, -1, -1):
        key, update, decay = _only_if(index < count, terms[index])
        decayed += ((key, update * kept),)
        kept *= decay
    matrix = stored.to(gl.float32) * kept
    for index in gl.static_range(len(terms)):
        key, update = decayed[index]
        matrix += gl.convert_layout(update, gl.SliceLayout(1, _MATRIX))[:, None] * key[None, :]
    gl.store(_matrix_at(pages, tile, SHAPE), matrix)
    gl.store(_updates_at(pages, tile, SHAPE.pending, SHAPE), 0.0)


@gluon.jit(do_not_specialize=STEP_UNSPECIALIZED)
def _step_hopper_kernel(
    mixed, gates, gates_stride, decay_rate, step_bias, skip, out, sequences, clears, repeats,
    TOKENS: gl.constexpr, pool, live, snapshot, table_stride, first, first_pending, SHAPE: gl.constexpr,
    HEADS: gl.constexpr, KEY_HEADS: gl.constexpr, KEY: gl.constexpr, VALUE: gl.constexpr,
    DELTA: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    CHANNELS: gl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    PENDING: gl.constexpr = SHAPE.pending
    head, row = gl.program_id(0) // (VALUE // _ROWS), gl.program_id(0) * _ROWS + gl.arange(0, _ROWS, _BY_ROW)
    offset, length, slot, has_state, writes, cut = load_sequence(sequences, gl.program_id(1))
    if length == 0:
        await_inputs(OVERLAP)
        if clears != 0:
            gl.store(out + offset * (HEADS * VALUE) + row, 0.0)
        return
    # The convolution, which may still be running, does not write the matrices.
    pages, tile = live + slot * table_stride, locate_tile(pool, first, first_pending, SHAPE)
    count = load_count(pages, tile, SHAPE)
    if (repeats != 0) & has_state & (cut == 0):  # noqa: SIM102 (other steps need not wait for the count)
        if count + length <= PENDING:  # the round left these tokens' updates beyond the old count
            await_inputs(OVERLAP)
            gl.store(_updates_at(pages, tile, PENDING, SHAPE), count + length)
            return
    stored, terms = gl.load(_matrix_at(pages, tile, SHAPE), mask=has_state, other=0.0), ()  # type: Any, Any
    for index in gl.static_range(PENDING):  # all are read, so that no load has to wait for the count
        at = _term_at(pages, tile, index, SHAPE)
        found = _Term(gl.load(at.key), gl.load(at.update), gl.load(at.decay))
        terms += (_only_if(has_state & (index < count), found),)
    count = gl.where(has_state, count, PENDING)  # a state that starts here has no matrix to append to
    rate, bias = gl.load(decay_rate + head), gl.load(step_bias + head)
    q_at, k_at, _ = head_channels(head, HEADS, KEY_HEADS, KEY, VALUE)
    await_inputs(OVERLAP)
    for token in gl.static_range(TOKENS):
        place, exists = offset + gl.minimum(token, length - 1), token < length
        own, gate = mixed + place * CHANNELS, gates + place * gates_stride + head
        q, k = gl.load(own + q_at + _dims()).to(gl.float32), gl.load(own + k_at + _dims()).to(gl.float32)
        v = gl.load(own + 2 * KEY_HEADS * KEY + row).to(gl.float32)
        step = softplus(gl.load(gate).to(gl.float32) + bias)
        decay = gl.exp(step * rate)
        if DELTA:
            strength = 1.0 / (1.0 + gl.exp(-gl.load(gate + HEADS).to(gl.float32)))
            update = strength * (v - decay * _times(stored, terms, k))
        else:
            update = step * v
        terms += (_only_if(exists, _Term(k, update, decay)),)
        result = _times(stored, terms, q)
        if skip is not None:
            result += gl.load(skip + head) * v
        gl.store(out + place * (HEADS * VALUE) + row, result, mask=exists)
        if exists & (count + token < PENDING):
            at = _term_at(pages, tile, count + token, SHAPE)
            gl.store(at.update, update)
            if tile[2] == 0:
                gl.store(at.key, k)
                gl.store(at.decay, decay)
    is_full = count + length > PENDING
    if writes & ~is_full:
        gl.store(_updates_at(pages, tile, PENDING, SHAPE), count + length)
    for side in range(gl.where(cut > 0, 0, 1), gl.where(writes & is_full, 2, 1)):  # the snapshot comes first
        target = gl.where(side == 0, snapshot, live) + slot * table_stride
        # Reading it again, from the L2 cache, frees its registers for more warps.
        again = gl.load(_matrix_at(pages, tile, SHAPE), mask=has_state, other=0.0)
        _write(target, tile, again, terms, PENDING + gl.where(side == 0, cut, length), SHAPE)


def serves(gpu: Gpu, recurrence: Recurrence, pool: Tensor) -> bool:
    """A warp's rows must lie in one page."""
    layout = recurrence.layout
    return gpu.is_hopper and layout.key_dim == _KEY.value and pool.shape[1] % (_ROWS.value * _KEY.value) == 0


def advance_few(
    gpu: Gpu,
    mixed: Tensor,
    gates: Tensor,
    recurrence: Recurrence,
    pool: Tensor,
    batch: Batch,
    sequences: Tensor,
    tokens: int,
    out: Tensor,
) -> None:
    """None of these `sequences` of the plan has more than so many `tokens`."""
    assert batch.states
    _step_hopper_kernel[(out.shape[1] // _ROWS.value, len(sequences))](
        mixed, gates, gates.stride(0), recurrence.decay_rate, recurrence.step_bias, recurrence.skip,
        out, sequences, int(not len(batch.chunks)), int(batch.repeats_round), tokens,
        **matrix_arguments(pool, batch.states, recurrence, _ROWS.value),
        **head_sizes(recurrence), **gpu.overlap, num_warps=1, maxnreg=144 if tokens == 1 else 168,
    )  # fmt: skip

"""Reading and writing a tile of rows of a head's matrix, and its pending updates (see `StateLayout`).

A decode is bound by the traffic of its matrices. So it only appends its update, and every fourth token writes
the matrix. A head's tiles advance in separate programs: each has its own counts and updates, and the keys and
decays that they share are only ever written beyond the count, where no program reads.

Each function takes a request's `pages`, the program's `tile` from `locate_tile`, and a `MatrixShape`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.recurrent.state import UNSPECIALIZED
from pdserve.kernels.interface import Recurrence, StateTables

MATRIX_UNSPECIALIZED = [*UNSPECIALIZED, "first_pending"]


class MatrixShape(NamedTuple):
    """Compile-time sizes. Pages and pending updates are counted in floats."""

    tile: int
    key_dim: int
    value_dim: int
    page: int
    page_stride: int
    pending: int
    pending_floats: int
    is_bfloat16: bool
    per_float: int  # elements of a matrix


def matrix_arguments(
    pool: Tensor, tables: StateTables, recurrence: Recurrence, tile: int
) -> dict[str, object]:
    layout, dtype = recurrence.layout, recurrence.layout.matrix_dtype
    sizes = tile, layout.key_dim, layout.value_dim, pool.shape[1], pool.stride(0), layout.pending_tokens
    return {
        "pool": pool,
        "live": tables.live,
        "snapshot": tables.snapshot,
        "table_stride": tables.live.stride(0),
        "first": recurrence.layer * layout.heads * layout.value_dim,
        "first_pending": layout.pending(recurrence.layer).start // layout.key_dim,
        "SHAPE": MatrixShape(
            *sizes, layout.pending_floats, dtype == "bfloat16", 1 if dtype == "float32" else 2
        ),
    }


@triton.jit
def locate_tile(pool, first, first_pending, SHAPE: tl.constexpr):
    """The pool, the tile's first row in the state and in its head, and its head's pending updates."""
    row = tl.program_id(0) * SHAPE.tile
    pending = first_pending * SHAPE.key_dim + row // SHAPE.value_dim * SHAPE.pending_floats
    return pool, first + row, row % SHAPE.value_dim, pending


@triton.jit
def pending_floats(pages, tile, at, SHAPE: tl.constexpr):
    """The addresses of these floats of the head's pending updates."""
    at += tile[3]
    return tile[0] + tl.load(pages + at // SHAPE.page).to(tl.int64) * SHAPE.page_stride + at % SHAPE.page


@triton.jit
def _by_row(pages, tile, token, SHAPE: tl.constexpr):
    """The addresses of a token's updates. The counts lie where one more token's would."""
    at = SHAPE.pending * SHAPE.key_dim + token * SHAPE.value_dim + tile[2]
    if SHAPE.key_dim % SHAPE.tile == 0:  # then the tile is in one page
        return pending_floats(pages, tile, at, SHAPE) + tl.arange(0, SHAPE.tile)
    else:
        return pending_floats(pages, tile, at + tl.arange(0, SHAPE.tile), SHAPE)


@triton.jit
def _pending(pages, tile, token, SHAPE: tl.constexpr):
    """The addresses of a pending token's key, updates and decay."""
    key = pending_floats(pages, tile, token * SHAPE.key_dim, SHAPE) + tl.arange(0, SHAPE.key_dim)[None, :]
    decay = SHAPE.pending * SHAPE.key_dim + (SHAPE.pending + 1) * SHAPE.value_dim + token
    return key, _by_row(pages, tile, token, SHAPE), pending_floats(pages, tile, decay, SHAPE)


@triton.jit
def _rows(pages, tile, SHAPE: tl.constexpr):
    """The addresses [tile, key dim] of the stored matrix. A row is in one page."""
    ROWS: tl.constexpr = SHAPE.page * SHAPE.per_float // SHAPE.key_dim
    STRIDE: tl.constexpr = SHAPE.page_stride * SHAPE.per_float
    DTYPE: tl.constexpr = (
        tl.float32 if SHAPE.per_float == 1 else tl.bfloat16 if SHAPE.is_bfloat16 else tl.float16
    )
    pool, row = tile[0].to(tl.pointer_type(DTYPE)), tile[1]
    step, dim = tl.arange(0, SHAPE.tile)[:, None], tl.arange(0, SHAPE.key_dim)[None, :]
    if ROWS % SHAPE.tile == 0:  # then so is the tile, and one address saves a program many registers
        start = pool + tl.load(pages + row // ROWS).to(tl.int64) * STRIDE + row % ROWS * SHAPE.key_dim
        return start + step * SHAPE.key_dim + dim
    else:
        rows = row + step
        return pool + tl.load(pages + rows // ROWS).to(tl.int64) * STRIDE + rows % ROWS * SHAPE.key_dim + dim


@triton.jit
def load_count(pages, tile, SHAPE: tl.constexpr):
    at = SHAPE.pending * (SHAPE.key_dim + SHAPE.value_dim) + tile[2]
    return tl.load(pending_floats(pages, tile, at, SHAPE)).to(tl.int32)


@triton.jit
def store_count(pages, tile, count, SHAPE: tl.constexpr):
    tl.debug_barrier()  # in case another thread has yet to read the old one
    tl.store(_by_row(pages, tile, SHAPE.pending, SHAPE), count)


@triton.jit
def load_matrix(pages, tile, count, SHAPE: tl.constexpr):
    state = tl.load(_rows(pages, tile, SHAPE)).to(tl.float32)
    for token in range(count):
        key, update, decay = _pending(pages, tile, token, SHAPE)
        state = state * tl.load(decay) + tl.load(update)[:, None] * tl.load(key)
    return state


@triton.jit
def store_matrix(pages, tile, state, SHAPE: tl.constexpr):
    tl.store(_rows(pages, tile, SHAPE), state)
    store_count(pages, tile, 0, SHAPE)


@triton.jit
def store_pending(pages, tile, token, key, update, decay, SHAPE: tl.constexpr):
    """It takes effect once the count includes it."""
    key_at, update_at, decay_at = _pending(pages, tile, token, SHAPE)
    tl.store(update_at, update)
    if tile[2] == 0:
        tl.store(key_at, key)
        tl.store(decay_at, decay)

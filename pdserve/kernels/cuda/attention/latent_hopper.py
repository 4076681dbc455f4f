"""Latent attention on Hopper, in Gluon: 64 rows of queries over tiles of 64 latents.

The results of 64 rows do not fit one warpgroup's registers, and Triton would compute the scores twice. So a
program has three warpgroups. One loads latents, from pages or from a selection. One computes the scores, the
softmax and the left half of the results. It passes the weights to the third, which computes the right half.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from pdserve.kernels.cuda.attention.paged import MIN_SCORE
from pdserve.kernels.cuda.gluon_names import gather, sync_warps

ROWS = TILE = ROPE = gl.constexpr(64)
RANK, _HALF = gl.constexpr(512), gl.constexpr(256)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
# Places among the barriers. The first four have one for each stage.
_LEFT_FULL, _RIGHT_FULL, _LEFT_FREE, _RIGHT_FREE = (gl.constexpr(2 * pair) for pair in range(4))
_WEIGHTS_READY, _QUERIES_READY = gl.constexpr(8), gl.constexpr(9)


LAUNCH = {"num_warps": 4, "maxnreg": 168}  # the three warpgroups then divide the registers unevenly


class Sizes(NamedTuple):
    heads: int
    key: int  # the part of a head of `q` that comes before its rope
    scale: float
    page: int
    page_stride: int
    first: int  # no query after it sees a key before this position
    top_k: int  # 0 where the keys are all those of a sequence


class Tensors(NamedTuple):
    absorbed: Any
    q: Any
    q_stride: Any
    cos_sin: Any
    cache: Any
    out: Any
    partials: Any  # and `lses`; None where keys are never split
    lses: Any


class LatentJob(NamedTuple):
    """A program's work. A row is a pair of a token and a head, and they are numbered in that order."""

    row: Any
    rows: Any
    position: Any  # of the first row's token
    places: Any  # the sequence's page table, or the token's selection
    begin: Any  # in tiles
    tiles: Any
    partial: Any  # the first row of `partials` to write, or -1 to write `out`
    partial_step: Any


class _Shared(NamedTuple):
    q_left: Any
    q_right: Any
    q_rope: Any
    left: Any  # these three have two stages
    right: Any
    rope: Any
    weights: Any
    factors: Any  # of each row's results
    barriers: Any


@gluon.jit
def _columns(COUNT: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _signal(shared, barrier):
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(shared.barriers.index(barrier))


@gluon.jit
def _load(shared, tensors, job, S: gl.constexpr):
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))[:, None], _columns(_HALF, _COPY)
    queries = tensors.absorbed + (job.row + row) * RANK + column
    gather(shared.q_left, queries, row < job.rows)
    gather(shared.q_right, queries + _HALF, row < job.rows)
    for tile in range(job.tiles):
        index, stage, phase = (job.begin + tile) * TILE + row, tile & 1, (tile >> 1 & 1) ^ 1
        if S.top_k > 0:
            place = gl.load(job.places + index, mask=index < S.top_k, other=-1)
            exists, page = place >= 0, place // S.page
        else:
            place, exists = index, index <= job.position + (job.row % S.heads + job.rows - 1) // S.heads
            page = gl.load(job.places + index // S.page, mask=exists, other=0)
        latents = tensors.cache + (page.to(gl.int64) * S.page_stride + (place & (S.page - 1)) * (RANK + ROPE))
        mbarrier.wait(shared.barriers.index(_LEFT_FREE + stage), phase)
        gather(shared.left.index(stage), latents + column, exists)
        gather(shared.rope.index(stage), latents + RANK + _columns(ROPE, _COPY), exists)
        async_copy.mbarrier_arrive(shared.barriers.index(_LEFT_FULL + stage), increment_count=False)
        mbarrier.wait(shared.barriers.index(_RIGHT_FREE + stage), phase)
        gather(shared.right.index(stage), latents + _HALF + column, exists)
        async_copy.mbarrier_arrive(shared.barriers.index(_RIGHT_FULL + stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _rotate_queries(shared, tensors, job, S: gl.constexpr):
    row = gl.minimum(gl.arange(0, ROWS, gl.SliceLayout(1, _COPY)), job.rows - 1)[:, None]
    dim, head = _columns(ROPE, _COPY), (job.row % S.heads).to(gl.int32) + row
    pair, token = dim % (ROPE // 2), head // S.heads
    source = (
        tensors.q + (job.row // S.heads + token) * tensors.q_stride + head % S.heads * (S.key + ROPE) + S.key
    )
    angles = tensors.cos_sin + (job.position + token).to(gl.int64) * ROPE + pair
    low, high = gl.load(source + pair).to(gl.float32), gl.load(source + ROPE // 2 + pair).to(gl.float32)
    cos, sin = gl.load(angles), gl.load(angles + ROPE // 2)
    rotated = gl.where(dim < ROPE // 2, low * cos - high * sin, high * cos + low * sin)
    shared.q_rope.store(rotated.to(shared.q_rope.dtype))
    fence_async_shared()
    _signal(shared, _QUERIES_READY)


@gluon.jit
def _store(results, staging, tensors, job, FIRST: gl.constexpr):
    """One half of the results. `staging` is shared memory in which they become whole rows."""
    if job.partial >= 0:
        if tensors.partials is not None:
            row = gl.arange(0, ROWS, gl.SliceLayout(1, _RESULTS))[:, None]
            target = tensors.partials + (job.partial + row * job.partial_step) * RANK + FIRST
            gl.store(target + _columns(_HALF, _RESULTS), results, mask=row < job.rows)
    else:
        staging.store(results.to(staging.dtype))
        line = gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))[:, None]
        out = tensors.out + (job.row + line) * RANK + FIRST + _columns(_HALF, _COPY)
        gl.store(out, staging.load(_COPY), mask=line < job.rows)


@gluon.jit
def _pass_factors(shared, factors, tile):
    """Waits until the right half has used the last tile's, and its weights."""
    mbarrier.wait(shared.barriers.index(_RIGHT_FREE + (tile + 1 & 1)), (tile + 3) >> 1 & 1)
    shared.factors.store(factors)


@gluon.jit
def _left_half(shared, tensors, job, S: gl.constexpr):
    by_row: gl.constexpr = gl.SliceLayout(1, _SCORES)
    results = gl.zeros([ROWS, _HALF], gl.float32, _RESULTS)
    row_max, row_sum = gl.full([ROWS], MIN_SCORE, gl.float32, by_row), gl.zeros([ROWS], gl.float32, by_row)
    row, key = gl.arange(0, ROWS, by_row), _columns(TILE, _SCORES)
    last = job.position + ((job.row % S.heads).to(gl.int32) + row[:, None]) // S.heads
    mbarrier.wait(shared.barriers.index(_QUERIES_READY), 0)
    for tile in range(job.tiles):
        start, stage, phase = (job.begin + tile) * TILE, tile & 1, tile >> 1 & 1
        left, scores = shared.left.index(stage), gl.zeros([ROWS, TILE], gl.float32, _SCORES)
        # As in Triton's own pipelines, a finished asynchronous copy needs no fence before a product.
        mbarrier.wait(shared.barriers.index(_LEFT_FULL + stage), phase)
        scores = warpgroup_mma(shared.q_left, left.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(shared.q_rope, shared.rope.index(stage).permute((1, 0)), scores, is_async=True)
        mbarrier.wait(shared.barriers.index(_RIGHT_FULL + stage), phase)
        scores = warpgroup_mma(
            shared.q_right, shared.right.index(stage).permute((1, 0)), scores, is_async=True
        )
        if S.top_k > 0:
            is_chosen = gl.load(job.places + start + key, mask=start + key < S.top_k, other=-1) >= 0
            scores = gl.where(is_chosen, warpgroup_mma_wait(0, deps=[scores]), float("-inf"))
        else:
            scores = warpgroup_mma_wait(0, deps=[scores])
            if (start + TILE > job.position) | (start < S.first):
                is_seen = (start + key <= last) & (start + key >= gl.minimum(last, S.first))
                scores = gl.where(is_seen, scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 1) * S.scale)
        weights, factors = gl.exp2(scores * S.scale - new_max[:, None]), gl.exp2(row_max - new_max)
        rounded = weights.to(left.dtype)
        _pass_factors(shared, factors, tile)
        shared.weights.store(rounded)
        fence_async_shared()
        _signal(shared, _WEIGHTS_READY)
        results *= gl.convert_layout(factors, gl.SliceLayout(1, _RESULTS))[:, None]
        operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, _RESULTS, 2))
        results = warpgroup_mma(operand, left, results, is_async=True)
        row_max, row_sum = new_max, row_sum * factors + gl.sum(weights, 1)
        results = warpgroup_mma_wait(0, deps=[results])
        _signal(shared, _LEFT_FREE + stage)
    row_sum = gl.maximum(row_sum, 1e-30)  # a split may be empty
    _pass_factors(shared, 1.0 / row_sum, job.tiles)
    _signal(shared, _WEIGHTS_READY)
    if tensors.lses is not None:
        target = tensors.lses + job.partial + row * job.partial_step
        gl.store(target, row_max + gl.log2(row_sum), mask=(row < job.rows) & (job.partial >= 0))
    results *= gl.convert_layout(1.0 / row_sum, gl.SliceLayout(1, _RESULTS))[:, None]
    _store(results, shared.q_left, tensors, job, 0)


@gluon.jit
def _right_half(shared, tensors, job, S: gl.constexpr):
    _rotate_queries(shared, tensors, job, S)
    by_row: gl.constexpr = gl.SliceLayout(1, _RESULTS)
    results = gl.zeros([ROWS, _HALF], gl.float32, _RESULTS)
    for tile in range(job.tiles):
        mbarrier.wait(shared.barriers.index(_WEIGHTS_READY), tile & 1)
        results *= shared.factors.load(by_row)[:, None]
        results = warpgroup_mma(shared.weights, shared.right.index(tile & 1), results)
        _signal(shared, _RIGHT_FREE + (tile & 1))
    mbarrier.wait(shared.barriers.index(_WEIGHTS_READY), job.tiles & 1)
    _store(results * shared.factors.load(by_row)[:, None], shared.q_right, tensors, job, _HALF)


@gluon.jit
def attend(tensors, job, S: gl.constexpr):
    """A job that writes `out` must have a tile, or its queries could land on its results."""
    dtype: gl.constexpr = tensors.cache.dtype.element_ty
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    shared = _Shared(
        gl.allocate_shared_memory(dtype, [ROWS, _HALF], swizzled),
        gl.allocate_shared_memory(dtype, [ROWS, _HALF], swizzled),
        gl.allocate_shared_memory(dtype, [ROWS, ROPE], swizzled),
        gl.allocate_shared_memory(dtype, [2, TILE, _HALF], swizzled),
        gl.allocate_shared_memory(dtype, [2, TILE, _HALF], swizzled),
        gl.allocate_shared_memory(dtype, [2, TILE, ROPE], swizzled),
        gl.allocate_shared_memory(dtype, [ROWS, TILE], swizzled),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [10, 1], mbarrier.MBarrierLayout()),
    )
    for index in gl.static_range(10):
        mbarrier.init(shared.barriers.index(index), count=128 if index < _LEFT_FREE else 1)
    gl.warp_specialize(
        [
            (_left_half, (shared, tensors, job, S)),
            (_right_half, (shared, tensors, job, S)),
            (_load, (shared, tensors, job, S)),
        ],
        [4, 4],
        [184, 80],
    )

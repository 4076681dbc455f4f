"""Causal attention for large steps on Hopper, in Gluon: 128 rows of queries over tiles of 128 keys.

One program stays on each SM, and its warps have four jobs. One warp loads keys and values by TMA. Four
rotate the next block's queries. Two warpgroups (the consumers) each attend for 64 rows.

A block's rows are a few heads of one KV head, for fewer tokens. That wastes less on the causal diagonal.

With an fp8 cache, each query is scaled and rounded to fp8 too, and the scores take fp8 arithmetic. Two more
warps widen the values to float16, because Hopper's fp8 sums are too coarse for a long context.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pdserve.kernels.cuda.attention.paged import (
    MIN_SCORE,
    add_sinks,
    cap_scores,
    norm_arguments,
    score_cap,
    score_scale,
)
from pdserve.kernels.cuda.attention.prefill import plan_blocks
from pdserve.kernels.cuda.gluon_names import sync_warps, tma_load
from pdserve.kernels.cuda.launch import Gpu, await_inputs, prefetch
from pdserve.kernels.interface import Attention

ROWS = TILE = gl.constexpr(128)
_OWN_ROWS = gl.constexpr(64)  # of a consumer
_BOX = gl.constexpr(64)  # TMA copies this many keys at once, so a copy stays within a page
_RUN = gl.constexpr(16)  # adjacent rows that are one head's tokens
_FP8_MAX = gl.constexpr(448.0)


class _Sizes(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    pack: int  # heads in a block
    page: int
    page_rows: int  # from one page to the next, in rows of `dim`
    window: int | None
    scale: float
    cap: float | None
    fields: int  # of a work item
    stages: int
    value_stages: int  # that the consumers read
    is_fp8: bool


class _Work(NamedTuple):
    items: Any
    count: Any  # of items, times their groups of heads


class _Shared(NamedTuple):
    queries: Any  # [2 blocks, row, dim]
    results: Any  # on their way out. With a 16-bit cache, these are the queries' buffers
    query_scales: Any  # [2 blocks, row], with an fp8 cache
    key_tiles: Any  # [stage and box of dimensions, key, dimension]
    value_tiles: Any  # [stage and box of keys, key, dim]
    queries_full: Any  # the rest are barriers
    queries_free: Any
    keys_full: Any
    keys_free: Any
    values_full: Any
    values_free: Any


class _Values(NamedTuple):
    """Where TMA puts the values. With a 16-bit cache, the consumers read them there."""

    tiles: Any
    full: Any
    free: Any


@gluon.jit
def _block(work, done, S: gl.constexpr):
    """This program's next block: its first row of `qkv`, its tokens, slot, first position and first head.

    Items come in order of cost, so dealing them out forwards and then backwards keeps the SMs level.
    After the last block, there are no tokens.
    """
    GROUPS: gl.constexpr = S.heads // S.pack
    programs = gl.num_programs(0)
    index = done * programs + gl.where(done & 1 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    item = work.items + gl.minimum(index, work.count - 1) // GROUPS * S.fields
    length = gl.where(index < work.count, gl.load(item + 1), 0)
    return gl.load(item), length, gl.load(item + 2), gl.load(item + 3), index % GROUPS * S.pack


@gluon.jit
def _first_key(position, S: gl.constexpr):
    if S.window is None:
        return position * 0
    else:
        return gl.maximum(position + 1 - S.window, 0) // _BOX * _BOX


@gluon.jit
def _token_and_head(row, S: gl.constexpr):
    return row // (_RUN * S.pack) * _RUN + row % _RUN, row // _RUN % S.pack


@gluon.jit
def _key_row(pages, position, S: gl.constexpr):
    return gl.load(pages + position // S.page) * S.page_rows + position % S.page


@gluon.jit
def _load_kv(shared, values, work, key_boxes, value_boxes, page_table, table_stride, S: gl.constexpr):
    WIDTH: gl.constexpr = shared.key_tiles.shape[2]
    ACROSS: gl.constexpr = S.dim // WIDTH
    BYTES: gl.constexpr = TILE * S.dim * (1 if S.is_fp8 else 2)
    step, done = 0, 0
    _, length, slot, position, head = _block(work, done, S)
    while length > 0:
        pages, end = page_table + slot.to(gl.int64) * table_stride, position + length
        top = head // (S.heads // S.kv_heads) * 2 * S.page
        for start in range(_first_key(position, S), end, TILE):
            # A box that lies past the end repeats the one before it, which is at least finite.
            second = gl.where(start + _BOX < end, start + _BOX, start)
            rows = _key_row(pages, start, S) + top, _key_row(pages, second, S) + top
            stage, phase = step % S.stages, (step // S.stages & 1) ^ 1
            mbarrier.wait(shared.keys_free.index(stage), phase)
            full = shared.keys_full.index(stage)
            mbarrier.expect(full, BYTES)
            for box in gl.static_range(2):
                for across in gl.static_range(ACROSS):
                    target = shared.key_tiles.index(stage * ACROSS + across).slice(box * _BOX, _BOX, 0)
                    tma_load(key_boxes, [rows[box], across * WIDTH], full, target)
            mbarrier.wait(values.free.index(stage), phase)
            full = values.full.index(stage)
            mbarrier.expect(full, BYTES)
            for box in gl.static_range(2):
                tma_load(value_boxes, [rows[box] + S.page, 0], full, values.tiles.index(stage * 2 + box))
            step += 1
        done += 1
        _, length, slot, position, head = _block(work, done, S)


@gluon.jit
def _widen_values(shared, values, work, S: gl.constexpr):
    AT_ONCE: gl.constexpr = 16  # keys, which is what these warps' registers hold
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [2, 1], [1, 0])
    step, done = 0, 0
    _, length, _, position, _ = _block(work, done, S)
    while length > 0:
        for _start in range(_first_key(position, S), position + length, TILE):
            stage, phase = step % S.stages, step // S.stages & 1
            mbarrier.wait(values.full.index(stage), phase)
            wide = step % S.value_stages
            mbarrier.wait(shared.values_free.index(wide), (step // S.value_stages & 1) ^ 1)
            for box in range(2):
                for top in gl.static_range(0, _BOX, AT_ONCE):
                    narrow = values.tiles.index(stage * 2 + box).slice(top, AT_ONCE, 0).load(layout)
                    target = shared.value_tiles.index(wide * 2 + box).slice(top, AT_ONCE, 0)
                    target.store(narrow.to(gl.float16))
            fence_async_shared()
            sync_warps()
            mbarrier.arrive(shared.values_full.index(wide))
            mbarrier.arrive(values.free.index(stage))
            step += 1
        done += 1
        _, length, _, position, _ = _block(work, done, S)


@gluon.jit
def _prefetch_queries(qkv, offset, length, head, S: gl.constexpr):
    """Into the L2 cache, because these warps have too few registers to keep enough loads in flight."""
    LINES: gl.constexpr = S.pack * S.dim // 64  # of 128 bytes, in a token's heads
    line = gl.arange(0, ROWS * S.dim // 64, gl.BlockedLayout([1], [32], [4], [0]))
    token = offset.to(gl.int64) + gl.minimum(line // LINES, length - 1)
    at = qkv + (token * (S.heads + 2 * S.kv_heads) + head) * S.dim + line % LINES * 64
    prefetch(at)


@gluon.jit
def _load_queries(shared, work, qkv, cos_sin, by_row, norm_w, eps, S: gl.constexpr):
    """A thread has the same dimensions of each head of a token, so it reads their angles once."""
    HALF: gl.constexpr = S.dim // 2
    PART: gl.constexpr = _RUN * S.pack
    layout: gl.constexpr = gl.BlockedLayout([S.pack, 1, HALF // 8], [1, 4, 8], [1, 4, 1], [2, 1, 0])
    packed = gl.arange(0, S.pack, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    run = gl.arange(0, _RUN, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    dim = gl.arange(0, HALF, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    done = 0
    offset, length, _, position, head = _block(work, done, S)
    while length > 0:
        following = _block(work, done + 1, S)
        if following[1] > 0:
            _prefetch_queries(qkv, following[0], following[1], following[4], S)
        source = qkv + (offset.to(gl.int64) * (S.heads + 2 * S.kv_heads) + head) * S.dim
        angles = cos_sin + gl.where(by_row != 0, offset, position).to(gl.int64) * S.dim
        mbarrier.wait(shared.queries_free.index(done & 1), (done >> 1 & 1) ^ 1)
        for part in gl.static_range(ROWS // PART):
            token = gl.minimum(part * _RUN + run, length - 1)
            at = source + (token * (S.heads + 2 * S.kv_heads) + packed) * S.dim + dim
            low, high = gl.load(at).to(gl.float32), gl.load(at + HALF).to(gl.float32)
            cos, sin = gl.load(angles + token * S.dim + dim), gl.load(angles + token * S.dim + HALF + dim)
            if norm_w is not None:
                inverse = gl.rsqrt(gl.sum(low * low + high * high, 2) / S.dim + eps)[:, :, None]
                low *= inverse * gl.load(norm_w + dim).to(gl.float32)
                high *= inverse * gl.load(norm_w + HALF + dim).to(gl.float32)
            low, high = low * cos - high * sin, high * cos + low * sin
            if S.is_fp8:
                scales = gl.maximum(gl.max(gl.maximum(gl.abs(low), gl.abs(high)), 2), 1e-12) * (1 / _FP8_MAX)
                shared.query_scales.index(done & 1).slice(part * PART, PART, 0).store(scales.reshape([PART]))
                inverse = gl.fdiv(1.0, scales)[:, :, None]
                low, high = low * inverse, high * inverse
            halves = gl.join(low, high).to(shared.queries.dtype).permute((0, 1, 3, 2))
            shared.queries.index(done & 1).slice(part * PART, PART, 0).store(halves.reshape([PART, S.dim]))
        fence_async_shared()
        sync_warps()
        mbarrier.arrive(shared.queries_full.index(done & 1))
        done += 1
        offset, length, _, position, head = following


@gluon.constexpr_function
def _sums_layout(columns, is_fp8=False):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if is_fp8 else 16])


@gluon.jit
def _start_scores(shared, queries, step, S: gl.constexpr):
    WIDTH: gl.constexpr = shared.key_tiles.shape[2]
    ACROSS: gl.constexpr = S.dim // WIDTH
    stage, scores = step % S.stages, gl.zeros([_OWN_ROWS, TILE], gl.float32, _sums_layout(TILE, S.is_fp8))
    mbarrier.wait(shared.keys_full.index(stage), step // S.stages & 1)
    for across in gl.static_range(ACROSS):
        keys = shared.key_tiles.index(stage * ACROSS + across).permute((1, 0))
        own = queries.slice(across * WIDTH, WIDTH, 1)
        scores = warpgroup_mma(own, keys, scores, use_acc=across > 0, is_async=True)
    return scores


@gluon.jit
def _start_results(shared, weights, results, step, S: gl.constexpr):
    operand: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(S.dim), 2)
    stage = step % S.value_stages
    boxes = gl.split(weights.reshape([_OWN_ROWS, 2, _BOX]).permute((0, 2, 1)))
    for box in gl.static_range(2):
        left = gl.convert_layout(boxes[box], operand, assert_trivial=True)
        results = warpgroup_mma(left, shared.value_tiles.index(stage * 2 + box), results, is_async=True)
    return results


@gluon.jit
def _softmax(scores, scales, row_max, row_sum, behind, token, S: gl.constexpr):
    """`behind` is how far the tile's first key lies behind the block's first token."""
    scores = cap_scores(scores, S.cap)
    is_edge = behind < TILE - 1
    if S.window is not None:
        is_edge |= behind + ROWS // S.pack > S.window
    if is_edge:
        key = gl.arange(0, TILE, gl.SliceLayout(0, scores.type.layout))[None, :]
        # A thread's keys share two bits. Without them, each key is a constant and needs no register.
        key, last = key & ~6, (behind + token)[:, None] - (key & 6)
        visible = key <= last
        if S.window is not None:
            visible &= key > last - S.window
        scores = gl.where(visible, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scales)
    weights, factors = gl.exp2(scores * scales[:, None] - new_max[:, None]), gl.exp2(row_max - new_max)
    return weights, factors, new_max, row_sum * factors + gl.sum(weights, 1)


@gluon.jit
def _consume(shared, work, out, sinks, CONSUMER: gl.constexpr, S: gl.constexpr):
    """A tile's softmax runs while the tile before it is multiplied by its values."""
    dtype: gl.constexpr = shared.value_tiles.dtype
    by_row: gl.constexpr = gl.SliceLayout(1, _sums_layout(TILE, S.is_fp8))
    of_results: gl.constexpr = gl.SliceLayout(1, _sums_layout(S.dim))
    rows: gl.constexpr = gl.BlockedLayout([1, 8], [256 // S.dim, S.dim // 8], [4, 1], [1, 0])
    step, done = 0, 0
    offset, length, _, position, head = _block(work, done, S)
    while length > 0:
        following = _block(work, done + 1, S)
        token, _packed = _token_and_head(CONSUMER * _OWN_ROWS + gl.arange(0, _OWN_ROWS, by_row), S)
        queries = shared.queries.index(done & 1).slice(CONSUMER * _OWN_ROWS, _OWN_ROWS, 0)
        first = _first_key(position, S)
        row_max = gl.full([_OWN_ROWS], MIN_SCORE, gl.float32, by_row)
        results = gl.zeros([_OWN_ROWS, S.dim], gl.float32, _sums_layout(S.dim))
        mbarrier.wait(shared.queries_full.index(done & 1), done >> 1 & 1)
        scales = gl.full([_OWN_ROWS], S.scale, gl.float32, by_row)
        if S.is_fp8:
            scales *= (
                shared.query_scales.index(done & 1).slice(CONSUMER * _OWN_ROWS, _OWN_ROWS, 0).load(by_row)
            )
        scores = warpgroup_mma_wait(0, deps=[_start_scores(shared, queries, step, S)])
        mbarrier.arrive(shared.keys_free.index(step % S.stages))
        weights, factors, row_max, row_sum = _softmax(
            scores, scales, row_max, gl.zeros_like(row_max), position - first, token, S
        )
        rounded = weights.to(dtype)
        mbarrier.wait(shared.values_full.index(step % S.value_stages), step // S.value_stages & 1)
        for start in range(first + TILE, position + length, TILE):
            next_scores = _start_scores(shared, queries, step + 1, S)
            sums = _start_results(shared, rounded, results, step, S)
            scores = warpgroup_mma_wait(2, deps=[next_scores])
            mbarrier.arrive(shared.keys_free.index((step + 1) % S.stages))
            weights, factors, row_max, row_sum = _softmax(
                scores, scales, row_max, row_sum, position - start, token, S
            )
            # This wait is a loop, which keeps the assembler from moving the next one before the softmax.
            full = shared.values_full.index((step + 1) % S.value_stages)
            mbarrier.wait(full, (step + 1) // S.value_stages & 1)
            results, weights = warpgroup_mma_wait(0, deps=[sums, weights])
            mbarrier.arrive(shared.values_free.index(step % S.value_stages))
            results *= gl.convert_layout(factors, of_results, assert_trivial=True)[:, None]
            rounded = weights.to(dtype)
            step += 1
        results = warpgroup_mma_wait(0, deps=[_start_results(shared, rounded, results, step, S)])
        mbarrier.arrive(shared.values_free.index(step % S.value_stages))
        step += 1

        total = gl.convert_layout(row_sum, of_results, assert_trivial=True)
        if sinks is not None:
            _own, packed = _token_and_head(gl.arange(0, _OWN_ROWS, of_results), S)
            top = gl.convert_layout(row_max, of_results, assert_trivial=True)
            results, _top, total = add_sinks(results, top, total, gl.load(sinks + head + packed), 0)
        staged = shared.results.index(done % shared.results.shape[0]).slice(
            CONSUMER * _OWN_ROWS, _OWN_ROWS, 0
        )
        staged.store((results * (1.0 / gl.maximum(total, 1e-30))[:, None]).to(staged.dtype))
        row = CONSUMER * _OWN_ROWS + gl.arange(0, _OWN_ROWS, gl.SliceLayout(1, rows))[:, None]
        row_token, row_head = _token_and_head(row, S)
        target = out + (offset.to(gl.int64) * S.heads + head) * S.dim
        column = gl.arange(0, S.dim, gl.SliceLayout(0, rows))[None, :]
        within = (row_token * S.heads + row_head) * S.dim + column
        gl.store(target + within, staged.load(rows), mask=row_token < length)
        sync_warps()
        mbarrier.arrive(shared.queries_free.index(done & 1))
        done += 1
        offset, length, _, position, head = following


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _tiles(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], swizzled)


@gluon.jit(do_not_specialize=["count", "page_table", "table_stride", "by_row"])
def _prefill_hopper_kernel(
    qkv, key_boxes, value_boxes, out, items, count, page_table, table_stride, cos_sin, by_row,
    norm_w, eps, sinks, S, OVERLAP: gl.constexpr,
):  # fmt: skip
    stored: gl.constexpr = key_boxes.dtype
    WIDTH: gl.constexpr = key_boxes.block_type.shape[1]
    queries = _tiles(stored, 2, ROWS, S.dim)
    loaded = _tiles(stored, S.stages * 2, _BOX, S.dim)
    shared = _Shared(
        queries,
        _tiles(out.dtype.element_ty, 1, ROWS, S.dim) if S.is_fp8 else queries,
        gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _tiles(stored, S.stages * S.dim // WIDTH, TILE, WIDTH),
        _tiles(gl.float16, S.value_stages * 2, _BOX, S.dim) if S.is_fp8 else loaded,
        _barriers(2, 1), _barriers(2, 2),
        _barriers(S.stages, 1), _barriers(S.stages, 2),
        _barriers(S.value_stages, 1), _barriers(S.value_stages, 2),
    )  # fmt: skip
    if S.is_fp8:
        values = _Values(loaded, _barriers(S.stages, 1), _barriers(S.stages, 1))
    else:
        values = _Values(loaded, shared.values_full, shared.values_free)
    fence_async_shared()
    await_inputs(OVERLAP)
    work = _Work(items, count)
    if S.is_fp8:
        gl.warp_specialize(
            [
                (_consume, (shared, work, out, sinks, 0, S)),
                (_consume, (shared, work, out, sinks, 1, S)),
                (_load_queries, (shared, work, qkv, cos_sin, by_row, norm_w, eps, S)),
                (_widen_values, (shared, values, work, S)),
                (_load_kv, (shared, values, work, key_boxes, value_boxes, page_table, table_stride, S)),
            ],
            [4, 4, 2, 1],
            [192, 88, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, work, out, sinks, 0, S)),
                (_consume, (shared, work, out, sinks, 1, S)),
                (_load_queries, (shared, work, qkv, cos_sin, by_row, norm_w, eps, S)),
                (_load_kv, (shared, values, work, key_boxes, value_boxes, page_table, table_stride, S)),
            ],
            [4, 4, 1],
            [200, 80, 32],
        )


def reads(gpu: Gpu, cache: Tensor) -> bool:
    """Whether TMA can address this cache as rows of one head."""
    return gpu.is_hopper and cache.itemsize <= 2 and cache.shape[3] >= 64 and cache.stride(0) % 128 == 0


def serves(attention: Attention, cache_dtype: torch.dtype) -> bool:
    """A block of a short window has too few keys to pay for the start and the end of its pipeline."""
    if cache_dtype.itemsize == 1 and (attention.head_dim != 128 or attention.soft_cap):
        return False
    return attention.head_dim in (64, 128) and (attention.window is None or attention.window >= 1024)


def fills(gpu: Gpu, attention: Attention, tokens: int) -> bool:
    """Keys are never split here, so a step needs nearly two blocks for each SM."""
    return tokens * attention.heads >= 1.8 * ROWS.value * gpu.num_sms


def packed_heads(attention: Attention) -> int:
    return max(count for count in (1, 2, 4) if attention.heads // attention.kv_heads % count == 0)


def plan(chunks: Tensor, tokens: int, attention: Attention) -> Tensor:
    return plan_blocks(chunks, tokens, attention, ROWS.value // packed_heads(attention))


def attend(
    gpu: Gpu, qkv: Tensor, attention: Attention, cache: Tensor, page_table: Tensor, items: Tensor, out: Tensor
) -> None:
    """`items` come from `plan`. The chunks' own keys and values must already be in the cache."""
    pages, kv_heads, _, page, dim = cache.shape
    pack, page_rows = packed_heads(attention), cache.stride(0) // dim
    shape = [(pages - 1) * page_rows + kv_heads * 2 * page, dim]
    swizzled = gl.NVMMASharedLayout(128, 8 * cache.itemsize, 2)
    key_boxes, value_boxes = (
        TensorDescriptor(cache, shape, [dim, 1], [_BOX.value, width], swizzled)
        for width in (128 // cache.itemsize, dim)
    )
    is_fp8 = cache.itemsize == 1  # then values take one more stage, in which they are widened
    sizes = _Sizes(
        attention.heads, kv_heads, dim, pack, page, page_rows, attention.window, score_scale(attention),
        score_cap(attention), items.shape[1], 256 // dim, 256 // dim + is_fp8, is_fp8,
    )  # fmt: skip
    count = len(items) * attention.heads // pack
    _prefill_hopper_kernel[(min(count, gpu.num_sms),)](
        qkv, key_boxes, value_boxes, out, items, count, page_table, page_table.stride(0), attention.cos_sin,
        int(attention.rope_by_row), *norm_arguments(attention.q_norm), attention.sinks,
        _Sizes(*map(gl.constexpr, sizes)),
        num_warps=4, maxnreg=128, **gpu.overlap,
    )  # fmt: skip

"""Split-KV decode attention (flash-decoding), fused with RoPE and the KV write in one launch per layer.

Once per step, a planning kernel divides the sequences' keys into splits of about equal length, longest
first. A program handles one split for all the query heads of one KV head. If a sequence has several
splits, the program that finishes last merges them by their log-sum-exp (LSE).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.attention.paged import (
    MIN_SCORE,
    add_sinks,
    cache_sizes,
    cap_scores,
    cast_query,
    head_lanes,
    is_last_to_arrive,
    key_address,
    load_rotated,
    load_tile,
    norm_arguments,
    normalize_values,
    prefetch_kv,
    score_cap,
    score_scale,
    softmax_step,
    to_cache,
    unpadded,
    zero_or_nan,
)
from pdserve.kernels.cuda.launch import Gpu, await_inputs, power_of_two, prefetch
from pdserve.kernels.interface import Attention, Batch

FIELDS = tl.constexpr(8)  # a work item: token, slot, position, split, splits (0 if unused), and padding
_MIN_SPLIT = 64


class DecodeTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    per_sm: int  # programs that run at once on one SM
    may_fill: bool = False  # one sequence may be split into a whole wave of programs, and not just half
    registers: int | None = None  # a limit for each thread, if more would leave room for fewer programs


class DecodePlan(NamedTuple):
    items: Tensor  # [item, FIELDS]
    arrivals: Tensor  # [token, kv_head]: splits finished; zero between launches
    partials: Tensor  # [item, head, dim]
    lses: Tensor  # [item, head]


@triton.jit
def _lengths(positions, token, count, WINDOW: tl.constexpr):
    length = tl.load(positions + token, mask=token < count, other=-1) + 1
    if WINDOW is not None:
        length = tl.minimum(length, WINDOW)
    return length


@triton.jit
def _count_splits(
    token, length, all_keys, count, WAVE: tl.constexpr, MIN_SPLIT: tl.constexpr, MOST: tl.constexpr
):
    """Splits in proportion to length, to fill one wave. Long sequences round up, so as not to finish last."""
    length = length.to(tl.int64)
    share = (length * WAVE + tl.where(2 * length * count > 3 * all_keys, all_keys - 1, 0)) // all_keys
    # The sequences in the last, partial wave are split further to fill it.
    tail = tl.where(count > WAVE, count % WAVE, 0)
    tail_splits = tl.minimum(tl.minimum(WAVE // tl.maximum(tail, 1), 8), length // (4 * MIN_SPLIT))
    share = tl.maximum(share, tl.where(token >= count - tail, tail_splits, 0))
    share = tl.maximum(tl.minimum(share, MOST), 1)
    return tl.minimum(share, tl.cdiv(length, MIN_SPLIT)).to(tl.int32)


@triton.jit(do_not_specialize=["positions", "slots", "num_decodes", "capacity"])
def _plan_kernel(
    positions, slots, num_decodes, items, capacity, arrivals,
    KV_HEADS: tl.constexpr, WINDOW: tl.constexpr, WAVE: tl.constexpr, MIN_SPLIT: tl.constexpr,
    MOST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0), tl.arange(0, BLOCK)
    count = tl.load(num_decodes)
    all_keys = tl.full([], 0, tl.int64)
    for base in range(0, count, BLOCK):
        all_keys += tl.sum(_lengths(positions, base + lane, count, WINDOW).to(tl.int64))
    all_keys = tl.maximum(all_keys, 1)
    length = _lengths(positions, token, count, WINDOW)
    splits = _count_splits(token, length, all_keys, count, WAVE, MIN_SPLIT, MOST)
    span = length // tl.maximum(splits, 1)
    first, used = 0, 0
    for base in range(0, count, BLOCK):
        other = base + lane
        other_length = _lengths(positions, other, count, WINDOW)
        other_splits = _count_splits(other, other_length, all_keys, count, WAVE, MIN_SPLIT, MOST)
        other_span = other_length // tl.maximum(other_splits, 1)
        ahead = (other_span > span) | ((other_span == span) & (other < token))
        first += tl.sum(tl.where(ahead, other_splits, 0))
        used += tl.sum(other_splits)
    slot = tl.load(slots + token, mask=token < count)
    position = tl.load(positions + token, mask=token < count)
    for base in range(0, splits, BLOCK):
        split = base + lane
        item = items + (first + split) * FIELDS
        tl.store(item, token, mask=split < splits)
        tl.store(item + 1, slot, mask=split < splits)
        tl.store(item + 2, position, mask=split < splits)
        tl.store(item + 3, split, mask=split < splits)
        tl.store(item + 4, splits, mask=split < splits)
    for base in range(0, KV_HEADS, BLOCK):
        tl.store(arrivals + token * KV_HEADS + base + lane, 0, mask=base + lane < KV_HEADS)
    if token == 0:
        for base in range(used, capacity, BLOCK):
            tl.store(items + (base + lane) * FIELDS + 4, 0, mask=base + lane < capacity)


@triton.jit
def _merge(
    partials, lses, out, first, splits, kv_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    AT_ONCE: tl.constexpr = 32 if DIM <= 256 else 16  # heads in registers
    UNROLL: tl.constexpr = AT_ONCE // ROWS if ROWS < AT_ONCE else 1
    q_row, dim = tl.arange(0, ROWS)[:, None], head_lanes(DIM)[None, :]
    head = kv_head * GROUP + tl.minimum(q_row, GROUP - 1)
    acc = tl.zeros([ROWS, dim.shape[1]], tl.float32)
    row_max, row_sum = tl.full([ROWS, 1], MIN_SCORE, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for base in tl.range(0, splits, UNROLL, num_stages=1):
        # One split at a time, so that no sum crosses threads. Unrolled, so that the loads overlap.
        for index in tl.static_range(UNROLL):
            row, exists = (first + base + index) * HEADS + head, (base + index + 0 * head) < splits
            # Other SMs wrote these during this launch, so the loads bypass the L1 cache.
            lse = tl.load(lses + row, exists, float("-inf"), cache_modifier=".cg")
            piece = tl.load(partials + row * DIM + dim, unpadded(exists, dim, DIM), 0.0, cache_modifier=".cg")
            new_max = tl.maximum(row_max, lse)
            weight, alpha = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
            acc, row_max, row_sum = acc * alpha + piece * weight, new_max, row_sum * alpha + weight
    tl.store(out + head * DIM + dim, acc / row_sum, mask=unpadded(q_row < GROUP, dim, DIM))


@triton.jit(do_not_specialize=["page_table", "table_stride", "by_row"])
def _decode_kernel(
    qkv, cache, out, items, arrivals, partials, lses, page_table, table_stride, cos_sin, by_row,
    q_norm_w, q_eps, k_norm_w, k_eps, V_EPS: tl.constexpr, sinks, CAP: tl.constexpr,
    GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    TILE: tl.constexpr, FIRST: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    ROWS: tl.constexpr = GROUP_BLOCK if GROUP_BLOCK > 16 else 16  # tl.dot needs 16 rows
    kv_head, index = tl.program_id(0), tl.program_id(1)
    item = items + index * FIELDS
    token, slot, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    split, splits = tl.load(item + 3), tl.load(item + 4)
    if splits == 0:
        await_inputs(OVERLAP)
        return
    pages = page_table + slot.to(tl.int64) * table_stride
    oldest = FIRST
    if WINDOW is not None:
        oldest = tl.maximum(position + 1 - WINDOW, FIRST)
    tiles = tl.cdiv(position, TILE) - oldest // TILE
    begin = (oldest // TILE + tiles * split // splits) * TILE
    end = tl.minimum((oldest // TILE + tiles * (split + 1) // splits) * TILE, position)
    angles = cos_sin + tl.where(by_row != 0, token, position).to(tl.int64) * DIM
    if OVERLAP:  # memory can work on the first keys while the kernel before still runs
        AHEAD: tl.constexpr = min(TILE, 8192 // triton.next_power_of_2(DIM))
        prefetch(angles + tl.minimum(tl.arange(0, 16) * 32, DIM - 1))
        prefetch_kv(cache, pages, kv_head, begin, end, DIM, PAGE, PAGE_STRIDE, AHEAD)
    await_inputs(OVERLAP)

    q_row, dim = tl.arange(0, ROWS)[:, None], head_lanes(DIM)[None, :]
    head = kv_head * GROUP + q_row
    source = qkv + token.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * DIM)
    q = load_rotated(source + head * DIM, q_row < GROUP, q_norm_w, q_eps, angles, DIM)
    new = source + (HEADS + kv_head + tl.zeros([1, 1], tl.int32)) * DIM
    k = load_rotated(new, True, k_norm_w, k_eps, angles, DIM)
    v = tl.load(new + KV_HEADS * DIM + dim, mask=unpadded(True, dim, DIM), other=0.0).to(tl.float32)
    v = normalize_values(v, V_EPS, DIM)
    new_key, new_value = to_cache(k, cache.dtype.element_ty), to_cache(v, cache.dtype.element_ty)
    # Split 0 stores the new KV and starts its softmax from it, so no program has to read it back.
    target = key_address(cache, pages, kv_head, position, DIM, PAGE, PAGE_STRIDE) + dim
    is_first = tl.full(dim.shape, split, tl.int32) == 0  # newer interpreters refuse a scalar mask
    is_first = unpadded(is_first, dim, DIM)
    tl.store(target, new_key, mask=is_first)
    tl.store(target + PAGE * DIM, new_value, mask=is_first)
    q = cast_query(q, qkv.dtype.element_ty, cache.dtype.element_ty)
    own_score = cap_scores(tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1), CAP)
    row_max = tl.where(split == 0, own_score * SCALE, MIN_SCORE)
    row_sum = tl.where(split == 0, 1.0 + zero_or_nan(row_max), 0.0)
    acc = row_sum[:, None] * (new_value.to(tl.float32) + zero_or_nan(k + v))

    for start in range(begin, end, TILE):
        keys, values = load_tile(
            cache, pages, kv_head, start, end, DIM, PAGE, PAGE_STRIDE, TILE,
            None if WINDOW is None else oldest,
        )  # fmt: skip
        scores = cap_scores(tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee"), CAP)
        key_pos = start + tl.arange(0, TILE)[None, :]
        scores = tl.where((key_pos >= oldest) & (key_pos < end), scores, float("-inf"))
        acc, row_max, row_sum = softmax_step(acc, row_max, row_sum, scores, values.to(q.dtype), SCALE)

    if sinks is not None:
        own_sinks = tl.load(sinks + kv_head * GROUP + tl.minimum(tl.arange(0, ROWS), GROUP - 1))
        acc, row_max, row_sum = add_sinks(acc, row_max, row_sum, own_sinks, split)
    row_sum = tl.maximum(row_sum, 1e-30)  # a split may be empty
    acc /= row_sum[:, None]
    out += token.to(tl.int64) * (HEADS * DIM)
    if splits == 1:
        tl.store(out + head * DIM + dim, acc, mask=unpadded(q_row < GROUP, dim, DIM))
    else:
        tl.store(partials + (index * HEADS + head) * DIM + dim, acc, mask=unpadded(q_row < GROUP, dim, DIM))
        tl.store(lses + index * HEADS + head, (row_max + tl.log2(row_sum))[:, None], mask=q_row < GROUP)
        if is_last_to_arrive(arrivals + token * KV_HEADS + kv_head, splits):
            _merge(partials, lses, out, index - split, splits, kv_head, HEADS, GROUP, DIM, GROUP_BLOCK)


def max_group_size(gpu: Gpu, head_dim: int, dtype: torch.dtype) -> int:
    """The most query heads per KV head. Their queries stay in shared memory, beside the keys and values."""
    if head_dim > 256:  # in float32, more would not fit a small card
        return 16
    fitting = int(0.6 * gpu.shared_memory) // (power_of_two(head_dim) * dtype.itemsize)
    return min(128, 1 << (fitting.bit_length() - 1))


def choose_tile(gpu: Gpu, attention: Attention, cache_dtype: torch.dtype, decodes: int) -> DecodeTile:
    if attention.head_dim > 256:
        keys = 32 if cache_dtype.itemsize == 2 else 16  # fp8 is converted, perhaps to float32
        return DecodeTile(keys, 8, 1 if cache_dtype == torch.float32 else 3, per_sm=2)
    if cache_dtype == torch.float32 and attention.head_dim > 128 and gpu.needs_small_tiles:
        return DecodeTile(16, 4, 2, per_sm=2)
    if gpu.is_hopper and attention.head_dim > 128 and cache_dtype.itemsize == 2:
        return DecodeTile(64, 4, 3, per_sm=2)
    if cache_dtype == torch.float32 or attention.head_dim > 128:
        return DecodeTile(32, 4, 2, per_sm=4)
    if gpu.is_hopper and attention.head_dim == 128 and attention.heads <= 16 * attention.kv_heads:
        if cache_dtype == torch.float8_e4m3fn:
            return DecodeTile(64, 4, 5, per_sm=4, registers=128)
        if decodes * attention.kv_heads <= 2 * gpu.num_sms:
            return DecodeTile(64, 4, 7, per_sm=2, may_fill=True)  # few programs, so each reads further ahead
    if cache_dtype == torch.float8_e4m3fn:
        # One warp: fp8 halves the memory traffic, so reductions across warps would be the bottleneck.
        return DecodeTile(32, 1, 5, per_sm=8)
    return DecodeTile(64, 4, 3, per_sm=4)


def plan_decodes(gpu: Gpu, batch: Batch, attention: Attention, cache_dtype: torch.dtype) -> DecodePlan:
    return plan_splits(gpu, batch, attention, choose_tile(gpu, attention, cache_dtype, batch.max_decodes))


def plan_splits(gpu: Gpu, batch: Batch, attention: Attention, tile: DecodeTile) -> DecodePlan:
    # A wave is as many work items as the GPU runs at once.
    wave = max(1, gpu.num_sms * tile.per_sm // attention.kv_heads)
    capacity = batch.max_decodes + (2 if batch.max_decodes > wave else 1) * wave
    # More splits than half a wave cost more to merge than they save, unless half leaves SMs idle.
    most = wave if tile.may_fill or tile.per_sm == 1 else wave // 2
    empty = batch.positions.new_empty
    plan = DecodePlan(
        empty((capacity, FIELDS.value)),
        empty((batch.max_decodes, attention.kv_heads)),
        empty((capacity, attention.heads, attention.head_dim), dtype=torch.float32),
        empty((capacity, attention.heads), dtype=torch.float32),
    )
    _plan_kernel[(batch.max_decodes,)](
        batch.positions, batch.slots, batch.num_decodes, plan.items, capacity, plan.arrivals,
        attention.kv_heads, attention.window, wave, _MIN_SPLIT, most, 256,
    )  # fmt: skip
    return plan


def attend_decodes(
    gpu: Gpu,
    qkv: Tensor,
    attention: Attention,
    cache: Tensor,
    page_table: Tensor,
    plan: DecodePlan,
    out: Tensor,
) -> None:
    tile = choose_tile(gpu, attention, cache.dtype, len(plan.arrivals))
    group = attention.heads // attention.kv_heads
    _decode_kernel[(attention.kv_heads, plan.items.shape[0])](
        qkv, cache, out, *plan, page_table, page_table.stride(0), attention.cos_sin,
        int(attention.rope_by_row), *norm_arguments(attention.q_norm), *norm_arguments(attention.k_norm),
        attention.v_norm_eps, attention.sinks, score_cap(attention),
        group, power_of_two(group), attention.window, score_scale(attention), tile.keys,
        attention.first_position, maxnreg=tile.registers,
        num_warps=tile.warps, num_stages=tile.stages, **cache_sizes(attention, cache), **gpu.overlap,
    )  # fmt: skip

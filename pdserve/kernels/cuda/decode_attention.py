"""Attention for single tokens, in one launch a layer: rope, the KV write, attention and the merge.

Once a step, on the device, sequences are cut into parts of about equal length and ordered longest
first. A program attends one part with all the query heads of one KV head. Where a sequence has several
parts, the program that finishes last merges them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, power_of_two
from pdserve.kernels.cuda.paged import (
    NO_SCORE,
    absorb,
    as_operand,
    geometry,
    is_last_to_arrive,
    key_address,
    load_rotated,
    load_tile,
    norm_arguments,
    score_scale,
    storable,
    zero_or_nan,
)
from pdserve.kernels.interface import Attention, Batch

FIELDS = tl.constexpr(8)  # a work item: token, slot, position, part, parts (0 if unused), and padding
_SHORTEST_PART = 64


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    resident: int  # programs on one processor


class DecodePlan(NamedTuple):
    items: Tensor  # [item, FIELDS]
    arrivals: Tensor  # [token, kv_head]: parts finished; zero between launches
    partials: Tensor  # [item, head, dim]
    log_totals: Tensor  # [item, head]


@triton.jit
def _lengths(positions, token, count, WINDOW: tl.constexpr):
    length = tl.load(positions + token, mask=token < count, other=-1) + 1
    if WINDOW is not None:
        length = tl.minimum(length, WINDOW)
    return length


@triton.jit
def _count_parts(token, length, everything, count, WAVE: tl.constexpr, SHORTEST: tl.constexpr):
    """A sequence's share of a wave: rounded down for ordinary lengths, and up for those that would trail."""
    length = length.to(tl.int64)
    share = (length * WAVE + tl.where(2 * length * count > 3 * everything, everything - 1, 0)) // everything
    # The sequences left over after the full waves are cut so that they fill the last one.
    left_over = tl.where(count > WAVE, count % WAVE, 0)
    filling = tl.minimum(tl.minimum(WAVE // tl.maximum(left_over, 1), 8), length // (4 * SHORTEST))
    share = tl.maximum(share, tl.where(token >= count - left_over, filling, 0))
    share = tl.maximum(tl.minimum(share, WAVE // 2), 1)  # more parts would cost more to merge than they save
    return tl.minimum(share, tl.cdiv(length, SHORTEST)).to(tl.int32)


@triton.jit(do_not_specialize=["positions", "slots", "num_decodes", "capacity"])
def _plan_kernel(
    positions, slots, num_decodes, items, capacity, arrivals,
    KV_HEADS: tl.constexpr, WINDOW: tl.constexpr, WAVE: tl.constexpr, SHORTEST: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0), tl.arange(0, BLOCK)
    count = tl.load(num_decodes)
    everything = tl.full([], 0, tl.int64)
    for base in range(0, count, BLOCK):
        everything += tl.sum(_lengths(positions, base + lane, count, WINDOW).to(tl.int64))
    everything = tl.maximum(everything, 1)
    length = _lengths(positions, token, count, WINDOW)
    parts = _count_parts(token, length, everything, count, WAVE, SHORTEST)
    span = length // tl.maximum(parts, 1)
    first, used = 0, 0
    for base in range(0, count, BLOCK):
        other = base + lane
        other_length = _lengths(positions, other, count, WINDOW)
        other_parts = _count_parts(other, other_length, everything, count, WAVE, SHORTEST)
        other_span = other_length // tl.maximum(other_parts, 1)
        ahead = (other_span > span) | ((other_span == span) & (other < token))
        first += tl.sum(tl.where(ahead, other_parts, 0))
        used += tl.sum(other_parts)
    slot, position = (
        tl.load(slots + token, mask=token < count),
        tl.load(positions + token, mask=token < count),
    )
    for base in range(0, parts, BLOCK):
        part = base + lane
        item = items + (first + part) * FIELDS
        tl.store(item, token, mask=part < parts)
        tl.store(item + 1, slot, mask=part < parts)
        tl.store(item + 2, position, mask=part < parts)
        tl.store(item + 3, part, mask=part < parts)
        tl.store(item + 4, parts, mask=part < parts)
    for base in range(0, KV_HEADS, BLOCK):
        tl.store(arrivals + token * KV_HEADS + base + lane, 0, mask=base + lane < KV_HEADS)
    if token == 0:
        for base in range(used, capacity, BLOCK):
            tl.store(items + (base + lane) * FIELDS + 4, 0, mask=base + lane < capacity)


@triton.jit
def _merge(
    partials, log_totals, out, first, parts, kv_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    AT_ONCE: tl.constexpr = 32 // ROWS if ROWS < 32 else 1
    member, dim = tl.arange(0, ROWS), tl.arange(0, DIM)
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    result = tl.zeros([ROWS, DIM], tl.float32)
    peak, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    for base in tl.range(0, parts, AT_ONCE, num_stages=1):
        part = base + tl.arange(0, AT_ONCE)[:, None]
        row = (first + part) * HEADS + head[None, :]
        # Other processors wrote these during this launch, so the reads go past the L1 cache.
        logs = tl.load(log_totals + row, mask=part < parts, other=float("-inf"), cache_modifier=".cg")
        pieces = tl.load(
            partials + row[:, :, None] * DIM + dim,
            mask=(part < parts)[:, :, None],
            other=0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
        result = result * fade[:, None] + tl.sum(pieces * weights[:, :, None], 0)
        peak, total = new_peak, total * fade + tl.sum(weights, 0)
    tl.store(out + head[:, None] * DIM + dim[None, :], result / total[:, None], mask=member[:, None] < GROUP)


@triton.jit(do_not_specialize=["page_table", "table_stride"])
def _decode_kernel(
    qkv, cache, out, items, arrivals, partials, log_totals, page_table, table_stride, cos_sin,
    q_gain, q_eps, k_gain, k_eps,
    GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    TILE: tl.constexpr, FIRST: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    ROWS: tl.constexpr = GROUP_BLOCK if GROUP_BLOCK > 16 else 16  # the least that tl.dot takes
    kv_head, index = tl.program_id(0), tl.program_id(1)
    item = items + index * FIELDS
    token, slot, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    part, parts = tl.load(item + 3), tl.load(item + 4)
    await_inputs(OVERLAP)
    if parts == 0:
        return
    pages = page_table + slot.to(tl.int64) * table_stride
    oldest = FIRST
    if WINDOW is not None:
        oldest = tl.maximum(position + 1 - WINDOW, FIRST)
    tiles = tl.cdiv(position, TILE) - oldest // TILE
    begin = (oldest // TILE + tiles * part // parts) * TILE
    end = tl.minimum((oldest // TILE + tiles * (part + 1) // parts) * TILE, position)

    member, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    head = kv_head * GROUP + member
    source = qkv + token.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * DIM)
    angles = cos_sin + position.to(tl.int64) * DIM
    q = load_rotated(source + head * DIM, member < GROUP, q_gain, q_eps, angles, DIM)
    new = source + (HEADS + kv_head + tl.zeros([1, 1], tl.int32)) * DIM
    k, v = (
        load_rotated(new, True, k_gain, k_eps, angles, DIM),
        tl.load(new + KV_HEADS * DIM + dim).to(tl.float32),
    )
    new_key, new_value = storable(k, cache.dtype.element_ty), storable(v, cache.dtype.element_ty)
    # The first part stores the new token and starts its softmax from it, so nothing reads it back.
    target = key_address(cache, pages, kv_head, position, DIM, PAGE, PAGE_STRIDE) + dim
    is_first = tl.full([1, DIM], part, tl.int32) == 0  # newer interpreters refuse a scalar mask
    tl.store(target, new_key, mask=is_first)
    tl.store(target + PAGE * DIM, new_value, mask=is_first)
    q = as_operand(q, qkv.dtype.element_ty, cache.dtype.element_ty)
    peak = tl.where(part == 0, tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, NO_SCORE)
    total = tl.where(part == 0, 1.0 + zero_or_nan(peak), 0.0)
    result = total[:, None] * (new_value.to(tl.float32) + zero_or_nan(k + v))

    for start in range(begin, end, TILE):
        keys, values = load_tile(cache, pages, kv_head, start, end, DIM, PAGE, PAGE_STRIDE, TILE)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
        seen = start + tl.arange(0, TILE)[None, :]
        scores = tl.where((seen >= oldest) & (seen < end), scores, float("-inf"))
        result, peak, total = absorb(result, peak, total, scores, values.to(q.dtype), SCALE)

    total = tl.maximum(total, 1e-30)  # a part may be empty
    result /= total[:, None]
    out += token.to(tl.int64) * (HEADS * DIM)
    if parts == 1:
        tl.store(out + head * DIM + dim, result, mask=member < GROUP)
    else:
        tl.store(partials + (index * HEADS + head) * DIM + dim, result, mask=member < GROUP)
        tl.store(log_totals + index * HEADS + head, (peak + tl.log2(total))[:, None], mask=member < GROUP)
        if is_last_to_arrive(arrivals + token * KV_HEADS + kv_head, parts):
            _merge(partials, log_totals, out, index - part, parts, kv_head, HEADS, GROUP, DIM, GROUP_BLOCK)


def max_group_size(gpu: Gpu, head_dim: int, dtype: torch.dtype) -> int:
    """The most query heads per KV head. Their queries stay in shared memory, beside the keys and values."""
    fitting = int(0.6 * gpu.shared_memory) // (head_dim * dtype.itemsize)
    return min(128, 1 << (fitting.bit_length() - 1))


def choose_tile(gpu: Gpu, attention: Attention, cache_dtype: torch.dtype) -> Tile:
    if cache_dtype == torch.float32 and attention.head_dim > 128 and gpu.needs_small_tiles:
        return Tile(16, 4, 2, resident=2)
    if cache_dtype == torch.float32 or attention.head_dim > 128:
        return Tile(32, 4, 2, resident=4)
    if cache_dtype == torch.float8_e4m3fn:
        # With twice the tokens to a byte, exchanges between warps would be the limit.
        return Tile(32, 1, 3, resident=8)
    return Tile(64, 4, 3, resident=4)


def plan_decodes(gpu: Gpu, batch: Batch, attention: Attention, cache_dtype: torch.dtype) -> DecodePlan:
    return plan_parts(gpu, batch, attention, choose_tile(gpu, attention, cache_dtype))


def plan_parts(gpu: Gpu, batch: Batch, attention: Attention, tile: Tile) -> DecodePlan:
    # A wave is the number of items that run at once.
    wave = max(1, gpu.processors * tile.resident // attention.kv_heads)
    capacity = batch.max_decodes + (2 if batch.max_decodes > wave else 1) * wave
    empty = batch.positions.new_empty
    plan = DecodePlan(
        empty((capacity, FIELDS.value)),
        empty((batch.max_decodes, attention.kv_heads)),
        empty((capacity, attention.heads, attention.head_dim), dtype=torch.float32),
        empty((capacity, attention.heads), dtype=torch.float32),
    )
    _plan_kernel[(batch.max_decodes,)](
        batch.positions, batch.slots, batch.num_decodes, plan.items, capacity, plan.arrivals,
        attention.kv_heads, attention.window, wave, _SHORTEST_PART, 256,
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
    tile = choose_tile(gpu, attention, cache.dtype)
    group = attention.heads // attention.kv_heads
    _decode_kernel[(attention.kv_heads, plan.items.shape[0])](
        qkv, cache, out, *plan, page_table, page_table.stride(0), attention.cos_sin,
        *norm_arguments(attention.q_norm), *norm_arguments(attention.k_norm),
        group, power_of_two(group), attention.window, score_scale(attention), tile.keys,
        attention.first_position,
        num_warps=tile.warps, num_stages=tile.stages, **geometry(attention, cache), **gpu.overlap,
    )  # fmt: skip

"""Causal attention for chunks, straight from the pool.

A program rotates and attends one head of a block of queries. When a few blocks have most of a step's
keys, as for a short turn after a long cached prompt, their contexts are cut into parts, and the program
that finishes last merges them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.kernels.cuda.launch import Gpu, await_inputs
from pdserve.kernels.cuda.paged import (
    NO_SCORE,
    absorb,
    as_operand,
    geometry,
    is_last_to_arrive,
    load_rotated,
    load_tile,
    norm_arguments,
    score_scale,
)
from pdserve.kernels.interface import Attention

_FIELDS = tl.constexpr(8)  # a work item: a Chunk's four (length 0 if unused), part, parts, and padding
_QUERIES = 64  # in a block
_SHORTEST_PART = tl.constexpr(512)


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    descriptors: bool


class PrefillPlan(NamedTuple):
    items: Tensor  # [item, _FIELDS]
    arrivals: Tensor  # [item, head]: parts finished; zero between launches
    partials: Tensor  # [item, head, query, dim]
    log_totals: Tensor  # [item, head, query]


@triton.jit(do_not_specialize=["chunks", "count", "capacity", "spare", "resident"])
def _plan_kernel(
    chunks, count, items, capacity, arrivals, spare, resident,
    HEADS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Cuts one chunk into blocks, and places them among all the step's blocks, costliest first."""
    index, lane = tl.program_id(0), tl.arange(0, BLOCK)
    offset, length = tl.load(chunks + index * 4), tl.load(chunks + index * 4 + 1)
    slot, position = tl.load(chunks + index * 4 + 2), tl.load(chunks + index * 4 + 3)
    blocks, keys = 0, 0
    for base in range(0, count, BLOCK):
        lengths = tl.load(chunks + (base + lane) * 4 + 1, mask=base + lane < count, other=0)
        positions = tl.load(chunks + (base + lane) * 4 + 3, mask=base + lane < count, other=0)
        blocks += tl.sum(tl.cdiv(lengths, QUERIES))
        keys += tl.sum(tl.cdiv(lengths, QUERIES) * tl.maximum(positions, lengths // 2))
    spread = tl.maximum(spare // tl.maximum(blocks, 1), 1)  # items for each block
    # No program should read more than an even share of the keys, or it would run on alone.
    parts = tl.minimum(position * resident // tl.maximum(keys, 1), position // _SHORTEST_PART)
    parts = tl.minimum(tl.maximum(parts, 1), spread)
    own = tl.cdiv(length, QUERIES) * spread
    for base in range(0, own, BLOCK):
        block, part, real = (base + lane) // spread, (base + lane) % spread, base + lane < own
        # A block's cost is the number of blocks before it in its sequence; ties go by chunk.
        cost = position // QUERIES + block
        rank = tl.zeros([BLOCK], tl.int32)
        for other in range(count):
            others = tl.cdiv(tl.load(chunks + other * 4 + 1), QUERIES)
            beyond = tl.load(chunks + other * 4 + 3) // QUERIES + others
            rank += tl.minimum(tl.maximum(beyond - cost - (other >= index).to(tl.int32), 0), others)
        item = items + (rank * spread + part) * _FIELDS
        tl.store(item, offset + block * QUERIES, mask=real)
        tl.store(
            item + 1, tl.where(part < parts, tl.minimum(length - block * QUERIES, QUERIES), 0), mask=real
        )
        tl.store(item + 2, slot, mask=real)
        tl.store(item + 3, position + block * QUERIES, mask=real)
        tl.store(item + 4, part, mask=real)
        tl.store(item + 5, parts, mask=real)
    if index == 0:
        for base in range(blocks * spread, capacity, BLOCK):
            tl.store(items + (base + lane) * _FIELDS + 1, 0, mask=base + lane < capacity)
        for base in range(0, spare * HEADS, BLOCK):
            tl.store(arrivals + base + lane, 0, mask=base + lane < spare * HEADS)


@triton.jit
def _merge(partials, log_totals, first, parts, HEADS: tl.constexpr, QUERIES: tl.constexpr, DIM: tl.constexpr):
    result = tl.zeros([QUERIES, DIM], tl.float32)
    peak, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    for part in tl.range(0, parts, num_stages=1):
        row = (first + part * HEADS) * QUERIES + tl.arange(0, QUERIES)
        # Other processors wrote these during this launch, so the reads go past the L1 cache.
        log = tl.load(log_totals + row, cache_modifier=".cg")
        piece = tl.load(partials + row[:, None] * DIM + tl.arange(0, DIM)[None, :], cache_modifier=".cg")
        new_peak = tl.maximum(peak, log)
        weight, fade = tl.exp2(log - new_peak), tl.exp2(peak - new_peak)
        result = result * fade[:, None] + piece.to(tl.float32) * weight[:, None]
        peak, total = new_peak, total * fade + weight
    return result * (1.0 / total)[:, None]


@triton.jit(do_not_specialize=["page_table", "table_stride"])
def _prefill_kernel(
    qkv, cache, descriptor, out, items, arrivals, partials, log_totals, page_table, table_stride,
    cos_sin, gain, eps, GROUP: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    QUERIES: tl.constexpr, TILE: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    head, index = tl.program_id(0), tl.program_id(1)
    item = items + index * _FIELDS
    offset, length, slot = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    position, part, parts = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    await_inputs(OVERLAP)
    if length == 0:
        return
    pages = page_table + slot.to(tl.int64) * table_stride
    end = position + length
    oldest, edge = 0, position + 2 - TILE  # tiles that start before the edge need no mask
    if WINDOW is not None:
        oldest, edge = tl.maximum(position + 1 - WINDOW, 0) // TILE, 0
    tiles = tl.cdiv(end, TILE) - oldest
    begin, stop = (oldest + tiles * part // parts) * TILE, (oldest + tiles * (part + 1) // parts) * TILE
    page = tl.load(pages + begin // PAGE)

    row, dim = tl.arange(0, QUERIES), tl.arange(0, DIM)[None, :]
    real = row[:, None] < length
    angles = cos_sin + position.to(tl.int64) * DIM + tl.minimum(row, length - 1)[:, None] * DIM
    q = load_rotated(qkv + offset * WIDTH + head * DIM + row[:, None] * WIDTH, real, gain, eps, angles, DIM)
    # Triton reloads q from shared memory each round. Do not pin it in registers: for heads of 64, the
    # assembler of Triton 3.6 then overwrites it with the softmax weights.
    q = as_operand(q, qkv.dtype.element_ty, cache.dtype.element_ty)

    result = tl.zeros([QUERIES, DIM], tl.float32)
    peak, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    for start in range(begin, stop, TILE):
        if descriptor is not None:
            within = head // GROUP * 2 * PAGE + start % PAGE
            keys = descriptor.load([page, within, 0]).reshape(TILE, DIM)
            values = descriptor.load([page, within + PAGE, 0]).reshape(TILE, DIM)
            # Looked up a round ahead, or Triton would spend pipeline stages on it.
            page = tl.load(pages + tl.minimum(start + TILE, end - 1) // PAGE)
        else:
            keys, values = load_tile(cache, pages, head // GROUP, start, end, DIM, PAGE, PAGE_STRIDE, TILE)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
        if start >= edge:
            distance = (position - start + row)[:, None] - tl.arange(0, TILE)[None, :]
            visible = distance >= 0
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        result, peak, total = absorb(result, peak, total, scores, values.to(q.dtype), SCALE)

    total = tl.maximum(total, 1e-30)  # a query may see nothing of a part
    normalized = (result * (1.0 / total)[:, None]).to(out.dtype.element_ty)
    target = out + (offset * HEADS + head) * DIM + row[:, None] * (HEADS * DIM) + dim
    if parts == 1:
        tl.store(target, normalized, mask=real)
    else:
        own, first = (index * HEADS + head) * QUERIES + row, (index - part) * HEADS + head
        tl.store(partials + own[:, None] * DIM + dim, normalized)
        tl.store(log_totals + own, peak + tl.log2(total))
        if is_last_to_arrive(arrivals + first, parts):
            tl.store(target, _merge(partials, log_totals, first, parts, HEADS, QUERIES, DIM), mask=real)


def choose_tile(gpu: Gpu, attention: Attention, cache: Tensor, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32 and attention.head_dim > 128 and gpu.needs_small_tiles:
        return Tile(16, 4, 1, descriptors=False)
    if dtype == torch.float32 or attention.head_dim > 128:
        return Tile(32, 4, 2, descriptors=False)
    if not gpu.is_hopper:
        return Tile(64, 4, 3, descriptors=False)
    return Tile(64, 4, 3, descriptors=True) if cache.shape[3] >= 64 else Tile(64, 4, 5, descriptors=False)


def plan_chunks(gpu: Gpu, chunks: Tensor, tokens: int, attention: Attention) -> PrefillPlan:
    count, heads = chunks.shape[0], attention.heads
    resident = max(1, 2 * gpu.processors // heads)  # items that the GPU runs at once
    spare = resident * (4 if tokens > 2 * _QUERIES else 1)
    capacity = max(tokens // _QUERIES + count, spare)
    plan = PrefillPlan(
        chunks.new_empty((capacity, _FIELDS.value)),
        chunks.new_empty((spare, heads)),
        chunks.new_empty((spare, heads, _QUERIES, attention.head_dim), dtype=torch.float32),
        chunks.new_empty((spare, heads, _QUERIES), dtype=torch.float32),
    )
    _plan_kernel[(count,)](
        chunks, count, plan.items, capacity, plan.arrivals, spare, resident, heads, _QUERIES, 128
    )
    return plan


def attend_chunks(
    gpu: Gpu,
    qkv: Tensor,
    attention: Attention,
    cache: Tensor,
    page_table: Tensor,
    plan: PrefillPlan,
    out: Tensor,
) -> None:
    """The chunks' own keys and values must already be in the pool."""
    tile = choose_tile(gpu, attention, cache, qkv.dtype)
    descriptor = None
    if tile.descriptors:
        pages, kv_heads, _, page_size, dim = cache.shape
        shape = [pages, kv_heads * 2 * page_size, dim]
        descriptor = TensorDescriptor(cache, shape, [cache.stride(0), dim, 1], [1, tile.keys, dim])
    _prefill_kernel[(attention.heads, plan.items.shape[0])](
        qkv, cache, descriptor, out, *plan, page_table, page_table.stride(0),
        attention.cos_sin, *norm_arguments(attention.q_norm), attention.heads // attention.kv_heads,
        attention.window, score_scale(attention), _QUERIES, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, **geometry(attention, cache), **gpu.overlap,
    )  # fmt: skip

"""Causal attention for prefill chunks, read directly from the paged KV cache.

A program applies RoPE and attention to one head of a block of queries. When a few blocks have most of a
step's keys, as for a short turn after a long cached prompt, their keys are divided into splits (split-KV).
The program that finishes last merges the splits by their log-sum-exp (LSE).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.kernels.cuda.attention.paged import (
    MIN_SCORE,
    add_sinks,
    cache_sizes,
    cap_scores,
    cast_query,
    is_last_to_arrive,
    load_rotated,
    load_tile,
    norm_arguments,
    score_cap,
    score_scale,
    softmax_step,
    unpadded,
)
from pdserve.kernels.cuda.launch import Gpu, await_inputs, power_of_two
from pdserve.kernels.interface import Attention

_FIELDS = tl.constexpr(8)  # a work item: a Chunk's fields (length 0 if unused), split, splits, padding
_MIN_SPLIT = tl.constexpr(512)


class PrefillTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    descriptors: bool


class PrefillPlan(NamedTuple):
    items: Tensor  # [item, _FIELDS]
    arrivals: Tensor  # [item, head]: splits finished; zero between launches
    partials: Tensor  # [item, head, query, dim], with the head's padding
    lses: Tensor  # [item, head, query]
    pack: int = 1  # heads in one program


@triton.jit(do_not_specialize=["chunks", "count", "capacity", "max_splits", "wave"])
def _plan_kernel(
    chunks, count, items, capacity, arrivals, max_splits, wave,
    HEADS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Divides one chunk into query blocks, and writes their work items in order of cost, highest first."""
    index, lane = tl.program_id(0), tl.arange(0, BLOCK)
    offset, length = tl.load(chunks + index * 4), tl.load(chunks + index * 4 + 1)
    slot, position = tl.load(chunks + index * 4 + 2), tl.load(chunks + index * 4 + 3)
    blocks, keys = 0, 0
    for base in range(0, count, BLOCK):
        lengths = tl.load(chunks + (base + lane) * 4 + 1, mask=base + lane < count, other=0)
        positions = tl.load(chunks + (base + lane) * 4 + 3, mask=base + lane < count, other=0)
        blocks += tl.sum(tl.cdiv(lengths, QUERIES))
        keys += tl.sum(tl.cdiv(lengths, QUERIES) * tl.maximum(positions, lengths // 2))
    per_block = tl.maximum(max_splits // tl.maximum(blocks, 1), 1)  # work items reserved for each block
    # No program should read more than an even share of the keys, or it would finish last.
    splits = tl.minimum(position * wave // tl.maximum(keys, 1), position // _MIN_SPLIT)
    splits = tl.minimum(tl.maximum(splits, 1), per_block)
    own = tl.cdiv(length, QUERIES) * per_block
    for base in range(0, own, BLOCK):
        block, split, valid = (base + lane) // per_block, (base + lane) % per_block, base + lane < own
        # A block's cost is the number of blocks before it in its sequence; ties go by chunk.
        cost = position // QUERIES + block
        rank = tl.zeros([BLOCK], tl.int32)
        for other in range(count):
            others = tl.cdiv(tl.load(chunks + other * 4 + 1), QUERIES)
            beyond = tl.load(chunks + other * 4 + 3) // QUERIES + others
            rank += tl.minimum(tl.maximum(beyond - cost - (other >= index).to(tl.int32), 0), others)
        item = items + (rank * per_block + split) * _FIELDS
        tl.store(item, offset + block * QUERIES, mask=valid)
        tl.store(
            item + 1, tl.where(split < splits, tl.minimum(length - block * QUERIES, QUERIES), 0), mask=valid
        )
        tl.store(item + 2, slot, mask=valid)
        tl.store(item + 3, position + block * QUERIES, mask=valid)
        tl.store(item + 4, split, mask=valid)
        tl.store(item + 5, splits, mask=valid)
    if index == 0:
        for base in range(blocks * per_block, capacity, BLOCK):
            tl.store(items + (base + lane) * _FIELDS + 1, 0, mask=base + lane < capacity)
        for base in range(0, max_splits * HEADS, BLOCK):
            tl.store(arrivals + base + lane, 0, mask=base + lane < max_splits * HEADS)


@triton.jit
def _merge(partials, lses, first, splits, HEADS: tl.constexpr, QUERIES: tl.constexpr, LANES: tl.constexpr):
    acc = tl.zeros([QUERIES, LANES], tl.float32)
    row_max, row_sum = tl.full([QUERIES], MIN_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    for split in tl.range(0, splits, num_stages=1):
        row = (first + split * HEADS) * QUERIES + tl.arange(0, QUERIES)
        # Other SMs wrote these during this launch, so the loads bypass the L1 cache.
        lse = tl.load(lses + row, cache_modifier=".cg")
        piece = tl.load(partials + row[:, None] * LANES + tl.arange(0, LANES)[None, :], cache_modifier=".cg")
        new_max = tl.maximum(row_max, lse)
        weight, alpha = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + piece.to(tl.float32) * weight[:, None]
        row_max, row_sum = new_max, row_sum * alpha + weight
    return acc * (1.0 / row_sum)[:, None]


@triton.jit(do_not_specialize=["page_table", "table_stride", "by_row", "lookahead"])
def _prefill_kernel(
    qkv, cache, descriptor, out, items, arrivals, partials, lses, page_table, table_stride,
    cos_sin, by_row, lookahead, norm_w, eps, sinks, CAP: tl.constexpr,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    QUERIES: tl.constexpr, PACK: tl.constexpr, TILE: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A token has PACK adjacent rows, for that many heads of one KV head."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    LANES: tl.constexpr = triton.next_power_of_2(DIM)
    head, index = tl.program_id(0) * PACK, tl.program_id(1)
    item = items + index * _FIELDS
    offset, length, slot = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    position, split, splits = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    await_inputs(OVERLAP)
    if length == 0:
        return
    pages = page_table + slot.to(tl.int64) * table_stride
    end = position + length
    if lookahead is not None:  # the block's last token sees furthest
        end += tl.load(lookahead + offset + length - 1)
    oldest, mask_from = 0, position + 2 - TILE  # tiles before `mask_from` need no mask
    if WINDOW is not None:
        oldest, mask_from = tl.maximum(position + 1 - WINDOW, 0) // TILE, 0
    tiles = tl.cdiv(end, TILE) - oldest
    begin, stop = (oldest + tiles * split // splits) * TILE, (oldest + tiles * (split + 1) // splits) * TILE
    page = tl.load(pages + begin // PAGE)

    row, dim = tl.arange(0, QUERIES), tl.arange(0, LANES)[None, :]
    heads, q_head = head, head  # of each row; the second as a column
    if PACK > 1:
        row, heads = row // PACK, head + row % PACK
        q_head = heads[:, None]
    valid = unpadded(row[:, None] < length, dim, DIM)
    first_angles = cos_sin + tl.where(by_row != 0, offset, position.to(tl.int64)) * DIM
    angles = first_angles + tl.minimum(row, length - 1)[:, None] * DIM
    if lookahead is not None:
        ahead = tl.load(lookahead + offset + row, mask=row < length, other=0)[:, None]
    q = load_rotated(
        qkv + offset * WIDTH + q_head * DIM + row[:, None] * WIDTH, valid, norm_w, eps, angles, DIM
    )
    # Triton reloads q from shared memory each iteration. Do not pin it in registers: for heads of 64, the
    # assembler of Triton 3.6 then overwrites it with the softmax weights.
    q = cast_query(q, qkv.dtype.element_ty, cache.dtype.element_ty)

    acc = tl.zeros([QUERIES, LANES], tl.float32)
    row_max, row_sum = tl.full([QUERIES], MIN_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    for start in range(begin, stop, TILE):
        if descriptor is not None:
            within = head // GROUP * 2 * PAGE + start % PAGE
            keys = descriptor.load([page, within, 0]).reshape(TILE, DIM)
            values = descriptor.load([page, within + PAGE, 0]).reshape(TILE, DIM)
            # Prefetch the next page id, or Triton would spend pipeline stages on this load.
            page = tl.load(pages + tl.minimum(start + TILE, end - 1) // PAGE)
        else:
            keys, values = load_tile(
                cache, pages, head // GROUP, start, end, DIM, PAGE, PAGE_STRIDE, TILE,
                None if WINDOW is None else position + 1 - WINDOW,
            )  # fmt: skip
        scores = cap_scores(tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee"), CAP)
        if start >= mask_from:
            distance = (position - start + row)[:, None] - tl.arange(0, TILE)[None, :]
            visible = distance >= (0 if lookahead is None else -ahead)
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        acc, row_max, row_sum = softmax_step(acc, row_max, row_sum, scores, values.to(q.dtype), SCALE)

    if sinks is not None:
        acc, row_max, row_sum = add_sinks(acc, row_max, row_sum, tl.load(sinks + heads), split)
    row_sum = tl.maximum(row_sum, 1e-30)  # a split may be fully masked for a query
    normalized = (acc * (1.0 / row_sum)[:, None]).to(out.dtype.element_ty)
    target = out + (offset * HEADS + q_head) * DIM + row[:, None] * (HEADS * DIM) + dim
    if splits == 1:
        tl.store(target, normalized, mask=valid)
    else:
        own, first = (index * HEADS + head) * QUERIES + row, (index - split) * HEADS + head
        tl.store(partials + own[:, None] * LANES + dim, normalized)
        tl.store(lses + own, row_max + tl.log2(row_sum))
        if is_last_to_arrive(arrivals + first, splits):
            tl.store(target, _merge(partials, lses, first, splits, HEADS, QUERIES, LANES), mask=valid)


def _block_queries(gpu: Gpu, head_dim: int, cache_dtype: torch.dtype) -> int:
    """A block's queries stay in shared memory, and its results in registers."""
    if cache_dtype.itemsize == 2 and head_dim == 256 and gpu.is_hopper:
        return 128
    if head_dim <= 256:
        return 64
    return 16 if gpu.needs_small_tiles else 32


def choose_tile(gpu: Gpu, attention: Attention, cache: Tensor, dtype: torch.dtype) -> PrefillTile:
    if attention.head_dim > 256:
        keys, stages = (16, 1) if dtype == torch.float32 else (32, 3)
        return PrefillTile(keys, 8, stages, descriptors=False)
    if dtype == torch.float32 and attention.head_dim > 128 and gpu.needs_small_tiles:
        return PrefillTile(16, 4, 1, descriptors=False)
    if attention.head_dim == 256 and gpu.is_hopper and cache.itemsize == 2:
        return PrefillTile(32, 8, 3, descriptors=cache.shape[3] >= 32)
    if dtype == torch.float32 or attention.head_dim > 128:
        return PrefillTile(32, 4, 2, descriptors=False)
    if not gpu.is_hopper or attention.head_dim != power_of_two(attention.head_dim):
        return PrefillTile(64, 4, 3, descriptors=False)
    return (
        PrefillTile(64, 4, 2 if attention.head_dim <= 64 else 3, descriptors=True)
        if cache.shape[3] >= 64
        else PrefillTile(64, 4, 5, descriptors=False)
    )


def plan_chunks(
    gpu: Gpu, chunks: Tensor, tokens: int, attention: Attention, cache_dtype: torch.dtype
) -> PrefillPlan:
    queries = _block_queries(gpu, attention.head_dim, cache_dtype)
    wave = max(1, 2 * gpu.num_sms // attention.heads)  # items that the GPU runs at once
    return _plan(chunks, tokens, attention, queries, 1, wave, wave * (4 if tokens > 2 * queries else 1))


def plan_unsplit(
    gpu: Gpu, chunks: Tensor, tokens: int, attention: Attention, cache_dtype: torch.dtype
) -> PrefillPlan:
    """For deterministic inference: one program reads all of a query's keys, in order.

    A program takes several heads of one KV head, so that a chunk of one token reads its keys only once.
    """
    queries, group = (
        _block_queries(gpu, attention.head_dim, cache_dtype),
        attention.heads // attention.kv_heads,
    )
    pack = max(count for count in range(1, min(16, queries // 2) + 1) if group % count == 0)
    return _plan(chunks, tokens, attention, queries, pack, wave=1, max_splits=1)


def plan_blocks(chunks: Tensor, tokens: int, attention: Attention, block: int) -> Tensor:
    """Work items of up to `block` tokens each, with no splits."""
    return _plan(chunks, tokens, attention, block, 1, wave=1, max_splits=1).items


def _plan(
    chunks: Tensor, tokens: int, attention: Attention, queries: int, pack: int, wave: int, max_splits: int
) -> PrefillPlan:
    count, heads, lanes = chunks.shape[0], attention.heads, power_of_two(attention.head_dim)
    capacity = max(tokens // (queries // pack) + count, max_splits)
    plan = PrefillPlan(
        chunks.new_empty((capacity, _FIELDS.value)),
        chunks.new_empty((max_splits, heads)),
        chunks.new_empty((max_splits, heads, queries, lanes), dtype=torch.float32),
        chunks.new_empty((max_splits, heads, queries), dtype=torch.float32),
        pack,
    )
    _plan_kernel[(count,)](
        chunks, count, plan.items, capacity, plan.arrivals, max_splits, wave, heads, queries // pack, 128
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
    lookahead: Tensor | None = None,
) -> None:
    """The chunks' own keys and values must already be in the cache. `lookahead` is that of the `Batch`."""
    tile = choose_tile(gpu, attention, cache, qkv.dtype)
    descriptor = None
    if tile.descriptors:
        pages, kv_heads, _, page_size, dim = cache.shape
        shape = [pages, kv_heads * 2 * page_size, dim]
        descriptor = TensorDescriptor(cache, shape, [cache.stride(0), dim, 1], [1, tile.keys, dim])
    _prefill_kernel[(attention.heads // plan.pack, plan.items.shape[0])](
        qkv, cache, descriptor, out, *plan[:4], page_table, page_table.stride(0),
        attention.cos_sin, int(attention.rope_by_row), lookahead,
        *norm_arguments(attention.q_norm), attention.sinks, score_cap(attention),
        attention.heads // attention.kv_heads, attention.window, score_scale(attention),
        plan.lses.shape[2], plan.pack, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, **cache_sizes(attention, cache), **gpu.overlap,
    )  # fmt: skip

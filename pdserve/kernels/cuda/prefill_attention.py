"""Causal attention for chunks, straight from the pool. A program takes one head of a block of queries."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.kernels.cuda.launch import Gpu, await_inputs
from pdserve.kernels.cuda.paged import NO_SCORE, absorb, as_operand, geometry, load_tile, score_scale
from pdserve.kernels.interface import Attention

_QUERIES = 64  # in a block


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    descriptors: bool


@triton.jit(do_not_specialize=["chunks", "count", "capacity"])
def _plan_kernel(chunks, count, blocks, capacity, QUERIES: tl.constexpr, BLOCK: tl.constexpr):
    """Cuts each chunk into blocks, which are chunks again, with the costliest first."""
    index, lane = tl.program_id(0), tl.arange(0, BLOCK)
    offset, length = tl.load(chunks + index * 4), tl.load(chunks + index * 4 + 1)
    slot, position = tl.load(chunks + index * 4 + 2), tl.load(chunks + index * 4 + 3)
    own = tl.cdiv(length, QUERIES)
    for base in range(0, own, BLOCK):
        block = base + lane
        # A block's cost is the number of key tiles before it; ties go by chunk.
        cost = position // QUERIES + block
        rank = tl.zeros([BLOCK], tl.int32)
        for other in range(count):
            others = tl.cdiv(tl.load(chunks + other * 4 + 1), QUERIES)
            beyond = tl.load(chunks + other * 4 + 3) // QUERIES + others
            rank += tl.minimum(tl.maximum(beyond - cost - (other >= index).to(tl.int32), 0), others)
        tl.store(blocks + rank * 4, offset + block * QUERIES, mask=block < own)
        tl.store(blocks + rank * 4 + 1, tl.minimum(length - block * QUERIES, QUERIES), mask=block < own)
        tl.store(blocks + rank * 4 + 2, slot, mask=block < own)
        tl.store(blocks + rank * 4 + 3, position + block * QUERIES, mask=block < own)
    if index == 0:
        used = 0
        for base in range(0, count, BLOCK):
            lengths = tl.load(chunks + (base + lane) * 4 + 1, mask=base + lane < count, other=0)
            used += tl.sum(tl.cdiv(lengths, QUERIES))
        for base in range(used, capacity, BLOCK):
            tl.store(blocks + (base + lane) * 4 + 1, 0, mask=base + lane < capacity)


@triton.jit
def _sweep(
    result, peak, total, q, cache, descriptor, pages, kv_head, own, begin, stop, end,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr, TILE: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    for start in range(begin, stop, TILE):
        if descriptor is not None:
            page, row = tl.load(pages + start // PAGE), kv_head * 2 * PAGE + start % PAGE
            keys = descriptor.load([page, row, 0]).reshape(TILE, DIM)
            values = descriptor.load([page, row + PAGE, 0]).reshape(TILE, DIM)
        else:
            keys, values = load_tile(cache, pages, kv_head, start, end, DIM, PAGE, PAGE_STRIDE, TILE)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
        if MASKED:
            distance = own[:, None] - (start + tl.arange(0, TILE))[None, :]
            visible = distance >= 0
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        result, peak, total = absorb(result, peak, total, scores, values.to(q.dtype), SCALE)
    return result, peak, total


@triton.jit(do_not_specialize=["page_table", "table_stride"])
def _prefill_kernel(
    queries, cache, descriptor, out, blocks, page_table, table_stride,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr, QUERIES: tl.constexpr, TILE: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, block = tl.program_id(0), blocks + tl.program_id(1) * 4
    offset, length, slot, position = (
        tl.load(block),
        tl.load(block + 1),
        tl.load(block + 2),
        tl.load(block + 3),
    )
    await_inputs(OVERLAP)
    if length == 0:
        return
    row = tl.arange(0, QUERIES)
    first = (offset.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
    at = row[:, None] * (KV_HEADS * GROUP * DIM) + tl.arange(0, DIM)[None, :]
    q = tl.load(queries + first + at, mask=row[:, None] < length, other=0.0)
    q = as_operand(q, queries.dtype.element_ty, cache.dtype.element_ty)
    pages = page_table + slot.to(tl.int64) * table_stride
    result = tl.zeros([QUERIES, DIM], tl.float32)
    peak, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    end = position + length
    if WINDOW is None:
        edge = (position + 1) // TILE * TILE  # every query sees the keys before this
        result, peak, total = _sweep(
            result, peak, total, q, cache, descriptor, pages, head // GROUP, position + row, 0, edge, end,
            False, WINDOW, SCALE, TILE, DIM, PAGE, PAGE_STRIDE,
        )  # fmt: skip
    else:
        edge = tl.maximum(position + 1 - WINDOW, 0) // TILE * TILE
    result, peak, total = _sweep(
        result, peak, total, q, cache, descriptor, pages, head // GROUP, position + row, edge, end, end,
        True, WINDOW, SCALE, TILE, DIM, PAGE, PAGE_STRIDE,
    )  # fmt: skip
    tl.store(out + first + at, result * (1.0 / tl.maximum(total, 1e-30))[:, None], mask=row[:, None] < length)


def choose_tile(gpu: Gpu, attention: Attention, cache: Tensor, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32 or attention.head_dim > 128:
        return Tile(32, 4, 2, descriptors=False)
    return Tile(64, 4, 3, descriptors=gpu.has_descriptors and cache.shape[3] >= 64)


def plan_blocks(chunks: Tensor, tokens: int) -> Tensor:
    count = chunks.shape[0]
    capacity = tokens // _QUERIES + count
    blocks = chunks.new_empty((capacity, 4))
    _plan_kernel[(count,)](chunks, count, blocks, capacity, _QUERIES, 128)
    return blocks


def attend_blocks(
    gpu: Gpu,
    queries: Tensor,
    attention: Attention,
    cache: Tensor,
    page_table: Tensor,
    blocks: Tensor,
    out: Tensor,
) -> None:
    tile = choose_tile(gpu, attention, cache, queries.dtype)
    descriptor = None
    if tile.descriptors:
        pages, kv_heads, _, page_size, dim = cache.shape
        shape = [pages, kv_heads * 2 * page_size, dim]
        descriptor = TensorDescriptor(cache, shape, [cache.stride(0), dim, 1], [1, tile.keys, dim])
    _prefill_kernel[(attention.heads, blocks.shape[0])](
        queries, cache, descriptor, out, blocks, page_table, page_table.stride(0),
        attention.heads // attention.kv_heads, attention.window, score_scale(attention), _QUERIES, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, **geometry(attention, cache), **gpu.overlap,
    )  # fmt: skip

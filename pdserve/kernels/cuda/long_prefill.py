"""Long chunks through cuDNN, which is faster than our kernel but is not paged and plans each new shape.

To keep the shapes few, a chunk's keys are cut at a multiple of GRAIN. The keys before the cut are seen
whole, in pieces of a few fixed sizes. The keys after it form a causal square, whose surplus query rows,
before and after the chunk, are thrown away. Each piece is gathered from the pool, and the results are
merged by their log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.cuda.paged import geometry, load_tile
from pdserve.kernels.interface import Attention, Chunk, KernelLimits

GRAIN = 1024
MARGIN = GRAIN  # rows that the queries need on either side
_SHORTEST, _LONGEST = 768, 8192
_PIECES = (8192, 4096, 2048, 1024)
_LEAST_PAIRS = 1_800_000  # of query and key; below this, gathering and copying cost more than cuDNN saves
_MOST_WASTE = 1.25
_GATHER_TILE = 32


class Partial(NamedTuple):
    result: Tensor  # [query, head, dim]
    log_total: Tensor  # [head, query]


def _square_side(keys: int) -> int:
    step = 256 if keys <= 4096 else 512
    return ceil_div(keys, step) * step


def _query_rows(length: int) -> int:
    return ceil_div(length, 512) * 512


def _pieces(keys: int) -> Iterator[tuple[int, int]]:
    start = 0
    for size in _PIECES:
        while keys - start >= size:
            yield start, size
            start += size


def _pays(chunk: Chunk) -> bool:
    lead = chunk.position % GRAIN
    useful = chunk.length * (chunk.position + chunk.length / 2)
    computed = _square_side(lead + chunk.length) ** 2 / 2 + _query_rows(chunk.length) * (
        chunk.position - lead
    )
    return useful >= _LEAST_PAIRS and computed <= _MOST_WASTE * useful


def divide(chunks: list[Chunk], always: bool) -> tuple[list[Chunk], list[Chunk]]:
    """The chunks for cuDNN, none longer than its longest shape, and the rest."""
    long: list[Chunk] = []
    rest: list[Chunk] = []
    for whole in chunks:
        for done in range(0, whole.length, _LONGEST):
            length = min(_LONGEST, whole.length - done)
            chunk = Chunk(whole.offset + done, length, whole.slot, whole.position + done)
            (long if length >= _SHORTEST and (always or _pays(chunk)) else rest).append(chunk)
    return long, rest


def shapes(limits: KernelLimits) -> set[tuple[int, int, bool]]:
    """Every (queries, keys, causal) that `attend_long` can ask of cuDNN."""
    longest = min(_LONGEST, limits.max_tokens, limits.context_length)
    if longest < _SHORTEST:
        return set()
    sides = range(_SHORTEST, min(longest + GRAIN - 1, limits.context_length) + 1)
    squares = {(side, side, True) for side in map(_square_side, sides)}
    return squares | {
        (_query_rows(length), keys, False)
        for keys in _PIECES
        for length in range(_SHORTEST, min(longest, limits.context_length - keys) + 1)
    }


@triton.jit(do_not_specialize=["pages", "start", "end"])
def _gather_kernel(
    cache, pages, keys, values, start, end, TILE: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    kv_head, first = tl.program_id(0), tl.program_id(1) * TILE
    await_inputs(OVERLAP)
    k, v = tl.zeros([TILE, DIM], keys.dtype.element_ty), tl.zeros([TILE, DIM], keys.dtype.element_ty)
    if start + first < end:
        stored_k, stored_v = load_tile(
            cache, pages, kv_head, start + first, end, DIM, PAGE, PAGE_STRIDE, TILE
        )
        k, v = stored_k.to(k.dtype), stored_v.to(v.dtype)
    at = ((first + tl.arange(0, TILE)[:, None]) * KV_HEADS + kv_head) * DIM + tl.arange(0, DIM)[None, :]
    tl.store(keys + at, k)
    tl.store(values + at, v)


@triton.jit(do_not_specialize=["logs", "log_stride", "other_logs", "other_log_stride"])
def _merge_kernel(
    result, logs, log_stride, other, other_logs, other_log_stride, out,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """out = the softmax over both sets of keys. `logs` is brought up to date in place."""
    token, head = tl.program_id(0), tl.arange(0, HEAD_BLOCK)
    at = (token * HEADS + head[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    real = head < HEADS
    a, b = tl.load(result + at, mask=real[:, None]), tl.load(other + at, mask=real[:, None])
    log_a = tl.load(logs + head * log_stride + token, mask=real, other=0.0)
    log_b = tl.load(other_logs + head * other_log_stride + token, mask=real, other=0.0)
    peak = tl.maximum(log_a, log_b)
    weight_a, weight_b = tl.exp(log_a - peak), tl.exp(log_b - peak)
    total = weight_a + weight_b
    a, b = a.to(tl.float32), b.to(tl.float32)
    tl.store(out + at, a + (b - a) * (weight_b / total)[:, None], mask=real[:, None])
    tl.debug_barrier()  # several threads read each log
    tl.store(logs + head * log_stride + token, peak + tl.log(total), mask=real)


def _gather(
    gpu: Gpu, attention: Attention, cache: Tensor, pages: Tensor, start: int, end: int, into: Tensor
) -> None:
    _gather_kernel[(attention.kv_heads, into.shape[1] // _GATHER_TILE)](
        cache, pages, into[0], into[1], start, end, _GATHER_TILE, **geometry(attention, cache), **gpu.overlap
    )


def _merge(a: Partial, b: Partial, out: Tensor) -> Partial:
    tokens, heads, dim = out.shape
    _merge_kernel[(tokens,)](
        a.result.contiguous(), a.log_total, a.log_total.stride(0),
        b.result.contiguous(), b.log_total, b.log_total.stride(0), out, heads, power_of_two(heads), dim,
    )  # fmt: skip
    return Partial(out, a.log_total)


def dense_attention(queries: Tensor, kv: Tensor, causal: bool) -> Partial:
    """cuDNN over queries [query, head, dim] and kv [k|v, key, kv_head, dim]."""
    q, (k, v) = queries[None].transpose(1, 2), kv[:, None].transpose(2, 3)
    result, log_total = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)[
        :2
    ]
    return Partial(result[0].transpose(0, 1), log_total.view(queries.shape[1], -1))


def attend_long(
    gpu: Gpu,
    queries: Tensor,
    attention: Attention,
    cache: Tensor,
    pages: Tensor,
    chunk: Chunk,
    out: Tensor | None,
) -> Tensor:
    """One chunk's result [token, head, dim], in `out` if given. `queries` has MARGIN rows before the batch's."""
    lead = chunk.position % GRAIN
    cut, first = chunk.position - lead, MARGIN + chunk.offset

    def piece(row: int, rows: int, start: int, size: int, causal: bool) -> Partial:
        kv = queries.new_empty((2, size, attention.kv_heads, attention.head_dim))
        _gather(gpu, attention, cache, pages, start, chunk.position + chunk.length, kv)
        return dense_attention(queries[row : row + rows], kv, causal)

    side = _square_side(lead + chunk.length)
    square = piece(first - lead, side, cut, side, causal=True)
    merged = Partial(square.result[lead : lead + chunk.length], square.log_total[:, lead:])
    if cut == 0:
        return merged.result if out is None else out.copy_(merged.result)
    if out is None:
        out = queries.new_empty(merged.result.shape)
    for start, size in _pieces(cut):
        merged = _merge(merged, piece(first, _query_rows(chunk.length), start, size, causal=False), out)
    return out


def warm_up(gpu: Gpu, limits: KernelLimits, attention: Attention, cache: Tensor, dtype: torch.dtype) -> None:
    """Plans every shape. cuDNN's plans belong to the calling thread."""
    needed = shapes(limits)
    if not needed:
        return
    longest = max(max(rows, keys) for rows, keys, _ in needed)
    queries = cache.new_zeros((longest, attention.heads, attention.head_dim), dtype=dtype)
    pages = cache.new_zeros(1, dtype=torch.int32)
    for rows, keys, causal in sorted(needed):
        kv = queries.new_empty((2, keys, attention.kv_heads, attention.head_dim))
        _gather(gpu, attention, cache, pages, 0, 0, kv)
        partial = dense_attention(queries[:rows], kv, causal)
        _merge(partial, partial, queries[:rows])

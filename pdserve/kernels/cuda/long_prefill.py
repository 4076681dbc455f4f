"""Long chunks through cuDNN, which is faster than our kernel but is not paged and plans each new shape.

To keep the shapes few, a chunk's keys are cut at a multiple of 1,024. The keys before the cut are seen
whole, in pieces of a few fixed sizes. The keys after it form a causal square, whose surplus query rows,
before and after the chunk, are thrown away. Each piece is gathered from the pool, and the results are
merged by their log-sum-exp.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.cuda.paged import geometry, load_tile
from pdserve.kernels.cuda.rope import rotate_queries
from pdserve.kernels.interface import Attention, Chunk, KernelLimits

_GRAIN = 1024
_SHORTEST, _LONGEST = 1024, 8192
_PIECES = (8192, 4096, 2048, 1024)
_GATHER_TILE = 16


class Partial(NamedTuple):
    result: Tensor  # [query, head, dim]
    log_total: Tensor  # [head, query]


class Bar(NamedTuple):
    """What a chunk must clear before cuDNN saves more than its launches, copies and padding cost."""

    work: float  # multiplications in a layer
    padding: float  # padded work over useful work


ANY_CHUNK = Bar(0, math.inf)


def bar_for(cache_dtype: torch.dtype) -> Bar:
    # The paged kernel widens fp8 once for each block of queries, and the gather only once.
    return Bar(5e10, 1.6) if cache_dtype == torch.float8_e4m3fn else Bar(2e11, 1.12)


def _square_side(keys: int) -> int:
    return ceil_div(keys, 512) * 512


def _query_rows(length: int) -> int:
    return ceil_div(length, 1024) * 1024


def _pieces(keys: int) -> Iterator[tuple[int, int]]:
    start = 0
    for size in _PIECES:
        while keys - start >= size:
            yield start, size
            start += size


def _pairs(chunk: Chunk) -> float:
    return chunk.length * (chunk.position + chunk.length / 2)


def _work(chunk: Chunk, attention: Attention) -> float:
    return 2 * _pairs(chunk) * attention.heads * attention.head_dim


def _pays(chunk: Chunk, attention: Attention, bar: Bar) -> bool:
    lead = chunk.position % _GRAIN
    square = _square_side(lead + chunk.length) ** 2 / 2
    padded_pairs = square + _query_rows(chunk.length) * (chunk.position - lead)
    return _work(chunk, attention) >= bar.work and padded_pairs <= bar.padding * _pairs(chunk)


def can_pay(limits: KernelLimits, attention: Attention, bar: Bar) -> bool:
    """False if even the largest chunk after the longest context is too little work."""
    longest = min(_LONGEST, limits.max_tokens, limits.context_length)
    return _work(Chunk(0, longest, 0, limits.context_length - longest), attention) >= bar.work


def divide(chunks: list[Chunk], attention: Attention, bar: Bar) -> tuple[list[Chunk], list[Chunk]]:
    """The chunks for cuDNN, none longer than its longest shape, and the rest."""
    long: list[Chunk] = []
    rest: list[Chunk] = []
    for whole in chunks:
        for done in range(0, whole.length, _LONGEST):
            length = min(_LONGEST, whole.length - done)
            chunk = Chunk(whole.offset + done, length, whole.slot, whole.position + done)
            (long if length >= _SHORTEST and _pays(chunk, attention, bar) else rest).append(chunk)
    return long, rest


def shapes(limits: KernelLimits) -> set[tuple[int, int, bool]]:
    """Every (queries, keys, causal) that `attend_long` can ask of cuDNN."""
    longest = min(_LONGEST, limits.max_tokens, limits.context_length)
    if longest < _SHORTEST:
        return set()
    sides = range(_SHORTEST, min(longest + _GRAIN - 1, limits.context_length) + 1)
    squares = {(side, side, True) for side in map(_square_side, sides)}
    return squares | {
        (_query_rows(length), keys, False)
        for keys in _PIECES
        for length in range(_SHORTEST, min(longest, limits.context_length - keys) + 1)
    }


@triton.jit(do_not_specialize=["pages", "start", "end"])
def _gather_kernel(
    cache, pages, keys, values, start, end, TILE: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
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


def padded_queries(gpu: Gpu, qkv: Tensor, attention: Attention, chunk: Chunk) -> Tensor:
    """A chunk's rotated queries, between surplus rows that hold anything."""
    lead = chunk.position % _GRAIN
    rows = max(_square_side(lead + chunk.length), lead + _query_rows(chunk.length))
    queries = qkv.new_empty((rows, attention.heads, attention.head_dim))
    rotate_queries(
        gpu, qkv[chunk.offset : chunk.offset + chunk.length], attention, chunk.position, queries[lead:]
    )
    return queries


def attend_long(
    gpu: Gpu,
    queries: Tensor,
    attention: Attention,
    cache: Tensor,
    pages: Tensor,
    chunk: Chunk,
    out: Tensor | None,
) -> Tensor:
    """One chunk's result [token, head, dim], in `out` if given. Its KV must already be in the pool."""
    lead = chunk.position % _GRAIN
    cut = chunk.position - lead
    side, rows = _square_side(lead + chunk.length), _query_rows(chunk.length)

    def piece(rotated: Tensor, start: int, size: int, causal: bool) -> Partial:
        kv = queries.new_empty((2, size, attention.kv_heads, attention.head_dim))
        _gather(gpu, attention, cache, pages, start, chunk.position + chunk.length, kv)
        return dense_attention(rotated, kv, causal)

    square = piece(queries[:side], cut, side, causal=True)
    merged = Partial(square.result[lead : lead + chunk.length], square.log_total[:, lead:])
    if cut == 0:
        return merged.result if out is None else out.copy_(merged.result)
    if out is None:
        out = queries.new_empty(merged.result.shape)
    for start, size in _pieces(cut):
        merged = _merge(merged, piece(queries[lead : lead + rows], start, size, causal=False), out)
    return out


def warm_up(gpu: Gpu, limits: KernelLimits, attention: Attention, cache: Tensor, dtype: torch.dtype) -> None:
    """Plans every shape. cuDNN's plans belong to the calling thread."""
    needed = shapes(limits)
    if not needed:
        return
    longest = max(max(rows, keys) for rows, keys, _ in needed)
    queries = cache.new_zeros((longest, attention.heads, attention.head_dim), dtype=dtype)
    pages = cache.new_zeros(1, dtype=torch.int32)
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
    rotate_queries(gpu, queries.new_zeros((1, width)), attention, 0, queries)
    for rows, keys, causal in sorted(needed):
        kv = queries.new_empty((2, keys, attention.kv_heads, attention.head_dim))
        _gather(gpu, attention, cache, pages, 0, 0, kv)
        partial = dense_attention(queries[:rows], kv, causal)
        _merge(partial, partial, queries[:rows])

"""Pieces that the attention kernels share: page addresses, RoPE, and online softmax.

Triton's tensors have sizes that are powers of two. So a head of another size is padded with zeros in
registers, and never in memory.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import prefetch
from pdserve.kernels.interface import Attention, Norm

# The running maximum before any key. It is finite so that a wholly masked tile gives weights of 0, not NaN.
MIN_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


def cache_sizes(attention: Attention, cache: Tensor) -> dict[str, int]:
    """The compile-time sizes that every kernel on the paged KV cache takes."""
    return {
        "KV_HEADS": attention.kv_heads,
        "DIM": attention.head_dim,
        "PAGE": cache.shape[3],
        "PAGE_STRIDE": cache.stride(0),
    }


def score_scale(attention: Attention) -> float:
    """The softmax scale times log2(e), because the kernels use exp2."""
    return math.log2(math.e) * attention.softmax_scale


def score_cap(attention: Attention) -> float | None:
    """The soft cap in units of unscaled scores."""
    return attention.soft_cap / attention.softmax_scale if attention.soft_cap else None


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@triton.jit
def head_lanes(DIM: tl.constexpr):
    """A head's dimensions, and any padding after them."""
    return tl.arange(0, triton.next_power_of_2(DIM))


@triton.jit
def unpadded(mask, lanes, DIM: tl.constexpr):
    """`mask`, without the padding among a head's `lanes`."""
    if triton.next_power_of_2(DIM) != DIM:
        return (lanes < DIM) & mask
    else:
        return mask


@triton.jit
def key_address(
    cache, pages, kv_head, position, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr
):
    """Where a position's key starts, given its sequence's pages. Its value is PAGE * DIM further on."""
    page = tl.load(pages + position // PAGE).to(tl.int64)
    return cache + page * PAGE_STRIDE + (kv_head * 2 * PAGE + position % PAGE) * DIM


@triton.jit
def load_tile(
    cache, pages, kv_head, start, end,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TILE: tl.constexpr, oldest=None,
):  # fmt: skip
    """Keys and values of TILE positions from `start`, a multiple of TILE; zeros from `end` on.

    `oldest` is the first position in a window. The pages before its own may hold anything, and are not read.
    """
    step = tl.arange(0, TILE)
    inside = start + step < end
    if TILE <= PAGE:
        rows = key_address(cache, pages, kv_head, start, DIM, PAGE, PAGE_STRIDE) + step * DIM
    else:
        position = tl.minimum(start + step, end - 1)
        if oldest is not None:
            position = tl.maximum(position, oldest)
        rows = key_address(cache, pages, kv_head, position, DIM, PAGE, PAGE_STRIDE)
    keys = rows[:, None] + head_lanes(DIM)[None, :]
    mask = unpadded(inside[:, None], head_lanes(DIM)[None, :], DIM)
    return tl.load(keys, mask=mask, other=0.0), tl.load(keys + PAGE * DIM, mask=mask, other=0.0)


@triton.jit
def prefetch_kv(
    cache, pages, kv_head, start, end,
    DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    """The keys and values of up to COUNT positions from `start`."""
    LINE: tl.constexpr = 1024 // cache.dtype.element_ty.primitive_bitwidth
    element = tl.arange(0, COUNT * triton.next_power_of_2(DIM) // LINE) * LINE
    position = tl.maximum(tl.minimum(start + element // DIM, end - 1), start)
    keys = key_address(cache, pages, kv_head, position, DIM, PAGE, PAGE_STRIDE) + element % DIM
    prefetch(keys)
    prefetch(keys + PAGE * DIM)


@triton.jit
def load_rotated(heads, mask, norm_w, eps, cos_sin, DIM: tl.constexpr):
    """Loads the heads that start at `heads` [n, 1], applies their norm if any, and rotates them."""
    if triton.next_power_of_2(DIM) == DIM:
        return _rotate_halves(heads, mask, norm_w, eps, cos_sin, DIM)
    else:
        return _rotate_padded(heads, mask, norm_w, eps, cos_sin, DIM)


@triton.jit
def _rotate_halves(heads, mask, norm_w, eps, cos_sin, DIM: tl.constexpr):
    HALF: tl.constexpr = DIM // 2
    dim = tl.arange(0, HALF)[None, :]
    low = tl.load(heads + dim, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(heads + HALF + dim, mask=mask, other=0.0).to(tl.float32)
    cos, sin = tl.load(cos_sin + dim), tl.load(cos_sin + HALF + dim)
    if norm_w is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= inverse * tl.load(norm_w + dim).to(tl.float32)
        high *= inverse * tl.load(norm_w + HALF + dim).to(tl.float32)
    halves = tl.join(low * cos - high * sin, high * cos + low * sin)
    return tl.reshape(tl.permute(halves, 0, 2, 1), [heads.shape[0], DIM])


@triton.jit
def _rotate_padded(heads, mask, norm_w, eps, cos_sin, DIM: tl.constexpr):
    """Padded halves cannot be joined, so each dimension loads the other one of its pair as well."""
    HALF: tl.constexpr = DIM // 2
    dim = head_lanes(DIM)[None, :]
    inside, is_low = dim < DIM, dim < HALF
    other, pair = tl.where(is_low, dim + HALF, dim - HALF), tl.where(is_low, dim, dim - HALF)
    own = tl.load(heads + dim, mask=inside & mask, other=0.0).to(tl.float32)
    partner = tl.load(heads + other, mask=inside & mask, other=0.0).to(tl.float32)
    cos = tl.load(cos_sin + pair, mask=inside, other=0.0)
    sin = tl.load(cos_sin + HALF + pair, mask=inside, other=0.0)
    if norm_w is not None:
        inverse = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own *= inverse * tl.load(norm_w + dim, mask=inside, other=0.0).to(tl.float32)
        partner *= inverse * tl.load(norm_w + other, mask=inside, other=0.0).to(tl.float32)
    return own * cos + tl.where(is_low, -partner, partner) * sin


@triton.jit
def normalize_values(v, EPS: tl.constexpr, DIM: tl.constexpr):
    """An RMS norm of each row with no weight, or the values themselves if EPS is None."""
    if EPS is not None:
        v *= tl.rsqrt(tl.sum(v * v, 1) / DIM + EPS)[:, None]
    return v


@triton.jit
def is_last_to_arrive(arrivals, splits):
    """Marks this split as done. The last of `splits` programs sees all their stores, and resets the count."""
    tl.debug_barrier()  # every thread's stores must precede the one atomic
    last = tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1
    tl.store(arrivals, 0, mask=last)
    return last


@triton.jit
def zero_or_nan(x):
    """0 where `x` is finite, and NaN elsewhere."""
    return 0.0 * x


@triton.jit
def to_cache(x, dtype: tl.constexpr):
    """Casts float32 to the cache's dtype. NaN becomes 0, and large values saturate."""
    largest = 3.3895313892515355e38  # of bfloat16
    if dtype == tl.float8e4nv:
        largest = 448.0
    elif dtype == tl.float16:
        largest = 65504.0
    return tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -largest), largest).to(dtype)


@triton.jit
def cast_query(q, dtype: tl.constexpr, cache_dtype: tl.constexpr):
    """Casts float32 queries for tl.dot: to float16 with an fp8 cache, which converts to it cheaply."""
    if cache_dtype == tl.float8e4nv and dtype != tl.float32:
        return (tl.minimum(tl.maximum(q, -65504.0), 65504.0) + zero_or_nan(q)).to(tl.float16)
    else:
        return q.to(dtype)


@triton.jit
def cap_scores(scores, CAP: tl.constexpr):
    """CAP * tanh(scores / CAP), or the scores themselves if there is no cap."""
    if CAP is not None:
        scores = CAP * (2.0 * tl.sigmoid(scores * (2.0 / CAP)) - 1.0) + zero_or_nan(scores)
    return scores


@triton.jit
def add_sinks(acc, row_max, row_sum, sinks, split):
    """Adds each row's sink to an online softmax, as a score with no value. Only split 0 counts it."""
    score = tl.where(split == 0, sinks * _LOG2_E, float("-inf"))
    new_max = tl.maximum(row_max, score)
    alpha = tl.exp2(row_max - new_max)
    return acc * alpha[:, None], new_max, row_sum * alpha + tl.exp2(score - new_max)


@triton.jit
def softmax_step(acc, row_max, row_sum, scores, values, SCALE: tl.constexpr):
    """Adds one tile of unscaled scores and its values to an online softmax."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    alpha = tl.exp2(row_max - new_max)
    row_sum = row_sum * alpha + tl.sum(weights, 1)
    acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
    return acc, new_max, row_sum

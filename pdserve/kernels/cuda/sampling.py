"""Sampling with no sort, in two launches.

The first scans the vocabulary in blocks for the Gumbel maximum with no cuts applied. The second checks
that winner against the cuts, and if it fails draws again, with the same noise, among strictly larger
logits. The maximum over a superset that lies in the kept set is the kept set's maximum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.interface import SamplingTable

_LARGEST = tl.constexpr(3e38)
_BLOCK = 8192
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}  # once widened to float32


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def noise_keys(seed, position):
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first = _mix(_mix(_mix(low + 0x9E3779B9) ^ high) + position.to(tl.uint32))
    return first, _mix(_mix(first ^ low) + high + 0x7F4A7C15)


@triton.jit
def noise_bits(first, second, token):
    """The same words as reference/noise.py."""
    return _mix(_mix(token.to(tl.uint32) + first) ^ second)


@triton.jit
def _gumbel(first, second, token):
    uniform = ((noise_bits(first, second, token) >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608.0)
    return -0.6931471805599453 * tl.log2(-tl.log(uniform))


@triton.jit
def _load_logits(row, token, VOCAB: tl.constexpr):
    """A NaN becomes +inf, so that the row's maximum shows it with no further pass."""
    logit = tl.load(row + token, mask=token < VOCAB, other=float("-inf")).to(tl.float32)
    return tl.where(logit == logit, logit, float("inf"))


@triton.jit
def _best(score, token, VOCAB: tl.constexpr):
    """The highest score, and the lowest token that has it."""
    highest = tl.max(score)
    return highest, tl.min(tl.where(score == highest, tl.minimum(token, VOCAB - 1), VOCAB - 1))


@triton.jit(do_not_specialize=["slots", "positions", "temperatures", "seeds"])
def _scan_kernel(
    logits, stride, slots, positions, temperatures, seeds, peaks, scores, winners,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1)
    await_inputs(OVERLAP)
    token = block * BLOCK + tl.arange(0, BLOCK)
    logit = _load_logits(logits + row.to(tl.int64) * stride, token, VOCAB)
    slot = tl.load(slots + row)
    temperature = tl.load(temperatures + slot)
    peak, winner = _best(logit, token, VOCAB)
    peak = tl.maximum(peak, -_LARGEST)
    score = 0.0
    if temperature > 0:
        first, second = noise_keys(tl.load(seeds + slot), tl.load(positions + row))
        scaled = (logit - peak) * (1.0 / tl.maximum(temperature, 1e-30))
        score, winner = _best(scaled + _gumbel(first, second, token), token, VOCAB)
    at = row * tl.num_programs(0) + block
    tl.store(peaks + at, peak)
    tl.store(scores + at, score)
    tl.store(winners + at, winner)


@triton.jit
def _from_ordered(key):
    """The float32 whose rank among all bit patterns is `key`."""
    return tl.where(key >> 31 == 1, key ^ 0x80000000, key ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _kth_largest(row, k, VOCAB: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """A bound that keeps the k largest logits and their equals, found two bits a pass."""
    key = tl.full([], 0, tl.uint32)
    for done in range(0, BITS, 2):
        unit = (tl.full([], 1, tl.uint32) << (30 - done)).to(tl.uint32)
        low, middle, high = (
            _from_ordered(key + unit),
            _from_ordered(key + 2 * unit),
            _from_ordered(key + 3 * unit),
        )
        counts = tl.zeros([BLOCK], tl.int32)  # three of ten bits each
        for base in range(0, VOCAB, BLOCK):
            logit = _load_logits(row, base + tl.arange(0, BLOCK), VOCAB)
            counts += tl.where(logit >= low, 1, 0) + tl.where(logit >= middle, 1 << 10, 0)
            counts += tl.where(logit >= high, 1 << 20, 0)
        digit = tl.where(tl.sum(counts & 1023) >= k, 1, 0)
        digit = tl.where(tl.sum((counts >> 10) & 1023) >= k, 2, digit)
        digit = tl.where(tl.sum(counts >> 20) >= k, 3, digit)
        key += digit.to(tl.uint32) * unit
    bound = _from_ordered(key)
    return tl.where(bound == bound, bound, float("-inf"))


@triton.jit
def _draw(row, peak, inverse, first, second, floor, rejected, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The Gumbel maximum among logits of at least `floor` that exceed `rejected`."""
    best, winner = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for base in range(0, VOCAB, BLOCK):
        token = base + tl.arange(0, BLOCK)
        logit = _load_logits(row, token, VOCAB)
        score = (logit - peak) * inverse + _gumbel(first, second, token)
        better = (logit >= floor) & (logit > rejected) & (score > best)
        best, winner = tl.where(better, score, best), tl.where(better, token, winner)
    return _best(best, winner, VOCAB)[1]


@triton.jit
def _in_nucleus(row, peak, inverse, candidate, cut, top_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    above, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for base in range(0, VOCAB, BLOCK):
        logit = _load_logits(row, base + tl.arange(0, BLOCK), VOCAB)
        mass = tl.exp((logit - peak) * inverse)
        above += tl.where(logit > candidate, mass, 0.0)
        total += tl.where(logit >= cut, mass, 0.0)
    return tl.sum(above) < top_p * tl.sum(total)


@triton.jit(do_not_specialize=["slots", "positions", "temperatures", "top_ks", "top_ps", "min_ps", "seeds"])
def _choose_kernel(
    logits, stride, slots, positions, temperatures, top_ks, top_ps, min_ps, seeds, peaks, scores, winners,
    out, VOCAB: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    index = tl.program_id(0)
    slot = tl.load(slots + index)
    temperature = tl.load(temperatures + slot)
    await_inputs(OVERLAP)
    at = index * BLOCKS + tl.minimum(tl.arange(0, LANES), BLOCKS - 1)
    block_peaks, block_winners = tl.load(peaks + at), tl.load(winners + at)
    peak, token = _best(block_peaks, block_winners, VOCAB)
    is_finite = tl.abs(peak) < _LARGEST
    if (temperature > 0) & is_finite:
        row = logits + index.to(tl.int64) * stride
        inverse = 1.0 / tl.maximum(temperature, 1e-30)
        top_k, top_p, min_p = tl.load(top_ks + slot), tl.load(top_ps + slot), tl.load(min_ps + slot)
        first, second = noise_keys(tl.load(seeds + slot), tl.load(positions + index))
        token = _best((block_peaks - peak) * inverse + tl.load(scores + at), block_winners, VOCAB)[1]
        cut = tl.full([], float("-inf"), tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            cut = _kth_largest(row, top_k, VOCAB, BITS, BLOCK)
        floor = cut
        if min_p > 0:
            floor = tl.maximum(cut, tl.minimum(peak + temperature * tl.log(min_p), peak))
        candidate = _load_logits(row, token, VOCAB)
        # This ends, because the candidate rises each round and the largest logit is always kept.
        open_ = candidate < peak
        while open_:
            kept = candidate >= floor
            if kept & (top_p < 1):
                kept = _in_nucleus(row, peak, inverse, candidate, cut, top_p, VOCAB, BLOCK)
            open_ = ~kept
            if open_:
                token = _draw(row, peak, inverse, first, second, floor, candidate, VOCAB, BLOCK)
                drawn = _load_logits(row, token, VOCAB)
                open_ = (drawn > candidate) & (drawn < peak)
                candidate = drawn
    tl.store(out + index, token)
    tl.store(out + tl.num_programs(0) + index, tl.where(is_finite, 0, 1))


def sample(gpu: Gpu, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
    rows, vocab = logits.shape
    block = min(_BLOCK, power_of_two(vocab))
    blocks = ceil_div(vocab, block)
    peaks, scores = (logits.new_empty((rows, blocks), dtype=torch.float32) for _ in range(2))
    winners, out = (logits.new_empty(shape, dtype=torch.int32) for shape in [(rows, blocks), (2, rows)])
    if rows == 0:
        return out
    shared = (logits, logits.stride(0), slots.contiguous(), positions.contiguous(), table.temperature)
    _scan_kernel[(blocks, rows)](
        *shared, table.seed, peaks, scores, winners, vocab, block, num_warps=8, **gpu.overlap
    )
    _choose_kernel[(rows,)](
        *shared, table.top_k, table.top_p, table.min_p, table.seed, peaks, scores, winners, out,
        vocab, _SIGNIFICANT_BITS[logits.dtype], block, power_of_two(blocks), num_warps=16, **gpu.overlap,
    )  # fmt: skip
    return out

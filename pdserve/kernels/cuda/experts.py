"""A mixture of experts in four launches, with no sort and no shape that depends on the routing.

Routing appends each (token, choice) *pair* to its expert's list. A program of the grouped product finds
its expert and rows from the lists' lengths, so the same launch is right for any routing inside a graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import LARGE_SHARED_MEMORY, Gpu, await_inputs, ceil_div, power_of_two
from pdserve.kernels.cuda.rowwise import silu_mul
from pdserve.kernels.interface import Experts, Linear


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the mean number of rows that an expert gets. Below the last, reading the weights is the limit.
TILES = ((16, Tile(16, 64, 256, 4, 3)), (48, Tile(64, 256, 64, 4, 3)), (1 << 30, Tile(128, 256, 64, 8, 4)))
MODEST_TILE = Tile(16, 64, 64, 4, 2)  # for float32, and for cards with less shared memory


class Choices(NamedTuple):
    weights: Tensor  # [pair] float32; 0 where the expert is not held here
    counts: Tensor  # [held expert]
    members: Tensor  # [held expert, token]: the first `counts` of each row are its pairs


@triton.jit
def _best_groups(
    merit, lane, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST_TWO: tl.constexpr
):
    """`merit` with the experts outside the best KEPT groups ruled out."""
    group = lane // SIZE
    worth = tl.full(merit.shape, float("-inf"), tl.float32)
    for index in range(GROUPS):
        members = tl.where(group == index, merit, float("-inf"))
        value, best = tl.max(members, 0, return_indices=True)
        if BEST_TWO:
            value += tl.max(tl.where(lane == best, float("-inf"), members), 0)
        worth = tl.where(group == index, value, worth)
    kept = lane < 0
    for _ in range(KEPT):
        kept |= group == tl.argmax(tl.where(kept, float("-inf"), worth), 0) // SIZE
    return tl.where(kept, merit, float("-inf"))


@triton.jit(do_not_specialize=["tokens", "first"])
def _route_kernel(
    logits, bias, weights, counts, members, tokens, first, scale,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, NORMALISE: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0), tl.arange(0, BLOCK)
    real = lane < EXPERTS
    row = tl.load(logits + token * EXPERTS + lane, mask=real, other=float("-inf"))
    if bias is None:
        scores = tl.exp(row - tl.max(row, 0))
        scores /= tl.sum(scores, 0)
        merit = scores
    else:
        scores = tl.sigmoid(row)
        merit = scores + tl.load(bias + lane, mask=real, other=0.0)
    # A NaN ranks first and becomes the expert's weight, so it reaches the output. Choices stay distinct.
    scores = tl.where(merit == merit, scores, merit)
    merit = tl.where(real, tl.where(merit == merit, merit, float("inf")), float("-inf"))
    if TOP_GROUPS < GROUPS:
        merit = _best_groups(merit, lane, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, bias is not None)
    choice = tl.full([BLOCK], -1, tl.int32)
    for rank in range(TOP_K):
        choice = tl.where(lane == tl.argmax(tl.where(choice < 0, merit, float("-inf")), 0), rank, choice)
    chosen = choice >= 0
    if NORMALISE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 0) + 1e-20
    pair, expert = token * TOP_K + choice, lane - first
    ours = chosen & (expert >= 0) & (expert < HELD)
    tl.store(weights + pair, tl.where(ours, scores * scale, 0.0), mask=chosen)
    place = tl.atomic_add(counts + expert, 1, mask=ours, sem="relaxed")
    tl.store(members + expert * tokens + place, pair, mask=ours)


@triton.jit
def _product(
    x, weight, scale, out, pairs, remaining, expert, across,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    real = tl.arange(0, ROWS) < remaining
    pair = tl.load(pairs + tl.arange(0, ROWS), mask=real, other=0).to(tl.int64)
    column, depth = across * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    line = expert.to(tl.int64) * HEIGHT + column % HEIGHT
    inputs = x + (pair // PAIRS_A_ROW)[:, None] * WIDTH + depth
    weights = weight + line[:, None] * WIDTH + depth
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a, b = tl.load(inputs + done), tl.load(weights + done)
        else:
            a = tl.load(inputs + done, mask=done + depth < WIDTH, other=0.0)
            b = tl.load(weights + done, mask=done + depth < WIDTH, other=0.0)
        total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
    if scale is not None:
        total *= tl.load(scale + line)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, [ROWS, COLUMNS // 2, 2]))
        half = across * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inside = real[:, None] & (half < HEIGHT // 2)
        tl.store(out + pair[:, None] * (HEIGHT // 2) + half, silu_mul(gate, up), mask=inside)
    else:
        tl.store(
            out + pair[:, None] * HEIGHT + column[None, :], total, mask=real[:, None] & (column < HEIGHT)
        )


@triton.jit(do_not_specialize=["tokens"])
def _grouped_kernel(
    x, weight, scale, out, counts, members, tokens,
    HELD: tl.constexpr, HELD_BLOCK: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out[pair] = x[pair // PAIRS_A_ROW] times its expert's weight."""
    ACROSS: tl.constexpr = (HEIGHT + COLUMNS - 1) // COLUMNS
    tile, across = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    await_inputs(OVERLAP)
    lane = tl.arange(0, HELD_BLOCK)
    lengths = tl.load(counts + lane, mask=lane < HELD, other=0)
    tiles = tl.cdiv(lengths, ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= HELD:
        return
    done = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
    remaining, pairs = (
        tl.sum(tl.where(lane == expert, lengths, 0), 0) - done,
        members + expert * tokens + done,
    )
    # An expert's last tile is half empty on average, which matters once arithmetic is the limit.
    if ROWS > 64 and remaining <= ROWS // 2:
        _product(
            x, weight, scale, out, pairs, remaining, expert, across,
            HEIGHT, WIDTH, PAIRS_A_ROW, GATED, ROWS // 2, COLUMNS, DEPTH,
        )  # fmt: skip
    else:
        _product(
            x, weight, scale, out, pairs, remaining, expert, across,
            HEIGHT, WIDTH, PAIRS_A_ROW, GATED, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip


@triton.jit
def _combine_kernel(
    results, weights, residual,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    inside = column < WIDTH
    total = tl.load(residual + token * WIDTH + column, mask=inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(weights + pair)
        result = tl.load(results + pair * WIDTH + column, mask=inside)
        total += tl.where(weight != 0, weight * result, 0.0)  # another rank's pair was never written
    tl.store(residual + token * WIDTH + column, total, mask=inside)


def route(x: Tensor, experts: Experts) -> Choices:
    routing, tokens, held = experts.routing, x.shape[0], len(experts.held)
    if x.is_cuda and x.dtype != torch.float32:
        logits = torch.mm(x, experts.router.t(), out_dtype=torch.float32)
    else:
        logits = x.float() @ experts.router.float().t()
    choices = Choices(
        logits.new_empty(tokens * routing.top_k),
        x.new_zeros(held, dtype=torch.int32),
        x.new_empty((held, tokens), dtype=torch.int32),
    )
    _route_kernel[(tokens,)](
        logits, experts.bias, *choices, tokens, experts.held.start, routing.scale,
        routing.experts, power_of_two(routing.experts), held, routing.top_k,
        routing.groups, routing.top_groups, routing.normalise, num_warps=1,
    )  # fmt: skip
    return choices


def _grouped(gpu: Gpu, x: Tensor, linear: Linear, choices: Choices, tile: Tile, gated: bool) -> Tensor:
    (held, height, width), pairs = linear.weight.shape, choices.weights.shape[0]
    out = x.new_empty((pairs, height // 2 if gated else height))
    tiles = min(pairs, held + pairs // tile.rows)
    _grouped_kernel[(tiles * ceil_div(height, tile.columns),)](
        x, linear.weight, linear.scale, out, choices.counts, choices.members, choices.members.shape[1],
        held, power_of_two(held), height, width, pairs // x.shape[0], gated, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **gpu.overlap,
    )  # fmt: skip
    return out


def add_experts(gpu: Gpu, x: Tensor, experts: Experts, residual: Tensor, tile: Tile) -> None:
    choices = route(x, experts)
    activated = _grouped(gpu, x, experts.gate_up, choices, tile, gated=True)
    results = _grouped(gpu, activated, experts.down, choices, tile, gated=False)
    tokens, width = residual.shape
    _combine_kernel[(tokens, ceil_div(width, 1024))](
        results, choices.weights, residual, width, experts.routing.top_k, 1024, **gpu.overlap
    )


class ExpertLayers:
    """The first use of a layer's shape compiles its kernels for every number of tokens."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._compiled: set[tuple[object, ...]] = set()

    def add(self, x: Tensor, experts: Experts, residual: Tensor) -> None:
        roomy = x.dtype != torch.float32 and self._gpu.shared_memory >= LARGE_SHARED_MEMORY
        tiles = TILES if roomy else ((1 << 30, MODEST_TILE),)
        if (key := (x.dtype, experts.gate_up.weight.shape)) not in self._compiled:
            self._compiled.add(key)
            for _, tile in tiles:
                add_experts(self._gpu, x[:1], experts, torch.zeros_like(x[:1]), tile)
        mean_rows = x.shape[0] * experts.routing.top_k / experts.routing.experts
        add_experts(self._gpu, x, experts, residual, next(tile for most, tile in tiles if mean_rows <= most))

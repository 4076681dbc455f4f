"""Between `nixl_ep`'s layout, in which each slot has a long and mostly empty run of rows, and dense pairs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import ceil_div, power_of_two
from pdserve.kernels.dispatch import SCALE_GROUP, SlotRuns

_GROUP = tl.constexpr(SCALE_GROUP)
PROGRAMS = 1024  # of all slots together; each takes its slot's rows in turn


@triton.jit
def _first_pair(counts, slot, SLOTS: tl.constexpr):
    earlier = tl.arange(0, SLOTS)
    return tl.sum(tl.load(counts + earlier, mask=earlier < slot, other=0), 0)


@triton.jit
def _gather_kernel(
    values, scales, counts, x, x_scale, members, used, row_stride, span_stride,
    RUN: tl.constexpr, WIDTH: tl.constexpr, SPANS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """fp8 values stay so if there is an `x_scale`."""
    GROUPS: tl.constexpr = (WIDTH + _GROUP - 1) // _GROUP
    slot, span = tl.program_id(1).to(tl.int64), tl.arange(0, SPANS)
    column = span[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    first, count = _first_pair(counts, slot, SLOTS), tl.load(counts + slot)
    if slot == tl.num_programs(1) - 1 and tl.program_id(0) == 0:
        tl.store(used, first + count)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        pair = (first + row).to(tl.int64)
        tl.store(members + slot * RUN + row, pair)
        own = tl.load(values + (slot * RUN + row) * WIDTH + column, mask=column < WIDTH, other=0.0)
        if scales is not None:
            place = slot * RUN * GROUPS + row * row_stride + span * span_stride
            factors = tl.load(scales + place, mask=span < GROUPS, other=0.0)
            if x_scale is not None:
                tl.store(x_scale + pair * GROUPS + span, factors, mask=span < GROUPS)
                tl.store(x + pair * WIDTH + column, own, mask=column < WIDTH)
            else:
                tl.store(
                    x + pair * WIDTH + column, own.to(tl.float32) * factors[:, None], mask=column < WIDTH
                )
        else:
            tl.store(x + pair * WIDTH + column, own, mask=column < WIDTH)


@triton.jit
def _scatter_kernel(
    results, counts, out, RUN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr
):
    slot, column = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    first = _first_pair(counts, slot, SLOTS)
    for row in range(tl.program_id(0), tl.load(counts + slot), tl.num_programs(0)):
        result = tl.load(results + (first + row).to(tl.int64) * WIDTH + column, mask=column < WIDTH)
        tl.store(out + (slot * RUN + row) * WIDTH + column, result, mask=column < WIDTH)


def _grid(runs: SlotRuns) -> tuple[int, int]:
    slots, run, _ = runs.values.shape
    return min(run, ceil_div(PROGRAMS, slots)), slots


def gather_runs(runs: SlotRuns, x: Tensor, x_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Fills the first rows of `x`. Returns each slot's list of them, and their number."""
    slots, run, width = runs.values.shape
    members, used = runs.counts.new_empty((slots, run)), runs.counts.new_empty(1)
    strides = (0, 0) if runs.scales is None else runs.scales.stride()[1:]
    _gather_kernel[_grid(runs)](
        *runs, x, x_scale, members, used, *strides,
        run, width, power_of_two(ceil_div(width, SCALE_GROUP)), power_of_two(slots),
    )  # fmt: skip
    return members, used


def scatter_runs(runs: SlotRuns, results: Tensor) -> Tensor:
    (slots, run, width), out = runs.values.shape, torch.empty_like(runs.values, dtype=results.dtype)
    _scatter_kernel[_grid(runs)](
        results, runs.counts, out, run, width, power_of_two(width), power_of_two(slots)
    )
    return out

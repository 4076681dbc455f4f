"""The kernels around an all-to-all, against their reference and against experts computed in one place."""

from dataclasses import replace

import pytest
import torch

from pdserve.kernels.dispatch import RowFormat, Senders, SlotRuns, SlotTable, Spread
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.kernels.routing import Routing
from tests.kernels.cases import DEVICE, FP8, TOLERANCE, ints, kernels, on_gpu, randn, worst_row_error
from tests.kernels.test_experts import BIASED, both_forms
from tests.kernels.test_packed import make_experts


def exchange(backend, x, experts, spread, form, capacity, is_padding):
    """One rank's tokens through every rank's slots. The last slots have copies of the first experts."""
    ops, count = backend.dispatch, experts.routing.experts
    placed = torch.arange(spread.groups * spread.group_slots, device=DEVICE) % count
    slots = ints([[expert, expert + count] for expert in range(count)])
    table = SlotTable(slots, placed.bincount().int(), placed.new_zeros(count))
    routes = ops.route(ops.choose(x, experts), is_padding, table, spread, Senders(0, 1, 1))
    rows, pairs = routes.counts.t().tolist()
    runs = [capacity] * spread.ranks if capacity else rows
    starts = ints(runs).cumsum(0).int() - ints(runs)
    sent = x.new_zeros((sum(runs), form.nbytes), dtype=torch.uint8)  # a stale row would name slot 0
    ops.pack(x, routes, spread, starts, capacity, form, sent)
    replies, out = x.new_full((len(sent), form.width), torch.nan), torch.zeros_like(x)
    for rank, (received, reply) in enumerate(zip(sent.split(runs), replies.split(runs), strict=True)):
        own = placed.view(spread.groups, -1)[rank]
        gate_up, down = (each.map(lambda t, own=own: t[own]) for each in (experts.gate_up, experts.down))
        there = replace(experts, local=range(len(own)), gate_up=gate_up, down=down)
        if pairs[rank]:
            ops.compute(received, form, there, pairs[rank], pairs[rank], reply)
    assert int(replies.isfinite().all(1).sum()) <= sum(rows)
    ops.combine(replies, routes, spread, starts, out)
    return out, table.load


@pytest.mark.parametrize(
    ("routing", "spread", "tokens", "hidden", "dtype", "is_fp8", "is_fixed"),
    [
        (BIASED, Spread(3, 1, 5), 7, 48, torch.float32, False, True),
        (BIASED, Spread(2, 1, 6), 5, 160, torch.float16, True, False),
        on_gpu(Routing(32, 8, True), Spread(9, 1, 4), 128, 2048, torch.bfloat16, True, True),
        on_gpu(Routing(32, 8, True), Spread(9, 1, 4), 1500, 448, torch.bfloat16, False, False),
    ],
    ids=str,
)
def test_dispatched_experts_equal_local_ones(routing, spread, tokens, hidden, dtype, is_fp8, is_fixed):
    torch.manual_seed(tokens)
    ours, theirs = both_forms(routing, range(routing.experts), hidden, 32, dtype, fp8=False)
    x, form = randn(tokens, hidden, dtype=dtype), RowFormat(hidden, dtype, is_fp8, routing.top_k)
    x[-2:], is_padding = torch.nan, torch.arange(tokens, device=DEVICE) == tokens - 1
    got, load = exchange(kernels(), x, ours, spread, form, tokens * is_fixed, is_padding)
    assert got[-2].isnan().all() and not got[-1].any()
    assert int(load.sum()) == (tokens - 1) * routing.top_k
    x, got, reference = x[:-2], got[:-2], ReferenceKernels()
    expected, _ = exchange(reference, x, theirs, spread, form, len(x) * is_fixed, is_padding[:-2])
    # Triton's interpreter rounds to fp8 in its own way.
    assert worst_row_error(got, expected) < (0.2 if is_fp8 and DEVICE.type == "cpu" else TOLERANCE[dtype])
    reference.experts_add(x, theirs, local := torch.zeros_like(x))
    assert worst_row_error(expected, local) < (0.1 if is_fp8 else TOLERANCE[dtype])


@pytest.mark.parametrize("is_fp8", [False, True])
def test_runs_that_are_sorted_by_slot(is_fp8):
    torch.manual_seed(0)
    ours, theirs = both_forms(BIASED, range(3), 256, 32, torch.float16, fp8=False)
    values, scales = (
        randn(3, 4, 256, dtype=FP8 if is_fp8 else torch.float16),
        randn(3, 2, 4, dtype=torch.float32),
    )
    runs = SlotRuns(values, scales.mT if is_fp8 else None, ints([2, 0, 4]))
    got = kernels().dispatch.compute_runs(runs, ours, 8, 4)
    expected = ReferenceKernels().dispatch.compute_runs(runs, theirs, 8, 4)
    is_used = torch.arange(4, device=DEVICE) < runs.counts[:, None]
    assert worst_row_error(got[is_used], expected[is_used]) < TOLERANCE[torch.float16]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["128 by 128", "mxfp4"])
def test_fp8_rows_reach_packed_experts(name):
    """On Hopper, experts in block fp8 take the rows and their scales as they arrive."""
    values, scales = randn(2, 300, 1024, dtype=FP8), randn(2, 8, 300, dtype=torch.float32).mT
    runs = SlotRuns(values, scales, ints([3, 290]))
    is_used = torch.arange(300, device=DEVICE) < runs.counts[:, None]
    ours, reference = kernels(), ReferenceKernels()
    experts, theirs = (
        replace(make_experts(backend, name, 1024, 256, torch.bfloat16), local=range(2))
        for backend in (ours, reference)
    )
    expected = reference.dispatch.compute_runs(runs, theirs, 400, 293)
    for usual in 2, 293:  # which chooses the tile
        got = ours.dispatch.compute_runs(runs, experts, 400, usual)
        assert worst_row_error(got[is_used], expected[is_used]) < 0.08

"""`DispatchKernels` on a GPU. Under a CUDA graph most rows are unused, and no kernel touches their values.

A rank computes its received rows as *pairs*, one for each slot that a row names, with the experts' kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.cuda.launch import Gpu, ceil_div, power_of_two
from pdserve.kernels.cuda.linear.operands import FP8_BLOCKS, Operand, empty_groups, quantized_groups
from pdserve.kernels.cuda.moe.experts import ExpertLayers
from pdserve.kernels.cuda.moe.router import Assignments, choose
from pdserve.kernels.cuda.moe.runs import gather_runs, scatter_runs
from pdserve.kernels.dispatch import SCALE_GROUP, RowFormat, Senders, SlotRuns, SlotTable, Spread, TokenRoutes
from pdserve.kernels.interface import Experts, Linear

_GROUP = tl.constexpr(SCALE_GROUP)
SUM_COLUMNS = 2048


@triton.jit(do_not_specialize=["first", "turn"])
def _route_kernel(
    ids, is_padding, table, copies, load, slots, places, counts, first, turn,
    STRIDE: tl.constexpr, COPIES: tl.constexpr, GROUP_SLOTS: tl.constexpr,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    token, choice = tl.program_id(0), tl.arange(0, CHOICES)
    pair, exists = token * TOP_K + choice, choice < TOP_K
    sender = tl.where(tl.load(is_padding + token), -1, token % STRIDE)
    is_sent = choice < tl.where(sender == first, TOP_K, 0)
    expert = tl.load(ids + pair, mask=is_sent, other=0)
    copy = (token // STRIDE + turn) % tl.load(copies + expert)
    slot = tl.load(table + expert * COPIES + copy, mask=is_sent, other=-1)
    if load is not None:
        tl.atomic_add(load + expert, 1, mask=is_sent, sem="relaxed")
    group = tl.where(is_sent, slot // GROUP_SLOTS, -1)
    same = group[:, None] == group[None, :]
    is_first = is_sent & (tl.sum((same & (choice[None, :] < choice[:, None])).to(tl.int32), 1) == 0)
    place = tl.atomic_add(counts + 2 * group, 1, mask=is_first, sem="relaxed")
    tl.atomic_add(counts + 2 * group + 1, tl.sum(same.to(tl.int32), 1), mask=is_first, sem="relaxed")
    tl.store(slots + pair, slot, mask=exists)
    tl.store(places + pair, tl.where(is_first, place, -1), mask=exists)


@triton.jit(do_not_specialize=["capacity"])
def _pack_kernel(
    x, slots, weights, places, counts, starts, values, integers, reals, capacity,
    RANKS: tl.constexpr, RANKS_BLOCK: tl.constexpr, GROUP_RANKS: tl.constexpr, GROUP_SLOTS: tl.constexpr,
    WIDTH: tl.constexpr, SPANS: tl.constexpr, ROW_VALUES: tl.constexpr, ROW_WORDS: tl.constexpr,
    SCALES_AT: tl.constexpr, SLOTS_AT: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """`values`, `integers` and `reals` are views of the same rows."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    exists, span = choice < TOP_K, tl.arange(0, SPANS)
    if token < capacity:
        rank = tl.arange(0, RANKS_BLOCK)
        is_unused = token >= tl.load(counts + 2 * (rank // GROUP_RANKS), mask=rank < RANKS, other=1 << 30)
        unused = (tl.load(starts + rank, mask=is_unused, other=0) + token) * ROW_WORDS + SLOTS_AT
        tl.store(integers + unused[:, None] + choice[None, :], -1, mask=is_unused[:, None] & exists[None, :])
    column = span[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    encoded = tl.load(x + token * WIDTH + column, mask=column < WIDTH, other=0.0)
    if SLOTS_AT > SCALES_AT:
        wide = encoded.to(tl.float32)
        # A maximum drops a NaN and the conversion may too, so the scale has to carry it.
        scales = tl.maximum(tl.max(tl.abs(wide), 1), 1e-12) / 448.0 + tl.sum(wide * 0.0, 1)
        encoded = (wide * (1.0 / scales)[:, None]).to(tl.float8e4nv)
    chosen = tl.load(slots + token * TOP_K + choice, mask=exists, other=-1)
    weight = tl.load(weights + token * TOP_K + choice, mask=exists)
    for index in range(TOP_K):
        place = tl.load(places + token * TOP_K + index)
        if place >= 0:
            group = tl.load(slots + token * TOP_K + index) // GROUP_SLOTS
            own = chosen - group * GROUP_SLOTS
            own = tl.where((own >= 0) & (own < GROUP_SLOTS), own, -1)
            for part in range(GROUP_RANKS):
                row = (tl.load(starts + group * GROUP_RANKS + part) + place).to(tl.int64)
                tl.store(values + row * ROW_VALUES + column, encoded, mask=column < WIDTH)
                if SLOTS_AT > SCALES_AT:
                    tl.store(reals + row * ROW_WORDS + SCALES_AT + span, scales, mask=span * _GROUP < WIDTH)
                tl.store(integers + row * ROW_WORDS + SLOTS_AT + choice, own, mask=exists)
                tl.store(reals + row * ROW_WORDS + SLOTS_AT + TOP_K + choice, weight, mask=exists)


@triton.jit
def _unpack_kernel(
    values, integers, reals, x, x_scale, counts, members, firsts,
    LOCAL: tl.constexpr, WIDTH: tl.constexpr, SPANS: tl.constexpr, ROW_VALUES: tl.constexpr,
    ROW_WORDS: tl.constexpr, SCALES_AT: tl.constexpr, SLOTS_AT: tl.constexpr,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """A row's pairs get consecutive rows of `x`, from `firsts[row]` on. `counts[LOCAL]` counts all pairs."""
    row, choice, span = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES), tl.arange(0, SPANS)
    slot = tl.load(integers + row * ROW_WORDS + SLOTS_AT + choice, mask=choice < TOP_K, other=-1)
    is_used = slot >= 0
    pairs = tl.sum(is_used.to(tl.int32), 0)
    if pairs == 0:
        return
    first = tl.atomic_add(counts + LOCAL, pairs, sem="relaxed")
    tl.store(firsts + row, first)
    place = tl.atomic_add(counts + slot, 1, mask=is_used, sem="relaxed")
    pair = first + tl.cumsum(is_used.to(tl.int32), 0) - 1
    tl.store(members + slot.to(tl.int64) * tl.num_programs(0) + place, pair, mask=is_used)
    column = span[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    decoded = tl.load(values + row * ROW_VALUES + column, mask=column < WIDTH, other=0.0)
    if SLOTS_AT > SCALES_AT:
        scales = tl.load(reals + row * ROW_WORDS + SCALES_AT + span, mask=span * _GROUP < WIDTH, other=0.0)
        if x_scale is None:
            decoded = (decoded.to(tl.float32) * scales[:, None]).to(x.dtype.element_ty)
    for index in range(pairs):
        tl.store(x + (first + index).to(tl.int64) * WIDTH + column, decoded, mask=column < WIDTH)
        if x_scale is not None:
            tl.store(
                x_scale + (first + index) * (SLOTS_AT - SCALES_AT) + span, scales, mask=span * _GROUP < WIDTH
            )


@triton.jit
def _reply_kernel(
    results, firsts, integers, reals, replies,
    WIDTH: tl.constexpr, ROW_WORDS: tl.constexpr, SLOTS_AT: tl.constexpr,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    header = row * ROW_WORDS + SLOTS_AT + choice
    is_used = tl.load(integers + header, mask=choice < TOP_K, other=-1) >= 0
    pairs = tl.sum(is_used.to(tl.int32), 0)
    if pairs == 0:
        return
    weights = tl.load(reals + header + TOP_K, mask=is_used, other=0.0)
    order, first = tl.cumsum(is_used.to(tl.int32), 0) - 1, tl.load(firsts + row).to(tl.int64)
    column = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in range(pairs):
        result = tl.load(results + (first + index) * WIDTH + column, mask=column < WIDTH)
        total += tl.sum(tl.where(order == index, weights, 0.0), 0) * result.to(tl.float32)
    tl.store(replies + row * WIDTH + column, total, mask=column < WIDTH)


@triton.jit
def _combine_kernel(
    replies, slots, places, starts, residual,
    GROUP_RANKS: tl.constexpr, GROUP_SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = tl.load(residual + token * WIDTH + column, mask=inside).to(tl.float32)
    for index in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + index)
        width = tl.where(place >= 0, WIDTH, 0)
        group = tl.maximum(tl.load(slots + token * TOP_K + index), 0) // GROUP_SLOTS
        for part in range(GROUP_RANKS):
            row = (tl.load(starts + group * GROUP_RANKS + part) + place).to(tl.int64)
            total += tl.load(replies + row * WIDTH + column, mask=column < width, other=0.0)
    tl.store(residual + token * WIDTH + column, total, mask=inside)


def _views(rows: Tensor, form: RowFormat) -> tuple[Tensor, Tensor, Tensor]:
    kinds = torch.float8_e4m3fn if form.is_fp8 else form.dtype, torch.int32, torch.float32
    values, integers, reals = map(rows.view, kinds)
    return values, integers, reals


def _layout(form: RowFormat) -> tuple[int, ...]:
    """The kernels' arguments from WIDTH to CHOICES."""
    spans, row_values = (
        ceil_div(form.width, SCALE_GROUP),
        form.nbytes // (1 if form.is_fp8 else form.dtype.itemsize),
    )
    words = form.nbytes // 4, form.scales_at // 4, form.slots_at // 4
    return form.width, power_of_two(spans), row_values, *words, form.top_k, power_of_two(form.top_k)


class CudaDispatch:
    def __init__(self, gpu: Gpu, experts: ExpertLayers) -> None:
        self._gpu, self._experts = gpu, experts

    def prefers_fp8(self, gate_up: Linear) -> bool:
        return self._gpu.has_fp8 and gate_up.packing == FP8_BLOCKS

    def choose(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        return choose(self._gpu, x, experts)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, scales, _ = quantized_groups(self._gpu, x)
        assert scales is not None
        return values, scales

    def route(
        self,
        choices: tuple[Tensor, Tensor],
        is_padding: Tensor,
        table: SlotTable,
        spread: Spread,
        senders: Senders,
    ) -> TokenRoutes:
        weights, ids = choices
        routes = TokenRoutes(
            torch.empty_like(ids), weights, torch.empty_like(ids), ids.new_zeros(spread.groups, 2)
        )
        tokens, top_k = ids.shape
        _route_kernel[(tokens,)](
            ids, is_padding, table.slots, table.copies, table.load, routes.slots, routes.places,
            routes.counts, senders.first, senders.turn, senders.stride, table.slots.shape[1],
            spread.group_slots, top_k, power_of_two(top_k), num_warps=1,
        )  # fmt: skip
        return routes

    def pack(
        self,
        x: Tensor,
        routes: TokenRoutes,
        spread: Spread,
        starts: Tensor,
        capacity: int,
        form: RowFormat,
        sent: Tensor,
    ) -> None:
        if form.is_fp8 and not self._gpu.has_fp8:
            raise UsageError(
                "--moe-a2a-dtype fp8 needs a GPU of compute capability 8.9 or newer: leave it out"
            )
        _pack_kernel[(len(x),)](
            x.contiguous(), *routes, starts, *_views(sent, form), capacity,
            spread.ranks, power_of_two(spread.ranks), spread.group_ranks, spread.group_slots, *_layout(form),
            num_warps=8,
        )  # fmt: skip

    def compute(
        self, received: Tensor, form: RowFormat, experts: Experts, pairs: int, usual: int, replies: Tensor
    ) -> None:
        rows, local, (values, integers, reals) = len(received), len(experts.local), _views(received, form)
        x = self._empty_rows(replies, pairs, experts, form.is_fp8)
        counts = integers.new_zeros(local + 1)
        members, firsts = integers.new_empty((local, rows)), integers.new_empty(rows)
        _unpack_kernel[(rows,)](
            values, integers, reals, *x[:2], counts, members, firsts, local, *_layout(form)
        )
        assigned = Assignments(reals.new_empty(pairs), counts, members, used=counts[local:])
        results = self._experts.compute(x.values if x.scale is None else x, experts, assigned, usual / local)
        _reply_kernel[(rows,)](
            results, firsts, integers, reals, replies, form.width, form.nbytes // 4, form.slots_at // 4,
            form.top_k, power_of_two(form.top_k), power_of_two(form.width), num_warps=8,
        )  # fmt: skip

    def compute_runs(self, runs: SlotRuns, experts: Experts, pairs: int, usual: int) -> Tensor:
        like = experts.router.new_empty((0, runs.values.shape[2]))
        x = self._empty_rows(like, pairs, experts, runs.scales is not None)
        members, used = gather_runs(runs, x.values, x.scale)
        assigned = Assignments(like.new_empty(pairs, dtype=torch.float32), runs.counts, members, used)
        rows = x.values if x.scale is None else x
        return scatter_runs(runs, self._experts.compute(rows, experts, assigned, usual / len(members)))

    def _empty_rows(self, like: Tensor, pairs: int, experts: Experts, is_fp8: bool) -> Operand:
        """Rows that arrive in fp8 stay so, if the experts multiply them as they are."""
        if is_fp8 and self._experts.takes_fp8(experts, like.dtype):
            return empty_groups(like, pairs, like.shape[1], like.dtype)
        return Operand(like.new_empty((pairs, like.shape[1])), None, like.dtype)

    def combine(
        self, replies: Tensor, routes: TokenRoutes, spread: Spread, starts: Tensor, residual: Tensor
    ) -> None:
        tokens, width = residual.shape
        _combine_kernel[(tokens, ceil_div(width, SUM_COLUMNS))](
            replies, routes.slots, routes.places, starts, residual,
            spread.group_ranks, spread.group_slots, width, routes.slots.shape[1], SUM_COLUMNS,
        )  # fmt: skip

"""`DispatchKernels` in plain torch."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.dispatch import SCALE_GROUP, RowFormat, Senders, SlotRuns, SlotTable, Spread, TokenRoutes
from pdserve.kernels.interface import Experts, Linear
from pdserve.kernels.reference.experts import route, weighted_sum
from pdserve.kernels.reference.linear import FP8


def _encode(x: Tensor, form: RowFormat) -> tuple[Tensor, Tensor]:
    """The values and the scales."""
    if not form.is_fp8:
        return x, x.new_empty((len(x), 0), dtype=torch.float32)
    groups = F.pad(x.float(), (0, -form.width % SCALE_GROUP)).unflatten(1, (-1, SCALE_GROUP))
    scales = groups.abs().amax(2).clamp(min=1e-12) / torch.finfo(FP8).max
    return (groups / scales[..., None]).flatten(1)[:, : form.width].to(FP8), scales


def _decode(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(SCALE_GROUP, 1)[:, : values.shape[1]]


def fields(rows: Tensor, form: RowFormat) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the rows' values, scales, slots and weights."""
    return (
        rows.view(FP8 if form.is_fp8 else form.dtype)[:, : form.width],
        rows.view(torch.float32)[:, form.scales_at // 4 : form.slots_at // 4],
        rows.view(torch.int32)[:, form.slots_at // 4 : form.weights_at // 4],
        rows.view(torch.float32)[:, form.weights_at // 4 :][:, : form.top_k],
    )


def _rows(routes: TokenRoutes, spread: Spread, starts: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each rank of a group: the token, the group and the index of every row that goes to such a rank."""
    tokens, choices = (routes.places >= 0).nonzero().unbind(1)
    groups = routes.slots[tokens, choices] // spread.group_slots
    for part in range(spread.group_ranks):
        yield tokens, groups, starts[groups * spread.group_ranks + part] + routes.places[tokens, choices]


class ReferenceDispatch:
    def __init__(self, project: Callable[[Tensor, Linear], Tensor]) -> None:
        self._project = project

    def prefers_fp8(self, gate_up: Linear) -> bool:
        return False

    def choose(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        weights, ids = route(x, experts)
        return weights, ids.int()

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _encode(x, RowFormat(x.shape[1], x.dtype, True, 0))

    def route(
        self,
        choices: tuple[Tensor, Tensor],
        is_padding: Tensor,
        table: SlotTable,
        spread: Spread,
        senders: Senders,
    ) -> TokenRoutes:
        weights, ids = choices
        token = torch.arange(len(ids), device=ids.device)[:, None]
        is_sent = ~is_padding[:, None] & (token % senders.stride == senders.first)
        copy = (token // senders.stride + senders.turn) % table.copies[ids]
        slots = torch.where(is_sent, table.slots[ids, copy], -1)
        if table.load is not None:
            table.load += ids[slots >= 0].bincount(minlength=len(table.load))
        in_group = (slots // spread.group_slots)[..., None] == torch.arange(spread.groups, device=ids.device)
        is_first = in_group & (in_group.cumsum(1) == 1)
        places = (is_first * is_first.any(1).cumsum(0)[:, None]).sum(2) - 1
        counts = torch.stack([is_first.sum((0, 1)), in_group.sum((0, 1))], 1)
        return TokenRoutes(slots, weights, places.int(), counts.int())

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
        (values, scales, slots, weights), (encoded, steps) = fields(sent, form), _encode(x, form)
        slots.fill_(-1)
        for tokens, groups, rows in _rows(routes, spread, starts):
            own = routes.slots[tokens] - groups[:, None] * spread.group_slots
            values[rows], scales[rows], weights[rows] = encoded[tokens], steps[tokens], routes.weights[tokens]
            slots[rows] = torch.where((own >= 0) & (own < spread.group_slots), own, -1)

    def compute(
        self, received: Tensor, form: RowFormat, experts: Experts, pairs: int, usual: int, replies: Tensor
    ) -> None:
        is_used = (fields(received, form)[2] >= 0).any(1)
        x, scales, slots, weights = fields(received[is_used], form)
        if form.is_fp8:
            x = _decode(x, scales).to(form.dtype)
        total = weighted_sum(x, weights, slots + experts.local.start, experts, self._project)
        replies[is_used] = total.to(replies.dtype)

    def compute_runs(self, runs: SlotRuns, experts: Experts, pairs: int, usual: int) -> Tensor:
        out = torch.zeros_like(runs.values, dtype=experts.router.dtype)
        for slot, count in enumerate(runs.counts.tolist()):
            x = runs.values[slot, :count]
            x = x if runs.scales is None else _decode(x, runs.scales[slot, :count]).to(out.dtype)
            ids = torch.full((count, 1), experts.local[slot], device=x.device)
            out[slot, :count] = weighted_sum(x, torch.ones_like(ids).float(), ids, experts, self._project)
        return out

    def combine(
        self, replies: Tensor, routes: TokenRoutes, spread: Spread, starts: Tensor, residual: Tensor
    ) -> None:
        total = torch.zeros_like(residual, dtype=torch.float32)
        for tokens, _, rows in _rows(routes, spread, starts):
            total.index_add_(0, tokens, replies[rows].float())
        residual += total

"""Sends tokens to the ranks that have their experts, and brings the results back, by two all-to-alls a layer.

A step runs in one of two ways, and all ranks must choose the same:

- With *fixed* shapes every rank has equally many tokens, and sends every other rank a run with room for all
  of them. No size depends on the routing, so the step can be a CUDA graph, and no token is ever dropped.
- With *exact* sizes the ranks first exchange counts, which the host has to read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdserve.common.config.engine import EngineConfig
from pdserve.kernels.dispatch import DispatchKernels, RowFormat, Senders, SlotTable, Spread, TokenRoutes
from pdserve.kernels.interface import Batch, Experts
from pdserve.kernels.routing import Routing
from pdserve.models.experts.nixl import NixlExchange, check_card
from pdserve.models.experts.placement import Placement, first_placement
from pdserve.models.experts.stand_in import StandInExchange, StandInGroup
from pdserve.models.group import Groups

# The pairs computed at once, as a multiple of those in the largest step. It bounds a hot rank's memory.
PAIRS_AT_ONCE = 1.5

Finish = Callable[[Tensor], None]  # adds the experts' output to a residual


@dataclass
class DispatchedLayer:
    placement: Placement
    table: SlotTable
    experts: Experts  # this rank's slots
    form: RowFormat

    def place(self, placement: Placement) -> None:
        """Route by this placement from the next launch on. The weights have to be in place by then."""
        slots, copies = np.zeros(self.table.slots.shape, np.int32), np.zeros(len(self.table.slots), np.int32)
        for slot, expert in enumerate(placement.flat):
            slots[expert, copies[expert]] = slot
            copies[expert] += 1
        self.placement = placement
        for target, values in ((self.table.slots, slots), (self.table.copies, copies)):
            source = torch.from_numpy(values)
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


@dataclass
class _Sizes:
    """Of one all-to-all. Its reply has the same, reversed."""

    sent: list[int]  # rows, by rank
    received: list[int]
    batches: list[tuple[slice, int, int]]  # received rows to compute at once, their most pairs, and the usual


class ExpertDispatch:
    """One rank's end, for all layers of the model and of its multi-token head."""

    def __init__(
        self,
        ranks: Groups,
        config: EngineConfig,
        routing: Routing,
        kernels: DispatchKernels,
        max_tokens: int,
        max_fixed: int,
    ) -> None:
        """A step has up to `max_tokens` tokens, or up to `max_fixed` with fixed shapes."""
        self.group, self._kernels, self._config, self._routing = ranks.stage, kernels, config, routing
        self.layers: dict[str, DispatchedLayer] = {}
        topology, (slots, groups) = ranks.topology, (routing.experts + self._redundant, config.ep_size)
        self.spread = Spread(groups, topology.tp // groups, slots // groups)
        self._senders = Senders(ranks.place.shard.rank, topology.attn_tp, ranks.place.in_stage.rank)
        self._max_tokens, self._max_fixed = max_tokens, max_fixed
        self._nixl: NixlExchange | StandInExchange | None = None
        self.overlaps = config.enable_two_batch_overlap
        self.is_exact = False
        # Start-up's prompts are all one token. They would crowd one rank, and spoil the measure of memory.
        self.is_warming_up = True
        self.pause: Callable[[], None] = lambda: None  # called while an all-to-all is under way
        self._is_padding = torch.empty(0)
        self._fixed_starts: dict[int, Tensor] = {}
        self._even_ids: Tensor | None = None

    @property
    def _redundant(self) -> int:
        return self._config.ep_num_redundant_experts

    def placement(self, name: str) -> Placement:
        """Of the layer of this name: as balancing has left it, if it has been loaded before."""
        if name in self.layers:
            return self.layers[name].placement
        return first_placement(self._routing.experts, self._redundant, self.spread.groups)

    def add_layer(self, name: str, experts: Experts, width: int) -> None:
        """`experts` has this rank's slots of `placement(name)`, and takes tokens of this width."""
        if name not in self.layers:
            count, router, choice = self._routing.experts, experts.router, self._config.moe_a2a_dtype
            is_fp8 = self._kernels.prefers_fp8(experts.gate_up) if choice == "auto" else choice == "fp8"
            table = SlotTable(
                router.new_zeros((count, 1 + self._redundant), dtype=torch.int32),
                router.new_zeros(count, dtype=torch.int32),
                router.new_zeros(count, dtype=torch.int64) if self._config.enable_eplb else None,
            )
            form = RowFormat(width, router.dtype, is_fp8, self._routing.top_k)
            layer = DispatchedLayer(self.placement(name), table, experts, form)
            layer.place(layer.placement)
            self.layers[name] = layer
            if self._config.moe_a2a_backend == "nixl" and not self._nixl:
                check_card(router.device)
                self._nixl = self._connect_nixl(form, router)

    def reserve_bytes(self) -> int:
        """Roughly, the memory that steps may need beyond that of the largest under even routing."""
        if not (layer := next(iter(self.layers.values()), None)):
            return 0
        form, spread = layer.form, self.spread
        reply = form.width * form.dtype.itemsize
        # With exact sizes, every token of every rank may choose this one.
        exact = spread.ranks * self._capacity(self._max_tokens) * (form.nbytes + reply)
        exact += int((PAIRS_AT_ONCE - 1) * self._capacity(self._max_tokens) * form.top_k * 2 * reply)
        # CUDA graphs keep memory of their own, for rows in both directions and for pairs.
        rows = spread.ranks * self._capacity(self._max_fixed) * (spread.group_slots if self._nixl else 2)
        return exact + rows * (form.nbytes + reply) + self._fixed_pairs(self._max_fixed)[0] * 2 * reply

    def begin(self, batch: Batch) -> None:
        """Call before each forward pass. Padding goes to no expert."""
        self._is_padding = batch.slots == len(batch.page_table) - 1

    def stand_by(self, layer: DispatchedLayer) -> None:
        """With exact sizes, compute one layer's experts for the other ranks, and send them no token."""
        router = layer.experts.router
        self._is_padding = router.new_ones(1, dtype=torch.bool)
        x = router.new_zeros(1, layer.form.width)
        self.start(layer, x, self._kernels.choose(router[:1], layer.experts))(x)

    def choose(self, layer: DispatchedLayer, router_input: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = self._kernels.choose(router_input, layer.experts)
        if self._config.single_rank or (self.is_warming_up and self.is_exact):
            ids = self._even(ids.device)[: len(ids)]
        return weights, ids

    def start(self, layer: DispatchedLayer, x: Tensor, choices: tuple[Tensor, Tensor]) -> Finish:
        """Send the tokens off. Other work may be launched before the result is called."""
        kernels, spread, form = self._kernels, self.spread, layer.form
        routes = kernels.route(choices, self._is_padding, layer.table, spread, self._senders)
        if self._nixl and not self.is_exact:
            return self._start_nixl(self._nixl, layer, x, routes)
        sent, starts, sizes = (self._pack_exact if self.is_exact else self._pack_fixed)(x, routes, form)
        received = sent.new_empty((sum(sizes.received), form.nbytes))
        arrive = self.group.start_all_to_all(received, sent, sizes.received, sizes.sent)

        def finish(residual: Tensor) -> None:
            self._wait(arrive)
            replies = x.new_empty((len(received), form.width))
            for rows, pairs, usual in sizes.batches:
                kernels.compute(received[rows], form, layer.experts, pairs, usual, replies[rows])
            returned = x.new_empty((len(sent), form.width))
            self._wait(self.group.start_all_to_all(returned, replies, sizes.sent, sizes.received))
            kernels.combine(returned, routes, spread, starts, residual)

        return finish

    def _connect_nixl(self, form: RowFormat, like: Tensor) -> NixlExchange | StandInExchange:
        group, spread, tokens = self.group, self.spread, self._max_fixed
        if isinstance(group, StandInGroup):
            return StandInExchange(group, self._kernels, spread.group_slots, form.top_k, tokens, like)
        return NixlExchange(group, spread, form.width, tokens, like.device)

    def _start_nixl(
        self, nixl: NixlExchange | StandInExchange, layer: DispatchedLayer, x: Tensor, routes: TokenRoutes
    ) -> Finish:
        runs, sent, arrive = nixl.dispatch(x, routes, layer.form.is_fp8)

        def finish(residual: Tensor) -> None:
            self._wait(arrive)
            results = self._kernels.compute_runs(runs, layer.experts, *self._fixed_pairs(len(x)))
            total, returned = nixl.combine(results, sent)
            self._wait(returned)
            residual += total

        return finish

    def _wait(self, arrive: Callable[[], object]) -> None:
        is_padding = self._is_padding  # the batch's other half may run meanwhile
        self.pause()
        self._is_padding = is_padding
        arrive()

    def _capacity(self, tokens: int) -> int:
        return -(-tokens // self._senders.stride)

    def _fixed_pairs(self, tokens: int) -> tuple[int, int]:
        """The most (token, slot) pairs that this rank can receive, and the number under even routing."""
        spread, top_k = self.spread, self._routing.top_k
        rows = spread.ranks * self._capacity(tokens)
        return rows * min(top_k, spread.group_slots), rows * top_k // spread.groups

    def _pack_fixed(self, x: Tensor, routes: TokenRoutes, form: RowFormat) -> tuple[Tensor, Tensor, _Sizes]:
        spread, capacity = self.spread, self._capacity(len(x))
        if capacity not in self._fixed_starts:
            self._fixed_starts[capacity] = torch.arange(spread.ranks, device=x.device).int() * capacity
        rows, starts = spread.ranks * capacity, self._fixed_starts[capacity]
        sent = x.new_empty((rows, form.nbytes), dtype=torch.uint8)
        self._kernels.pack(x, routes, spread, starts, capacity, form, sent)
        runs = [capacity] * spread.ranks
        return sent, starts, _Sizes(runs, runs, [(slice(rows), *self._fixed_pairs(len(x)))])

    def _pack_exact(self, x: Tensor, routes: TokenRoutes, form: RowFormat) -> tuple[Tensor, Tensor, _Sizes]:
        spread = self.spread
        counts = routes.counts.new_empty((2, spread.groups, spread.group_ranks, 2))
        ours, theirs = counts.flatten(1, 2)
        counts[0] = routes.counts[:, None]
        self.group.all_to_all(theirs, ours)
        on_host = counts.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if x.is_cuda else None
        # Packing needs only a bound, so it keeps the device busy while the host reads the counts.
        starts = ours[:, 0].cumsum(0, dtype=torch.int32) - ours[:, 0]
        most = self._capacity(len(x)) * min(form.top_k, spread.groups) * spread.group_ranks
        sent = x.new_empty((most, form.nbytes), dtype=torch.uint8)
        self._kernels.pack(x, routes, spread, starts, 0, form, sent)
        if copied:
            copied.synchronize()
        outgoing, incoming = on_host.flatten(1, 2).tolist()
        limit = PAIRS_AT_ONCE * self._capacity(self._max_tokens) * form.top_k * spread.group_ranks
        sizes = _Sizes([n for n, _ in outgoing], [n for n, _ in incoming], list(_batches(incoming, limit)))
        return sent[: sum(sizes.sent)], starts, sizes

    def _even(self, device: torch.device) -> Tensor:
        """For each token of a step, experts drawn at random from as many groups as the router may use."""
        if self._even_ids is None:
            routing, random = self._routing, torch.Generator().manual_seed(self._senders.turn)
            keys = torch.rand(self._max_tokens, routing.experts, generator=random)
            order = torch.rand(self._max_tokens, routing.groups, 1, generator=random).argsort(1)
            keys.view(len(keys), routing.groups, -1).add_(order < routing.top_groups)
            self._even_ids = keys.topk(routing.top_k).indices.int().to(device)
        return self._even_ids


def _batches(incoming: list[list[int]], limit: float) -> Iterator[tuple[slice, int, int]]:
    """Joins the ranks' runs, given as (rows, pairs), into batches of at most `limit` pairs."""
    first = last = total = 0
    for rows, pairs in incoming:
        if total and total + pairs > limit:
            yield slice(first, last), total, total
            first, total = last, 0
        last, total = last + rows, total + pairs
    if total:
        yield slice(first, last), total, total

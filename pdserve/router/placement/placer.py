"""Choosing the workers for a request, and saying why."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from random import Random
from statistics import fmean
from typing import NamedTuple

from pdserve.common.config.routing import RoutingConfig
from pdserve.common.images.prompt import encoding_work
from pdserve.common.reasons import PlacementReason
from pdserve.router.dispatch.requests import RoutedRequest, Urgency
from pdserve.router.placement.cluster_cache import ClusterCache, Holdings
from pdserve.router.placement.cost_model import CostModel
from pdserve.router.placement.estimate import SHORT_TOKENS, Estimate
from pdserve.router.placement.sets import level_sets
from pdserve.router.placement.slo import SloTargets
from pdserve.router.workers.state import Worker

# A worker is promised this much of its capacity, since part of what is promised is still in prefill.
OVERBOOKING = 1.25
SAFETY = 0.9  # of the time left to a deadline
IDLE_WAIT = 0.25  # of the TTFT limit: a worker with a shorter queue takes a deferred request
STALL = 8.0  # stalling the replies of an average worker counts as this many times the prompt's own time


class Placement(NamedTuple):
    source: Worker  # computes the prompt
    target: Worker | None  # decodes; None if the source does that too
    reason: PlacementReason
    cached: int  # tokens that the source has, or can fetch
    ttft: float  # predicted, in seconds
    is_late: bool = False
    donor: Worker | None = None  # has more of the prompt cached than the source


def _is_healthy(worker: Worker) -> bool:
    return worker.status is not None and not worker.status.problem


def _can_receive(source: Worker, worker: Worker) -> bool:
    return worker.info.role == "decode" and _is_healthy(worker) and source.reaches(worker)


def choose_target(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """The least loaded decode worker to which `source` has a verified link."""
    return min((w for w in workers if _can_receive(source, w)), key=lambda w: w.decode_load, default=None)


def choose_drain_target(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """Where a draining worker's request goes: to a prefill worker only if nothing else is left.

    If that worker is full the request stays, since it would stop decoding while it waited for pages.
    """
    usable = [
        w for w in workers if _is_healthy(w) and not source.cannot_reach(w) and not source.steps_with(w)
    ]
    best = min(usable, key=lambda w: (w.info.role == "prefill", w.decode_load, w.prompt_tokens), default=None)
    return best if best and best.decode_load < 1 else None


class Placer:
    def __init__(
        self,
        name: str,
        config: RoutingConfig,
        slo: SloTargets,
        costs: CostModel,
        workers: Mapping[str, Worker],
    ) -> None:
        self.slo = slo
        self.costs = costs
        self.policy = config.policy
        self.cache = ClusterCache(config, workers)
        self._random = Random(name)
        self._turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # for round robin

    def place(self, request: RoutedRequest, workers: list[Worker], now: float) -> Placement | None:
        """None if the request should wait."""
        if not workers:
            return None
        choice = _Choice(self, request, workers, self.cache.holdings(request, workers[0].info), now)
        return choice.adaptive() if self.slo.is_adaptive else choice.fixed()

    def placed(self, request: RoutedRequest, attempt: int, placement: Placement, now: float) -> None:
        source = placement.source
        due = self.slo.overdue_at(request) if request.urgency is Urgency.DEFERRED else None
        source.backlog.add(attempt, request.known, placement.cached, due, now, request.job.sampling.images)
        self.cache.expect(request, source, now + placement.ttft)
        request.placed_by = request.placed_by or placement.reason

    def pick(
        self, purpose: str, options: list[Estimate], key: Callable[[Estimate], tuple[float, int]]
    ) -> Estimate:
        if self.policy == "round_robin":
            return options[next(self._turns[purpose]) % len(options)]
        if self.policy != "cache_aware":
            options = self._random.sample(options, min(len(options), 1 if self.policy == "random" else 2))
        return min(options, key=key)


class _Choice:
    """One request's options, at one moment."""

    def __init__(
        self, placer: Placer, request: RoutedRequest, workers: list[Worker], holdings: Holdings, now: float
    ) -> None:
        self._placer, self._slo, self._holdings = placer, placer.slo, holdings
        self._request, self._now = request, now
        self._estimates = {
            worker: Estimate(worker, request, holdings, placer.costs, now) for worker in workers
        }
        self._all = list(self._estimates.values())
        self._most_cached = max(each.cached for each in self._all)

    def fixed(self) -> Placement | None:
        """Split if there are both pools, and otherwise use the workers that there are."""
        if not self._request.decodes and (able := self._pool("prefill", "colocated")):
            return self._unsplit(able)
        split, unsplit = self._split(), self._unsplit(self._pool("colocated"))
        if split and split.target and unsplit:
            return split if split.target.decode_load <= unsplit.source.decode_load else unsplit
        if split or unsplit or self._pool("colocated") or self._has_pairs():
            return split or unsplit
        return self._unsplit(self._all, "no_partner")

    def adaptive(self) -> Placement | None:
        """Wherever TTFT is lowest. A request that will miss its limit anyway waits for an idle worker."""
        options = self._options()
        if not options:
            return None
        if self._request.urgency is Urgency.DEFERRED:
            longest = IDLE_WAIT * self._slo.ttft
            idle = [each for each in options if self._estimates[each.source].wait < longest]
            return min(idle, key=self._score, default=None)
        timely = [each for each in options if self._is_timely(each)]
        if short := next((each for each in timely if each.reason == "short_prompt"), None):
            return short
        best = min(timely or options, key=self._score)
        return best._replace(is_late=not timely)

    def _options(self) -> list[Placement]:
        uses, known = self._slo.uses, self._request.known
        if not self._request.decodes:
            able = self._all if "slack" in uses else self._pool("prefill", "colocated")
            return [unsplit] if (unsplit := self._unsplit(able or self._all)) else []
        split, unsplit = self._split(), self._unsplit(self._pool("decode", "colocated"))
        if unsplit is None:
            why: PlacementReason = "decode_full" if self._pool("decode", "colocated") else "no_partner"
            return [alone] if (alone := split or self._unsplit(self._pool("prefill"), why)) else []
        if unsplit.source.info.role == "decode":
            encoding = encoding_work(self._request.job.sampling.images, unsplit.cached)
            is_short = "short" in uses and known - unsplit.cached + encoding <= SHORT_TOKENS
            # A chunk in one attention set would stall all of them, in a slow step that has no CUDA graph.
            if split and (unsplit.source.info.group or not (is_short or "slack" in uses)):
                return [split]
            if is_short or split:
                unsplit = unsplit._replace(reason="short_prompt" if is_short else "decode_slack")
        return [split, unsplit] if split else [unsplit]

    def _split(self) -> Placement | None:
        sources = self._pool("prefill")
        targets = [each for each in self._pool("decode") if each.has_room(OVERBOOKING)]
        while sources and targets:
            source = self._placer.pick(
                "source", sources, lambda each: (each.prefill_cost, len(each.worker.requests))
            )
            if reached := [each for each in targets if _can_receive(source.worker, each.worker)]:
                reached = level_sets(reached, self._request)
                return self._on(source, self._placer.pick("target", reached, Estimate.decode_cost).worker)
            sources.remove(source)
        return None

    def _unsplit(self, pool: list[Estimate], reason: PlacementReason | None = None) -> Placement | None:
        # With SLOs, a request should wait in the router, which can see the wait and reorder the queue. But a
        # worker with the prefix is overbooked: computing it elsewhere wastes work just when all are full.
        most = 1 if self._slo.is_adaptive else OVERBOOKING
        usual = min((each.cached for each in pool), default=0) + SHORT_TOKENS
        roomy = [each for each in pool if each.has_room(OVERBOOKING if each.cached > usual else most)]
        if not roomy:
            return None
        # Adaptive placement keeps stalls short by pacing, and a longer cached prefix is worth a stall.
        stall = 0.0 if self._slo.is_adaptive or self._most_cached > usual else self._stall(pool)

        def rank(each: Estimate) -> tuple[float, int]:
            penalty = each.crowding(self._most_cached) + stall * each.worker.decodes
            return each.prefill_cost + penalty, len(each.worker.requests)

        return self._on(self._placer.pick("unsplit", level_sets(roomy, self._request), rank), None, reason)

    def _stall(self, pool: list[Estimate]) -> float:
        """A penalty in seconds for each reply that would wait while its worker computes this prompt.

        TPOT suffers from that long before a worker is full.
        """
        costs, known = self._placer.costs, self._request.known
        prompt = fmean(costs.work(each.worker, known, self._most_cached) for each in pool)
        return STALL * prompt / (1 + fmean(each.worker.decodes for each in pool))

    def _on(
        self, source: Estimate, target: Worker | None, reason: PlacementReason | None = None
    ) -> Placement:
        policy = self._placer.policy
        if reason is None:
            reason = policy if policy != "cache_aware" else "cached_prefix" if source.cached else "earliest"
        donor = self._holdings.donor_for(source.worker)
        return Placement(source.worker, target, reason, source.reusable, source.ttft, donor=donor)

    def _pool(self, *roles: str) -> list[Estimate]:
        return [each for each in self._all if each.worker.info.role in roles]

    def _has_pairs(self) -> bool:
        return any(
            _can_receive(each.worker, other) for each in self._pool("prefill") for other in self._estimates
        )

    def _score(self, placement: Placement) -> float:
        decoder = self._estimates[placement.target or placement.source]
        return self._estimates[placement.source].prefill_cost + decoder.crowding(self._most_cached)

    def _is_timely(self, placement: Placement) -> bool:
        slo, cost = self._slo, self._placer.costs.cost(placement.source)
        if self._request.generated or not cost.widest:
            return True
        # Steps are launched two ahead. A withheld first token also waits for the target's steps.
        step = min(slo.itl, slo.step, 4 * cost.least)
        steps = 5 if placement.target and "hold" in slo.uses else 2
        return placement.ttft + steps * step <= SAFETY * (slo.deadline(self._request) - self._now)

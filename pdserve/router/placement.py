"""Choosing the workers for a request, and saying why."""

import itertools
import math
from collections.abc import Callable, Iterable
from random import Random
from typing import NamedTuple, TypeVar

from pdserve.common.config import RoutingConfig
from pdserve.common.hashing import extend_page_hashes, fingerprint_seed
from pdserve.common.reasons import PlacementReason
from pdserve.router.fleet import Worker
from pdserve.router.forecast import Forecast
from pdserve.router.goals import Goals
from pdserve.router.requests import Request, Urgency

T = TypeVar("T")

# A worker is given this much of what it can hold. The excess is still on its way, through prefill.
OVERBOOKING = 1.25
SHORT_TOKENS = 512
AFFINITY = 2.0  # extra weight for work that a cache saves: it is sure, and later requests gain too
CACHED_ROOM = 0.25  # a decoder that has the whole prompt may be this much fuller than one that has none
SAFETY = 0.9  # of the time left to a deadline
IDLE_WAIT = 0.25  # of the first-token limit: a worker with less to do takes a deferred request
NEWS_SECONDS = 1.0  # for a worker's report of the pages that it has computed


class Placement(NamedTuple):
    source: Worker  # computes the prompt
    target: Worker | None  # decodes; None if the source does that too
    reason: PlacementReason
    cached: int  # tokens that the source has
    seconds: float  # until the first token
    is_late: bool = False


def _grants(worker: Worker) -> bool:
    return worker.status is not None and not worker.status.problem


def _can_receive(source: Worker, worker: Worker) -> bool:
    return worker.info.role == "decode" and _grants(worker) and source.reaches(worker)


def choose_target(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """The least loaded decode worker to which `source` has a proven link."""
    return min((w for w in workers if _can_receive(source, w)), key=lambda w: w.decode_load, default=None)


def choose_refuge(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """Where a draining worker's request goes: to a prefill worker only if nothing else is left.

    With no room there it stays, since it would stop decoding for as long as it waited for pages.
    """
    usable = [w for w in workers if _grants(w) and not source.cannot_reach(w)]
    best = min(usable, key=lambda w: (w.info.role == "prefill", w.decode_load, w.prompt_tokens), default=None)
    return best if best and best.decode_load < 1 else None


class Placer:
    def __init__(self, name: str, config: RoutingConfig, goals: Goals) -> None:
        self.goals = goals
        self.forecast = Forecast(goals)
        self.policy = config.policy
        self._random = Random(name)
        self._turns = {"source": itertools.count(), "target": itertools.count(), "whole": itertools.count()}

    def place(self, request: Request, workers: list[Worker], now: float) -> Placement | None:
        """None if the request should wait."""
        if not workers:
            return None
        if self.policy == "cache_aware" and not request.hashes:
            info, tokens = workers[0].info, request.job.prompt + request.generated
            extend_page_hashes(request.hashes, fingerprint_seed(info.fingerprint), tokens, info.page_size)
        choice = _Choice(self, request, workers, now)
        return choice.adaptive() if self.goals.is_adaptive else choice.fixed()

    def placed(self, request: Request, attempt: int, placement: Placement, now: float) -> None:
        source = placement.source
        due = self.goals.overdue_at(request) if request.urgency is Urgency.DEFERRED else None
        source.backlog.add(attempt, request.known, placement.cached, due, now)
        source.index.expect(request.hashes, now + placement.seconds + NEWS_SECONDS)
        request.hashes = []
        request.placed_by = request.placed_by or placement.reason

    def pick(self, purpose: str, options: list[T], key: Callable[[T], object]) -> T:
        if self.policy == "round_robin":
            return options[next(self._turns[purpose]) % len(options)]
        if self.policy != "cache_aware":
            options = self._random.sample(options, min(len(options), 1 if self.policy == "random" else 2))
        return min(options, key=key)  # type: ignore[arg-type]


class _Choice:
    """One request's options, at one moment."""

    def __init__(self, placer: Placer, request: Request, workers: list[Worker], now: float) -> None:
        self._placer, self._goals, self._forecast = placer, placer.goals, placer.forecast
        self._request, self._workers, self._now = request, workers, now
        self._decodes = request.size - request.known > 1
        self._cached = {
            w: min(w.index.match(request.hashes) * w.info.page_size, request.known - 1) for w in workers
        }
        self._most_cached = max(self._cached.values())
        self._fullness = {worker: self._measure(worker) for worker in workers}

    def fixed(self) -> Placement | None:
        """Split if there are both pools, and otherwise do with what there is."""
        if not self._decodes and (able := self._pool("prefill", "colocated")):
            return self._whole(able)
        split, whole = self._split(), self._whole(self._pool("colocated"))
        if split and split.target and whole:
            return split if split.target.decode_load <= whole.source.decode_load else whole
        if split or whole or self._pool("colocated") or self._has_pairs():
            return split or whole
        return self._whole(self._workers, "no_partner")

    def adaptive(self) -> Placement | None:
        """Wherever the first token comes soonest; a request that will be late anyway waits for idle time."""
        options = self._options()
        if not options:
            return None
        request, goals = self._request, self._goals
        if request.urgency is Urgency.DEFERRED:
            idle = [each for each in options if self._wait(each.source) < IDLE_WAIT * goals.first_token]
            return min(idle, key=self._score, default=None)
        timely = [each for each in options if self._is_timely(each)]
        if short := next((each for each in timely if each.reason == "short_prompt"), None):
            return short
        best = min(timely or options, key=self._score)
        return best._replace(is_late=not timely)

    def _options(self) -> list[Placement]:
        uses, known = self._goals.uses, self._request.known
        if not self._decodes:
            able = self._workers if "slack" in uses else self._pool("prefill", "colocated")
            return [whole] if (whole := self._whole(able or self._workers)) else []
        split, whole = self._split(), self._whole(self._pool("decode", "colocated"))
        if whole is None:
            why: PlacementReason = "decode_full" if self._pool("decode", "colocated") else "no_partner"
            return [alone] if (alone := split or self._whole(self._pool("prefill"), why)) else []
        if whole.source.info.role == "decode":
            is_short = "short" in uses and known - self._cached[whole.source] <= SHORT_TOKENS
            if split and not is_short and "slack" not in uses:
                return [split]
            if is_short or split:
                whole = whole._replace(reason="short_prompt" if is_short else "decode_slack")
        return [split, whole] if split else [whole]

    def _split(self) -> Placement | None:
        sources = self._pool("prefill")
        targets = [worker for worker in self._pool("decode") if self._has_room(worker, OVERBOOKING)]
        while sources and targets:
            source = self._placer.pick("source", sources, lambda w: (self._price(w), len(w.requests)))
            if reached := [worker for worker in targets if _can_receive(source, worker)]:
                return self._on(source, self._placer.pick("target", reached, self._burden))
            sources.remove(source)
        return None

    def _whole(self, workers: list[Worker], reason: PlacementReason | None = None) -> Placement | None:
        # With deadlines, a wait for room is better spent at the router, which can see it.
        most = 1 if self._goals.is_adaptive else OVERBOOKING
        roomy = [worker for worker in workers if self._has_room(worker, most)]
        if not roomy:
            return None
        best = self._placer.pick(
            "whole", roomy, lambda w: (self._price(w) + self._crowding(w), len(w.requests))
        )
        return self._on(best, None, reason)

    def _on(self, source: Worker, target: Worker | None, reason: PlacementReason | None = None) -> Placement:
        cached, policy = self._cached[source], self._placer.policy
        if reason is None:
            reason = policy if policy != "cache_aware" else "cached_prefix" if cached else "earliest"
        return Placement(source, target, reason, cached, self._seconds(source))

    def _pool(self, *roles: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.info.role in roles]

    def _has_pairs(self) -> bool:
        return any(_can_receive(source, other) for source in self._pool("prefill") for other in self._workers)

    # What is predicted of each worker

    def _measure(self, worker: Worker) -> tuple[float, float]:
        """Its share of pages or running requests now, and of the gap limit with this request added."""
        if not (self._decodes and worker.status and self._goals.is_adaptive):
            return worker.decode_load, 0.0
        rows, context = (
            max(worker.decodes, worker.status.decodes),
            max(worker.decode_tokens, worker.status.decode_context),
        )
        step = self._forecast.step_share(worker, rows + 1, context + self._request.footprint) if rows else 0.0
        return worker.decode_load, step

    def _has_room(self, worker: Worker, most: float) -> bool:
        room, step = self._fullness[worker]
        request = self._request
        return room < most and (step < 1 or bool(request.generated) or request.urgency is Urgency.OVERDUE)

    def _burden(self, worker: Worker) -> tuple[float, int]:
        saved = CACHED_ROOM * self._cached[worker] / self._request.known
        fullness = max(self._fullness[worker])
        return fullness - saved * (1 - min(fullness, 1)), worker.prompt_tokens

    def _crowding(self, worker: Worker) -> float:
        """A full decoder is worth avoiding even if the prompt is computed afresh. It spreads a hot prefix."""
        if not self._decodes:
            return 0.0
        prompt = self._forecast.work(worker, max(self._request.size, SHORT_TOKENS), 0)
        prefix = self._forecast.work(worker, self._most_cached, 0)
        return (prompt + AFFINITY * prefix) * max(self._fullness[worker]) ** 2

    def _wait(self, worker: Worker) -> float:
        due = math.inf if self._request.urgency is Urgency.DEFERRED else self._goals.deadline(self._request)
        return self._forecast.wait(worker, self._forecast.speed(worker), due, self._now)

    def _seconds(self, worker: Worker) -> float:
        work = self._forecast.work(worker, self._request.known, self._cached[worker])
        return self._wait(worker) + work / self._forecast.speed(worker)

    def _price(self, worker: Worker) -> float:
        return self._seconds(worker) - AFFINITY * self._forecast.work(worker, self._cached[worker], 0)

    def _score(self, placement: Placement) -> float:
        return self._price(placement.source) + self._crowding(placement.target or placement.source)

    def _is_timely(self, placement: Placement) -> bool:
        goals = self._goals
        if self._request.generated or not self._forecast.cost(placement.source).widest:
            return True
        # Steps are launched two ahead, on the source and again on the target.
        step = min(goals.gap, goals.step, 4 * self._forecast.cost(placement.source).least)
        steps = 2 + 3 * (placement.target is not None and "hold" in goals.uses)
        return placement.seconds + steps * step <= SAFETY * (goals.deadline(self._request) - self._now)

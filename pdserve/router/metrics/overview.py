"""The body of `GET /status`, which the live page and `pdserve status` show."""

import time
from typing import TYPE_CHECKING

from msgspec import Struct

from pdserve.common.messages import LinkState
from pdserve.common.stats import PageCounts
from pdserve.observe.histogram import Histogram
from pdserve.observe.pools import WINDOW_SECONDS, PoolMeter, PoolSize
from pdserve.observe.tally import HISTORY_SLICES, SLICE_SECONDS, STAGES, Event, Share, Tally, slice_at

if TYPE_CHECKING:
    from pdserve.router.workers.state import Worker

OVERVIEW_VERSION = 1
# Each SLO, and the duration that it limits.
LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "longest_gap"}


class Spread(Struct):
    p50: float
    p90: float
    p99: float


class Period(Struct):
    """Tokens and bytes are the whole cluster's; requests and latencies are this router's."""

    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    kv_bytes_per_s: float
    attainment: float | None
    latency_ms: dict[str, Spread]  # by SLO


class Recent(Period):
    seconds: int
    cache_hit_share: float | None
    stages_ms: dict[str, float]  # means
    misses: dict[str, int]


class WorkerView(Struct):
    id: str
    role: str
    role_is_pinned: bool
    state: str
    address: str
    problem: str | None
    load: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    running: int = 0
    waiting: int = 0
    pages: PageCounts | None = None
    links: dict[str, LinkState] = {}
    handoffs: dict[str, int] = {}  # of recently ended requests, by receiver


class Overview(Struct):
    version: int
    time: float
    model: str
    obstacle: str | None
    slo_ms: dict[str, float]
    queued: int
    in_flight: int
    totals: dict[str, int]
    recent: Recent
    pools: list[PoolSize]
    workers: list[WorkerView]
    events: list[Event]  # newest first
    history_step_seconds: int
    history: list[Period]  # oldest first


def _spread(histogram: Histogram) -> Spread:
    return Spread(*(round(1000 * (histogram.quantile(share) or 0), 2) for share in (0.5, 0.9, 0.99)))


def _period(tally: Tally, meter: PoolMeter, numbers: range, seconds: float) -> Period:
    flows = [meter.flows[number] for number in numbers if number in meter.flows]
    rates = (
        sum(flow[name] for flow in flows) / seconds
        for name in ("prompt_tokens_computed", "tokens_generated", "kv_bytes_sent")
    )
    prompt, output, kv_bytes = rates
    latencies = {
        slo: _spread(tally.durations[name]) for slo, name in LATENCIES.items() if name in tally.durations
    }
    return Period(
        sum(tally.endings.values()) / seconds, prompt, output, kv_bytes, tally.attainment, latencies
    )


def _recent(tally: Tally, meter: PoolMeter, numbers: range, seconds: float) -> Recent:
    period, prompt = _period(tally, meter, numbers, seconds), tally.tokens.get("prompt")
    means = {stage: tally.duration(stage).mean for stage in STAGES}
    return Recent(
        **{name: getattr(period, name) for name in period.__struct_fields__},
        seconds=round(seconds),
        cache_hit_share=tally.tokens["cached"] / prompt if prompt else None,
        stages_ms={stage: round(mean * 1000, 2) for stage, mean in means.items() if mean is not None},
        misses=tally.misses,
    )


def _view(worker: "Worker", meter: PoolMeter, recent: Tally) -> WorkerView:
    view = WorkerView(
        id=worker.id,
        role=worker.info.role,
        role_is_pinned=bool(worker.status and worker.status.role_is_pinned),
        state=worker.state,
        address=worker.info.address,
        problem=worker.problem,
        load=meter.load(worker.id),
        prompt_tokens_per_s=meter.rate(worker.id, "prompt_tokens_computed"),
        output_tokens_per_s=meter.rate(worker.id, "tokens_generated"),
    )
    if status := worker.status:
        view.problem = view.problem or status.problem
        view.running, view.waiting = status.running, status.waiting
        view.pages, view.links = status.pages, status.links
    prefix = f"{worker.id} "
    view.handoffs = {
        key.removeprefix(prefix): n for key, n in recent.handoffs.items() if key.startswith(prefix)
    }
    return view


class Overviews:
    """Makes overviews. A finished slice is summarised once, since streams wait while this runs."""

    def __init__(self, meter: PoolMeter, slo_ms: dict[str, float]) -> None:
        self._meter = meter
        self._slo_ms = slo_ms
        self._started_at = time.monotonic()
        self._history: dict[int, Period] = {}

    def first_slice_needed(self, now: float) -> int:
        unknown = (number for number in self._finished(now) if number not in self._history)
        return min(next(unknown, slice_at(now)), self._lately(now).start)

    def make(
        self, model: str, obstacle: str | None, share: Share, workers: list["Worker"], now: float
    ) -> Overview:
        meter, lately = self._meter, self._lately(now)
        seconds = max(1, now - max(self._started_at, lately.start * SLICE_SECONDS))
        recent, total = share.during(lately), share.total
        self._history = {number: self._point(number, share) for number in self._finished(now)}
        return Overview(
            version=OVERVIEW_VERSION,
            time=time.time(),
            model=model,
            obstacle=obstacle,
            slo_ms=self._slo_ms,
            queued=share.queued,
            in_flight=share.in_flight,
            totals={
                "requests": sum(total.endings.values()),
                "failed": total.endings.get("failed", 0),
                "refused": sum(total.refusals.values()),
                "failovers": total.events.get("failover", 0),
            },
            recent=_recent(recent, meter, lately, seconds),
            pools=meter.pools(workers),
            workers=[_view(worker, meter, recent) for worker in sorted(workers, key=lambda w: w.id)],
            events=sorted(share.events, key=lambda event: event.time, reverse=True),
            history_step_seconds=SLICE_SECONDS,
            history=list(self._history.values()),
        )

    def _point(self, number: int, share: Share) -> Period:
        only = range(number, number + 1)
        return self._history.get(number) or _period(share.during(only), self._meter, only, SLICE_SECONDS)

    def _finished(self, now: float) -> range:
        return range(slice_at(self._started_at), slice_at(now))[-HISTORY_SLICES:]

    @staticmethod
    def _lately(now: float) -> range:
        return range(slice_at(now - WINDOW_SECONDS + SLICE_SECONDS / 2), slice_at(now) + 1)

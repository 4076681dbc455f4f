"""The body of `GET /status`, which the live page and `pdserve status` show."""

import time

from msgspec import Struct, structs

from pdserve.common.messages import LinkState
from pdserve.common.stats import Counters, PageCounts
from pdserve.observe.metrics import STAGES
from pdserve.router.metrics.departures import Death
from pdserve.router.metrics.histogram import Histogram
from pdserve.router.metrics.pools import WINDOW_SECONDS, PoolMeter
from pdserve.router.metrics.sizing import PoolSize, Sizing
from pdserve.router.metrics.tally import HISTORY_SLICES, SLICE_SECONDS, Event, ProcessStats, Tally, slice_at
from pdserve.router.workers.state import Worker

STATUS_VERSION = 1
# Each SLO, and the duration that it limits.
LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "longest_gap"}


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Period(Struct):
    """Tokens and bytes cover the cluster; requests and latencies cover only this router."""

    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    kv_bytes_per_s: float
    attainment: float | None
    latency_ms: dict[str, Percentiles]  # by SLO


class Recent(Period):
    seconds: int
    cache_hit_share: float | None
    stages_ms: dict[str, float]  # means
    misses: dict[str, int]
    cached_tokens: dict[str, int] = {}  # in the whole cluster, by where they came from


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
    serves: str = ""  # its model, and after an @ any version


class DeadWorker(Struct):
    id: str
    role: str
    address: str
    reason: str
    seconds_ago: int
    is_replaced: bool  # another worker has joined since


class ClusterStatus(Struct):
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
    bottleneck: str | None = None
    dead_workers: list[DeadWorker] = []  # of the last few minutes
    notices: list[str] = []  # models that cannot serve beside others that can, and pauses


def recent_slices(now: float) -> range:
    return range(slice_at(now - WINDOW_SECONDS + SLICE_SECONDS / 2), slice_at(now) + 1)


def _dead(death: Death, now: float) -> DeadWorker:
    info = death.worker.info
    return DeadWorker(
        info.id, info.role, info.address, death.reason, round(now - death.at), death.is_replaced
    )


def _percentiles(histogram: Histogram) -> Percentiles:
    return Percentiles(*(round(1000 * (histogram.quantile(q) or 0), 2) for q in (0.5, 0.9, 0.99)))


def _period(tally: Tally, meter: PoolMeter, numbers: range, seconds: float) -> Period:
    flows = [meter.flows[number] for number in numbers if number in meter.flows]
    prompt, output, kv_bytes = (
        sum(flow[name] for flow in flows) / seconds
        for name in ("prompt_tokens_computed", "tokens_generated", "kv_bytes_sent")
    )
    latencies = {
        slo: _percentiles(tally.durations[name]) for slo, name in LATENCIES.items() if name in tally.durations
    }
    return Period(
        sum(tally.endings.values()) / seconds, prompt, output, kv_bytes, tally.attainment, latencies
    )


def _recent(tally: Tally, meter: PoolMeter, numbers: range, seconds: float) -> Recent:
    period, prompt = _period(tally, meter, numbers, seconds), tally.tokens.get("prompt")
    flows = [meter.flows[number] for number in numbers if number in meter.flows]
    stages = {stage: tally.durations[stage] for stage in STAGES if stage in tally.durations}
    return Recent(
        **structs.asdict(period),
        seconds=round(seconds),
        cache_hit_share=tally.tokens["cached"] / prompt if prompt else None,
        stages_ms={stage: round(1000 * each.seconds / each.count, 2) for stage, each in stages.items()},
        misses=tally.misses,
        cached_tokens={name: sum(flow[name] for flow in flows) for name in Counters().cached_by_source},
    )


def _view(worker: Worker, load: float, meter: PoolMeter, recent: Tally) -> WorkerView:
    view = WorkerView(
        id=worker.id,
        role=worker.info.role,
        role_is_pinned=bool(worker.status and worker.status.role_is_pinned),
        state=worker.state,
        address=worker.info.address,
        serves="@".join(filter(None, [worker.info.model, worker.info.weight_version])),
        problem=worker.problem,
        load=load,
        prompt_tokens_per_s=meter.rate(worker.id, "prompt_tokens_computed"),
        output_tokens_per_s=meter.rate(worker.id, "tokens_generated"),
    )
    if status := worker.status:
        storing = status.tiers and status.tiers.storage_problem
        view.problem = (
            view.problem or status.problem or (f"cannot write to storage: {storing}" if storing else None)
        )
        view.running, view.waiting = status.running, status.waiting
        view.pages, view.links = status.pages, status.links
    prefix = f"{worker.id} "
    view.handoffs = {
        key.removeprefix(prefix): n for key, n in recent.handoffs.items() if key.startswith(prefix)
    }
    return view


class StatusBuilder:
    """It runs on the event loop, where it delays streams, so each finished slice is summarised once."""

    def __init__(self, meter: PoolMeter, slo_ms: dict[str, float]) -> None:
        self._meter = meter
        self._slo_ms = slo_ms
        self._started_at = time.monotonic()
        self._history: dict[int, Period] = {}

    def build(
        self,
        model: str,
        obstacle: str | None,
        stats: list[ProcessStats],
        workers: list[Worker],
        events: list[Event],
        deaths: list[Death],
        notices: list[str],
    ) -> ClusterStatus:
        meter, now = self._meter, time.monotonic()
        window = recent_slices(now)
        seconds = max(1, now - max(self._started_at, window.start * SLICE_SECONDS))
        recent = Tally.sum(each.during(window) for each in stats)
        total = Tally.sum(each.total for each in stats)
        finished = range(slice_at(self._started_at), slice_at(now))[-HISTORY_SLICES:]
        self._history = {n: self._history.get(n) or self._summarise(n, stats) for n in finished}
        events = events + [event for each in stats for event in each.events]
        sizing = Sizing(meter, workers, recent, deaths)
        return ClusterStatus(
            version=STATUS_VERSION,
            time=time.time(),
            model=model,
            obstacle=obstacle,
            slo_ms=self._slo_ms,
            queued=sum(each.queued for each in stats),
            in_flight=sum(each.in_flight for each in stats),
            totals={
                "requests": sum(total.endings.values()),
                "failed": total.endings.get("failed", 0),
                "refused": sum(total.refusals.values()),
                "failovers": total.events.get("failover", 0),
            },
            recent=_recent(recent, meter, window, seconds),
            pools=sizing.pools,
            workers=[
                _view(w, sizing.loads[w.id], meter, recent) for w in sorted(workers, key=lambda w: w.id)
            ],
            events=sorted(events, key=lambda event: event.time, reverse=True),
            history_step_seconds=SLICE_SECONDS,
            history=list(self._history.values()),
            bottleneck=None if obstacle else sizing.bottleneck,
            dead_workers=[_dead(death, now) for death in deaths],
            notices=notices,
        )

    def _summarise(self, number: int, stats: list[ProcessStats]) -> Period:
        only = range(number, number + 1)
        return _period(Tally.sum(each.during(only) for each in stats), self._meter, only, SLICE_SECONDS)

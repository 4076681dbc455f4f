"""The body of `GET /status`, which the live page and `pdserve status` show."""

import time
from typing import TYPE_CHECKING

from msgspec import Struct

from pdserve.common.messages import LinkState, PageCounts
from pdserve.common.peers import Role
from pdserve.observe.histogram import Histogram
from pdserve.observe.pools import WINDOW_SECONDS, Pool, PoolMeter
from pdserve.observe.tally import HISTORY_SLICES, SLICE_SECONDS, STAGES, Event, Share, Tally

if TYPE_CHECKING:
    from pdserve.router.fleet import Worker

OVERVIEW_VERSION = 1
LATENCIES = {
    "ttft": "ttft",
    "tpot": "tpot",
    "itl": "longest_gap",
}  # each SLO, and the duration that it limits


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
    role: Role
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
    pools: list[Pool]
    workers: list[WorkerView]
    events: list[Event]  # newest first
    history_step_seconds: int
    history: list[Period]  # oldest first


def _spread(histogram: Histogram) -> Spread:
    return Spread(*(round(1000 * (histogram.quantile(share) or 0), 2) for share in (0.5, 0.9, 0.99)))


def _period(tally: Tally, meter: PoolMeter, first: int, end: int) -> Period:
    seconds = max(1, end - first) * SLICE_SECONDS
    flows = [meter.flows[number] for number in range(first, end) if number in meter.flows]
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


def _recent(tally: Tally, meter: PoolMeter, first: int, end: int) -> Recent:
    period, prompt = _period(tally, meter, first, end), tally.tokens.get("prompt")
    means = {stage: tally.duration(stage).mean for stage in STAGES}
    return Recent(
        **{name: getattr(period, name) for name in period.__struct_fields__},
        seconds=(end - first) * SLICE_SECONDS,
        cache_hit_share=tally.tokens["cached"] / prompt if prompt else None,
        stages_ms={stage: round(mean * 1000, 2) for stage, mean in means.items() if mean is not None},
        misses=tally.misses,
    )


def _view(worker: "Worker", meter: PoolMeter, recent: Tally) -> WorkerView:
    view = WorkerView(
        id=worker.id,
        role=worker.info.role,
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


def build_overview(
    model: str,
    obstacle: str | None,
    slo_ms: dict[str, float],
    share: Share,
    workers: list["Worker"],
    meter: PoolMeter,
    whole_slices: range,
) -> Overview:
    """`whole_slices` run from the router's start to the last one that is complete."""
    end = whole_slices.stop
    first = max(whole_slices.start, end - WINDOW_SECONDS // SLICE_SECONDS)
    recent, total = share.between(first, end), share.total
    return Overview(
        version=OVERVIEW_VERSION,
        time=time.time(),
        model=model,
        obstacle=obstacle,
        slo_ms=slo_ms,
        queued=share.queued,
        in_flight=share.in_flight,
        totals={
            "requests": sum(total.endings.values()),
            "failed": total.endings.get("failed", 0),
            "refused": sum(total.refusals.values()),
            "failovers": total.events.get("failover", 0),
        },
        recent=_recent(recent, meter, first, end),
        pools=meter.pools(workers),
        workers=[_view(worker, meter, recent) for worker in sorted(workers, key=lambda worker: worker.id)],
        events=sorted(share.events, key=lambda event: event.time, reverse=True),
        history_step_seconds=SLICE_SECONDS,
        history=[
            _period(share.slices.get(number) or Tally(), meter, number, number + 1)
            for number in whole_slices[-HISTORY_SLICES:]
        ],
    )

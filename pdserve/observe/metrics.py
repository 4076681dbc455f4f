"""Figures in Prometheus's text format. Every known series is there from the start, at zero."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from pdserve import __version__
from pdserve.common.config.slo import SloConfig
from pdserve.common.messages import Status
from pdserve.common.peers import WorkerInfo
from pdserve.common.reasons import PlacementReason, RoleReason
from pdserve.observe.histogram import Histogram
from pdserve.observe.pools import PoolSize
from pdserve.observe.tally import STAGES, Share

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STATES = ("connecting", "ready", "draining", "unresponsive", "refused")
PAGE_STATES = ("free", "cached", "used", "quarantined")
DURATIONS = {
    "ttft": ("time_to_first_token", "From arrival to the first token."),
    "itl": ("inter_token_latency", "Between a request's tokens, for every token."),
    "tpot": ("time_per_output_token", "A request's mean time per token after its first."),
    "longest_gap": ("longest_gap", "A request's longest wait between two tokens."),
    "e2e": ("request_duration", "From arrival to the last token of a finished request."),
}
WORKER_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache.",
    "tokens_generated": "Tokens sampled.",
    "kv_bytes_sent": "KV bytes written to other workers.",
    "kv_bytes_received": "KV bytes of committed hand-offs.",
    "preemptions": "Requests that gave their pages back, to be computed again.",
    "nonfinite_logits": "Requests that failed because the model's output held a NaN or an infinity.",
    "steps": "Forward passes.",
    "steps_paced": "Steps whose prompt chunks were cut short to keep a limit.",
    "host_pages_saved": "Pages copied to the host cache.",
    "host_pages_loaded": "Pages copied back from the host cache.",
    "draft_rounds": "Times that a request's drafts were verified.",
    "draft_tokens": "Drafts verified.",
    "draft_tokens_accepted": "Drafts that became output.",
}
WORKER_GAUGES = {
    "running": ("running_requests", "Requests that hold pages."),
    "waiting": ("waiting_requests", "Requests that wait for pages."),
    "prompt_backlog": ("prompt_backlog_tokens", "Prompt tokens still to compute."),
}

Rows = Iterable[tuple[Sequence[str], float]]
Report = tuple[WorkerInfo, Status]


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render(*groups: Iterable[Metric]) -> bytes:
    build = _gauge("build_info", "The running version.", ["version"], [([__version__], 1)])
    return generate_latest(_Fixed([build, *(family for group in groups for family in group)]))


def _gauge(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = GaugeMetricFamily(f"pdserve_{name}", text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def _counter(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = CounterMetricFamily(f"pdserve_{name}", text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


def _by(counts: Mapping[Any, int], known: Iterable[Any]) -> Rows:
    return [([str(key)], count) for key, count in {**dict.fromkeys(known, 0), **counts}.items()]


def stage_family(name: str, durations: Mapping[str, Histogram]) -> Metric:
    text = "Time in each stage before steady decoding."
    family = HistogramMetricFamily(f"pdserve_{name}_seconds", text, labels=["stage"])
    for stage in STAGES:
        histogram = durations.get(stage, Histogram())
        family.add_metric([stage], histogram.cumulative(), histogram.seconds)
    return family


def request_families(share: Share, slo: SloConfig) -> Iterator[Metric]:
    """A router's own requests."""
    total = share.total
    for key, (name, text) in DURATIONS.items():
        histogram = total.duration(key)
        yield HistogramMetricFamily(
            f"pdserve_{name}_seconds", text, histogram.cumulative(), histogram.seconds
        )
    yield stage_family("stage", total.durations)
    endings = _by(total.endings, ("stop", "length", "failed", "cancelled"))
    yield _counter("requests", "Requests that have ended.", ["ending"], endings)
    refusals = _by(total.refusals, (400, 413, 429, 503))
    yield _counter("refusals", "Requests turned away before they started.", ["status"], refusals)
    tokens = _by(total.tokens, ("prompt", "cached", "output"))
    yield _counter("tokens", "Tokens of ended requests; cached is a part of prompt.", ["kind"], tokens)
    verdicts = _by(total.verdicts, ("met", "missed"))
    yield _counter("slo_requests", "Requests by whether they met every SLO.", ["verdict"], verdicts)
    misses = _by(total.misses, (*slo.limits_ms, "failed", "refused"))
    yield _counter("slo_misses", "Why requests missed; one can have several causes.", ["cause"], misses)
    limits = [([name], ms / 1000) for name, ms in slo.limits_ms.items()]
    yield _gauge("slo_limit_seconds", "The SLOs that are set.", ["slo"], limits)
    for kind, name, text in (
        ("failover", "failovers", "Requests continued elsewhere after a fault."),
        ("moved", "migrations", "Requests sent off a draining worker with their KV."),
        ("kept", "handoffs_abandoned", "Hand-offs called off; the request decoded in place."),
        ("deferred", "deferrals", "Requests that yielded to others, being late anyway."),
    ):
        yield _counter(name, text, [], [([], total.events.get(kind, 0))])
    placements = _by(total.placements, get_args(PlacementReason))
    yield _counter("placements", "Ended requests, by why they went where they did.", ["reason"], placements)
    changes = _by(total.role_changes, get_args(RoleReason))
    yield _counter("role_changes", "Changes of role that this router asked for.", ["reason"], changes)
    yield _gauge("queued_requests", "Requests that wait at the router for room.", [], [([], share.queued)])
    yield _gauge("in_flight_requests", "Requests that have not ended.", [], [([], share.in_flight)])


def fleet_families(
    is_ready: bool, pools: Sequence[PoolSize], states: Sequence[tuple[str, str]]
) -> Iterator[Metric]:
    """A router's view of the pools. `states` has each worker's role and state."""
    yield _gauge("ready", "1 if a request can be served.", [], [([], is_ready)])
    counts = [([pool.role, state], states.count((pool.role, state))) for pool in pools for state in STATES]
    yield _gauge("workers", "Workers that this router knows.", ["role", "state"], counts)
    loads = [([pool.role], pool.load) for pool in pools]
    yield _gauge("pool_load", "A pool's work, in fully loaded workers.", ["role"], loads)
    needs = [([pool.role], pool.needed) for pool in pools]
    yield _gauge("workers_needed", "The size that a pool should have, for autoscaling.", ["role"], needs)


def worker_families(reports: Collection[Report]) -> Iterator[Metric]:
    """The same series on a worker, for itself, and on a router, for all."""
    labels = ["worker", "role"]
    named = [([info.id, info.role], status) for info, status in reports]
    for name, text in WORKER_COUNTERS.items():
        yield _counter(f"worker_{name}", text, labels, [(who, getattr(s.counters, name)) for who, s in named])
    for key, (name, text) in WORKER_GAUGES.items():
        yield _gauge(f"worker_{name}", text, labels, [(who, getattr(s, key)) for who, s in named])
    pages = [([*who, state], getattr(s.pages, state)) for who, s in named for state in PAGE_STATES]
    yield _gauge("worker_pages", "KV pages; the states add up to the pool.", [*labels, "state"], pages)
    hosted = [(who, s.host_pages[0]) for who, s in named if s.host_pages]
    yield _gauge("worker_host_pages", "Pages in the host cache.", labels, hosted)
    broken = [(who, sum(link.problem is not None for link in s.links.values())) for who, s in named]
    yield _gauge("worker_broken_links", "Peers to which a test transfer failed.", labels, broken)


def gateway_families(reports: Collection[Report], queued: int, running: int, model: str) -> Iterator[Metric]:
    """What inference gateways read from an SGLang server."""
    decoding = [report for report in reports if report[0].role != "prefill"] or reports
    used = sum(status.pages.used for _, status in decoding)
    room = sum(status.pages.total for _, status in decoding)
    for name, text, value in (
        ("num_queue_reqs", "Requests that wait.", queued),
        ("num_running_reqs", "Requests that run.", running),
        ("token_usage", "Share of KV pages in use.", used / room if room else 0),
    ):
        family = GaugeMetricFamily(f"sglang:{name}", text, labels=["model_name"])
        family.add_metric([model], value)
        yield family

"""The result file. `bench serve` and `simulate` write it, and `bench report` reads it."""

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from pdserve.bench.workload.files import read_text
from pdserve.common.errors import UsageError
from pdserve.common.request import Timings

RESULT_VERSION = 1  # a new field has a default, so older files still open; any other change raises this

T = TypeVar("T")


class Record(Struct, gc=False):
    """One request. Its latencies run from `due_s`, whenever it was really sent."""

    conversation: int
    turn: int
    due_s: float
    input_tokens: int
    wanted_tokens: int
    output_tokens: int = 0
    cached_tokens: int | None = None
    status: Literal["ok", "refused", "failed"] = "ok"
    error: str | None = None
    send_lag_ms: float = 0.0
    ttft_ms: float | None = None
    second_token_ms: float | None = None  # the first ITL, which includes the hand-off's delay
    tpot_ms: float | None = None
    max_gap_ms: float | None = None  # the longest ITL
    e2e_ms: float = 0.0
    timings: Timings | None = None
    token_events: int | None = None  # fewer than `output_tokens` if the server joined tokens, or hid some
    repeat: int = 0


class Slo(Struct, frozen=True):
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    itl_ms: float | None = None
    attainment: float = 0.9

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set, by the field of a record that each bounds."""
        limits = {"ttft_ms": self.ttft_ms, "tpot_ms": self.tpot_ms, "max_gap_ms": self.itl_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def misses(self, record: Record) -> list[str]:
        """Why a request does not count as good. A reply of one token has no TPOT or ITL."""
        if record.status != "ok":
            return [record.status]
        return [name for name, limit in self.limits.items() if (getattr(record, name) or 0) > limit]


class LatencyStats(Struct):
    """Percentiles over the completed requests; all null if there were none."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


class Summary(Struct):
    requests: int
    completed: int
    failed: int  # everything that did not complete, refusals included
    refused: int
    duration_s: float
    throughput_rps: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float | None
    attainment: float
    goodput_rps: float
    misses: dict[str, int]  # a request may miss in several ways
    ttft_ms: LatencyStats
    second_token_ms: LatencyStats
    tpot_ms: LatencyStats
    max_gap_ms: LatencyStats
    e2e_ms: LatencyStats
    stages_ms: dict[str, float] | None  # means of queue, prefill, other and transfer, from a pdserve server


class GeneratorStats(Struct):
    """How well the load generator kept up."""

    send_lag_p99_ms: float
    loop_lag_p99_ms: float
    loop_lag_max_ms: float
    cpu_share: float
    bottleneck: bool


class WorkerUse(Struct):
    """What one simulated worker did with its time."""

    id: str
    role: str
    busy_share: float
    link_busy_share: float
    peak_pool_share: float
    prompt_tokens_computed: int
    tokens_generated: int


class Growth(Struct):
    """A latency that was still rising when a run ended, because the server was falling behind."""

    latency: str  # the field of a record
    from_ms: float  # its mean early in the run
    to_ms: float
    needed_s: float  # a run this long would show whether it levels off within the SLOs


class Run(Struct, kw_only=True):
    rate: float | None = None
    concurrency: int | None = None
    summary: Summary
    warnings: list[str] = []
    generator: GeneratorStats | None = None
    workers: list[WorkerUse] | None = None
    decisions: dict[str, int] | None = None  # a simulated router's, by reason
    growth: Growth | None = None
    repeats: list[Summary] = []  # of each repeat, if there were several; `summary` covers them all
    intervals: dict[str, tuple[float, float]] = {}  # 95% confidence, of a figure's mean over the repeats
    requests: list[Record] = []

    @property
    def load(self) -> float:
        """What a sweep varies."""
        return self.concurrency or self.rate or 0


class Interrupted(KeyboardInterrupt):
    """A signal cut a run short. `run` has the requests that had ended."""

    def __init__(self, run: Run) -> None:
        self.run = run


class Sweep(Struct):
    max_rate: float | None  # the highest rate that met the SLOs, with no failing rate below it
    bracketed: bool  # a higher rate was seen to fail
    runs: list[Run]  # by rising load
    max_concurrency: int | None = None  # in place of `max_rate`, if the sweep was over concurrency

    @property
    def max_load(self) -> float | None:
        return self.max_concurrency or self.max_rate


class Result(Run, kw_only=True):
    """One run; after a sweep, the run at its highest passing rate, or else at its lowest."""

    version: int = RESULT_VERSION
    simulated: bool
    label: str
    workload: str
    slo: Slo
    settings: dict[str, Any] = {}
    started_at: str | None = None  # in ISO 8601; null for a simulation, which does not depend on the day
    sweep: Sweep | None = None

    @property
    def runs(self) -> list[Run]:
        return self.sweep.runs if self.sweep else [self]


class _Header(Struct):
    version: int


def read_versioned(path: str, kind: type[T], version: int, description: str) -> T:
    text = read_text(path)
    try:
        found = msgspec.json.decode(text, type=_Header).version
        if found != version:
            raise UsageError(f"{path} has format version {found}, not {version}: make it again")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not {description} ({error}): give such a file") from None


def read_result(path: str) -> Result:
    return read_versioned(path, Result, RESULT_VERSION, "a result of `bench serve` or `simulate`")

"""Finds the layout with most goodput: the highest rate at which enough requests meet the SLOs.

1. Arithmetic gives each layout a ceiling.
2. Short simulations find the best split and the best co-located layout, by the same rule. Each other
   layout gets one try at beating the leader of its kind, unless its ceiling rules that out, or a layout
   that was stronger in the limiting stage has already failed.
3. The two leaders are searched again on longer runs, which decide between them.
4. Time that is left narrows the figures of the others, and gives close rivals a long run too.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct

from pdserve.bench.forks import Forks
from pdserve.bench.results.format import Run, Slo
from pdserve.bench.results.sweep import passes
from pdserve.bench.workload.shape import Schedule
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError
from pdserve.sim.arithmetic import Arithmetic
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout
from pdserve.sim.replay import Simulation

COLOCATED_CHUNKS = (128, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
SPLIT_CHUNKS = (512, 2048, 8192)  # a smaller last chunk leaves less to send after prefill ends
LARGEST_CELL = 16  # a larger cluster is planned as copies of one this size
TOLERANCE, ROUGH_TOLERANCE = 0.03, 0.12
NEGLIGIBLE = 1 / 100  # of a ceiling
DECODE_STAGES = ("decode", "hand-off gap", "chunks stall decodes")
SCREENING_SHARE = 0.5  # of the time limit
LONG_RUN = 4  # times a short one
# The simulator's own speed, in seconds for a prompt token and for an output token. It sizes the runs.
PROMPT_COST, OUTPUT_COST = 0.5e-6, 7e-6
SHORT_RUNS = 60  # that fit in the time limit
SHORT_RUN_SECONDS = 4.5  # at most, so that a longer limit buys more runs
FEWEST_REQUESTS, MOST_REQUESTS = 100, 4000
FULL_POOL, BUSY_LINK = 0.97, 0.6  # utilisation above which each counts as the bottleneck


@dataclass(eq=False)
class Bracket:
    """What is known of one layout's goodput on one workload."""

    layout: Layout
    workload: Workload
    ceiling: float
    stage: str
    high: float  # the lowest rate that failed, or else the ceiling
    low: float = 0.0  # the highest that passed
    probes: int = 0
    hint: float | None = None  # where to look first

    def is_open(self, tolerance: float) -> bool:
        return self.high > max(self.low * (1 + tolerance) * (1 + 1e-9), self.ceiling * NEGLIGIBLE)

    def next_rate(self) -> float:
        """Step away from the first guess in growing strides until one crosses the limit, then bisect."""
        if not self.probes:
            highest = self.high / (1.2 if self.high < self.ceiling else 1 + TOLERANCE)
            return min(self.hint or self.ceiling * 0.7, highest)
        stride = (1.08 if self.hint else 1.3) ** self.probes
        if not self.low:
            return self.high / stride
        return min(self.low * stride, math.sqrt(self.low * self.high))


Trials = Iterator[tuple[Bracket, float]]  # layouts and rates to simulate, most useful first


class Outcome(Struct):
    passed: bool
    stage: str = ""  # what made it fail


def probe(setup: ClusterSpec, layout: Layout, schedule: Schedule, slo: Slo) -> Outcome:
    run = Simulation(setup, layout, slo).run(schedule, give_up=True)
    if run.summary.requests == schedule.requests and passes(run, slo):
        return Outcome(True)
    return Outcome(False, limiting_stage(run, slo))


def limiting_stage(run: Run, slo: Slo) -> str:
    """Judged from the commonest kind of SLO miss, and from how busy the pools and links were."""
    misses, workers = run.summary.misses, run.workers or []
    reason = max(misses, key=lambda name: misses[name])
    full = {worker.role for worker in workers if worker.peak_pool_share > FULL_POOL}
    if reason == "failed":
        return "requests too long"
    if any(worker.role == "colocated" for worker in workers):
        if reason == "max_gap_ms":
            return "chunks stall decodes"
        return "decode" if reason == "tpot_ms" else "KV memory" if full else "prefill"
    if max(worker.link_busy_share for worker in workers) > BUSY_LINK:
        return "link"
    if "decode" in full:
        return "decode: KV memory"
    if reason in ("ttft_ms", "refused"):
        return "prefill"
    late = [record for record in run.requests if reason in slo.misses(record)]
    at_handoff = sum(1 for record in late if record.second_token_ms == record.max_gap_ms)
    return "hand-off gap" if reason == "max_gap_ms" and 2 * at_handoff > len(late) else "decode"


def layouts(workers: int) -> list[Layout]:
    colocated = [Layout(0, 0, workers, chunk) for chunk in COLOCATED_CHUNKS]
    return colocated + [
        Layout(count, workers - count, 0, chunk) for count in range(1, workers) for chunk in SPLIT_CHUNKS
    ]


class CapacityPlanner:
    def __init__(
        self, setup: ClusterSpec, workload: Workload, slo: Slo, gpus: int, seconds: float, jobs: int
    ) -> None:
        self.gpus, self.tp_size = gpus, setup.hardware.tp_size
        if gpus % self.tp_size:
            raise UsageError(f"--gpus {gpus} is not a multiple of --tp-size {self.tp_size}: change one")
        self.workers = gpus // self.tp_size
        self.cell = min(self.workers, LARGEST_CELL)  # workers that are simulated
        self.cell_gpus = self.cell * self.tp_size
        self._setup, self._slo, self._seconds, self._jobs = setup, slo, seconds, jobs
        requests = workload.config.num_requests
        short = _short_run(workload, seconds)
        self.short = workload.excerpt(min(short, requests or short))
        self.long = workload.excerpt(requests or short * LONG_RUN)
        self.screened = self._brackets(self.short)
        self.confirmed: list[Bracket] = []
        self.complete = False  # both the split and the co-located search ended before its time ran out

    def run(self, began: float, report: Callable[[str], None]) -> None:
        """`began` is when the time limit started, on the monotonic clock."""
        end, search = began + self._seconds, partial(self._search, report=report)
        screening = partial(_contests, self.screened)
        screened = search(screening, began + self._seconds * SCREENING_SHARE)
        if self.long.schedule(1).requests <= self.short.schedule(1).requests:
            self.complete = search(screening, end)
            search(self._rough, end)
            return
        if any(not _leader(kind).low for kind in _kinds(self.screened)):
            screened = search(screening, (time.monotonic() + end) / 2)
        self.confirmed = self._brackets(self.long)
        longer = dict(zip(self.screened, self.confirmed, strict=True))
        leaders = [leader for kind in _kinds(self.screened) if (leader := _leader(kind)).low]
        for leader in leaders:
            longer[leader].hint = leader.low * 0.9  # a short run overstates goodput
        finalists = [longer[leader] for leader in leaders]
        self.complete = search(partial(_narrowing, finalists, TOLERANCE), end) and screened
        search(self._rough, (time.monotonic() + end) / 2)
        for short, long in longer.items():
            if not long.probes and short.high < long.high:
                long.high, long.stage = short.high, short.stage
        search(partial(_contests, self.confirmed), end)
        search(self._rough, end)

    def scale_up(self, layout: Layout) -> Layout:
        """A simulated layout, scaled to all of the GPUs."""
        if layout.colocated:
            return replace(layout, colocated=self.workers)
        prefill = round(layout.prefill * self.workers / self.cell)
        return replace(layout, prefill=prefill, decode=self.workers - prefill)

    def _brackets(self, workload: Workload) -> list[Bracket]:
        arithmetic = Arithmetic(self._setup, workload.schedule(1), self._slo, self.cell)
        ceilings = [(layout, arithmetic.ceiling(layout)) for layout in layouts(self.cell)]
        return [Bracket(layout, workload, rate, stage, high=rate) for layout, (rate, stage) in ceilings]

    def _rough(self) -> Trials:
        """Figures for the table: each co-located chunk size, and each split's best, if worth a trial."""
        rows: dict[tuple[int, int], Bracket] = {}
        for each in sorted(self.screened, key=lambda each: (-each.low, -each.high)):
            layout = each.layout
            rows.setdefault((layout.prefill, layout.colocated and layout.chunked_prefill_size), each)
        return _narrowing([each for each in rows.values() if each.high < each.ceiling], ROUGH_TOLERANCE)

    def _search(self, wanted: Callable[[], Trials], deadline: float, report: Callable[[str], None]) -> bool:
        """Run the wanted trials in order. Returns True when none is left, and False if time runs out."""
        with closing(Forks[tuple[Bracket, float], Outcome](Outcome)) as running:
            while time.monotonic() < deadline:
                for bracket, rate in wanted():
                    busy = [each for each, _ in running.keys]
                    if len(busy) < self._jobs and bracket not in busy:
                        running.start((bracket, rate), partial(self._probe, bracket, rate))
                if not running.keys:
                    return True
                if finished := running.next(deadline):
                    (bracket, rate), outcome = finished
                    self._learn(bracket, rate, outcome)
                    verdict = "meets the SLOs" if outcome.passed else f"misses ({outcome.stage})"
                    name = self.scale_up(bracket.layout).name
                    report(f"{name} at {rate / self.cell_gpus:.3g}/s a GPU {verdict}")
        return next(wanted(), None) is None

    def _learn(self, bracket: Bracket, rate: float, outcome: Outcome) -> None:
        bracket.probes += 1
        if outcome.passed:
            bracket.low, bracket.high = rate, bracket.high if bracket.high > rate else bracket.ceiling
            return
        for each in self.screened if bracket in self.screened else self.confirmed:
            weaker = each is bracket or _no_stronger(each.layout, bracket.layout, outcome.stage)
            if weaker and each.low < rate < each.high:
                each.high, each.stage = rate, outcome.stage

    def _probe(self, bracket: Bracket, rate: float) -> Outcome:
        return probe(self._setup, bracket.layout, bracket.workload.schedule(rate), self._slo)


def _short_run(workload: Workload, seconds: float) -> int:
    sample, cost = workload.excerpt(500).schedule(1), 0.0
    for conversation in sample.conversations:
        cost += conversation.total_tokens * len(conversation.turns) * PROMPT_COST
        cost += sum(turn.output_len for turn in conversation.turns) * OUTPUT_COST
    allowed = min(seconds / SHORT_RUNS, SHORT_RUN_SECONDS)
    return max(FEWEST_REQUESTS, min(MOST_REQUESTS, round(allowed / cost * sample.requests)))


def _no_stronger(layout: Layout, failed: Layout, stage: str) -> bool:
    """Smaller chunks favour decoding and larger ones prefill; so does having more workers for it."""
    if bool(layout.colocated) != bool(failed.colocated):
        return False
    chunk, failed_chunk = layout.chunked_prefill_size, failed.chunked_prefill_size
    if stage == "prefill":
        return layout.prefill <= failed.prefill and chunk <= failed_chunk
    return stage in DECODE_STAGES and layout.decode <= failed.decode and chunk >= failed_chunk


def _leader(kind: list[Bracket]) -> Bracket:
    return max(kind, key=lambda each: each.low)


def _kinds(brackets: list[Bracket]) -> list[list[Bracket]]:
    kinds = [[each for each in brackets if bool(each.layout.colocated) == kind] for kind in (True, False)]
    return [kind for kind in kinds if kind]


def _contests(brackets: list[Bracket]) -> Trials:
    """Split and co-located layouts take turns, so that neither is tuned harder than the other."""
    kinds = sorted(_kinds(brackets), key=lambda kind: sum(each.probes for each in kind))
    ranked = [(turn, trial) for kind in kinds for turn, trial in enumerate(_contest(kind))]
    return (trial for _, trial in sorted(ranked, key=lambda entry: entry[0]))


def _contest(kind: list[Bracket]) -> Trials:
    # Among near equals the smallest chunk goes first: if its ITL is too long, so is the others'.
    candidates = sorted(kind, key=lambda each: -each.high / each.layout.chunked_prefill_size**0.1)
    candidates = [each for each in candidates if each.is_open(TOLERANCE)]
    if not any(each.low for each in kind):  # each failure lowers the rate for all, until one passes
        bar = min((each.high / 1.2 for each in kind if each.probes), default=math.inf)
        for each in candidates:
            yield each, max(min(bar, each.next_rate()), each.ceiling * NEGLIGIBLE)
        return
    leader = _leader(kind)
    if leader in candidates:
        yield leader, leader.next_rate()
    bar = leader.low * (1 + TOLERANCE)
    for rival in candidates:
        if rival is not leader and rival.high > bar * (1 + 1e-9):
            rival.hint = bar
            yield rival, bar


def _narrowing(brackets: list[Bracket], tolerance: float) -> Trials:
    for bracket in sorted(brackets, key=lambda each: (bool(each.low), each.probes, -each.high)):
        if bracket.is_open(tolerance):
            yield bracket, bracket.next_rate()

"""Replays a schedule against a simulated cluster, keeping the records that the load generator would."""

import gc
import itertools
import math
from collections.abc import Callable

from pdserve.bench.results.format import Interrupted, Record, Run, Slo
from pdserve.bench.results.summary import TokenClock, summarise
from pdserve.bench.workload.shape import Schedule
from pdserve.common.config.routing import SloConfig
from pdserve.common.errors import Refused
from pdserve.common.request import Delta, Job, Sampling, Timings
from pdserve.sim.cluster import Cluster, ClusterSpec
from pdserve.sim.config import Layout
from pdserve.sim.timeline import MILLISECOND, SECOND, Timeline
from pdserve.sim.worker import REPLY_TOKEN


class Simulation:
    """A cluster that starts cold. Each run that follows another finds the caches as that one left them."""

    def __init__(
        self, setup: ClusterSpec, layout: Layout, slo: Slo, advance: Callable[[], None] = lambda: None
    ) -> None:
        self._setup, self._slo, self._advance = setup, slo, advance
        self._timeline = Timeline()
        limits = SloConfig(slo.ttft_ms, slo.tpot_ms, slo.itl_ms)
        self._cluster = Cluster(setup, layout, limits, self._timeline, self._on_delta)
        self._opened = self._timeline.now
        self._open: dict[str, tuple[Record, TokenClock]] = {}

    def run(self, schedule: Schedule, give_up: bool = False) -> Run:
        """With `give_up`, stop once the attainment is out of reach, and report the requests so far."""
        total = schedule.requests
        allowed = math.floor(total * (1 - self._slo.attainment) + 1e-9) if give_up else math.inf
        self._schedule, self._origin = schedule, self._timeline.now
        self._unstarted = iter(range(len(schedule.conversations)))
        self._records: list[Record] = []
        self._starts: dict[int, int] = {}  # when each conversation's first turn was due
        self._missed = 0
        for index in itertools.islice(self._unstarted, schedule.concurrency):
            self._schedule_turn(index, 0, self._origin + round(schedule.conversations[index].at * SECOND))
        thresholds = gc.get_threshold()
        gc.set_threshold(200_000, 50, 1000)  # collections would walk every long prompt again and again
        try:
            self._timeline.run(until=lambda: len(self._records) == total or self._missed > allowed)
        except KeyboardInterrupt:
            if self._records:
                raise Interrupted(self._so_far()) from None
            raise
        finally:
            gc.set_threshold(*thresholds)
        return self._so_far()

    def _so_far(self) -> Run:
        records = sorted(self._records, key=lambda record: (record.conversation, record.turn))
        duration = max(1, self._timeline.now - self._opened)
        return Run(
            rate=self._schedule.rate,
            concurrency=self._schedule.concurrency,
            summary=summarise(records, self._slo),
            workers=[worker.use(duration) for worker in self._cluster.workers.values()],
            decisions=self._cluster.decisions,
            requests=records,
        )

    def _schedule_turn(self, index: int, number: int, due: int) -> None:
        turns, profile = self._schedule.conversations[index].turns, self._setup.profile
        length = sum(turn.new_tokens + turn.output_len for turn in turns[:number]) + turns[number].new_tokens
        record = Record(index, number, (due - self._origin) / SECOND, length, turns[number].output_len)
        self._starts.setdefault(index, due)
        overhead = profile.request_ms + profile.prompt_token_us * length / 1000
        self._timeline.at(due + round(overhead * MILLISECOND), self._start, record)

    def _start(self, record: Record) -> None:
        prompt: list[int] = []
        for number, turn in enumerate(self._schedule.conversations[record.conversation].turns):
            for key, tokens in turn.pieces:
                prompt += [REPLY_TOKEN + 1 + key] * tokens
            if number == record.turn:
                break
            prompt += [REPLY_TOKEN] * turn.output_len
        job = Job(f"{record.conversation}.{record.turn}", prompt, Sampling(record.wanted_tokens))
        self._open[job.id] = record, TokenClock()
        try:
            self._cluster.start(job)
        except Refused as refusal:
            record.status = "refused" if refusal.status in (429, 503) else "failed"
            record.error = f"HTTP {refusal.status}: {refusal.message}"
            self._end(job.id)

    def _on_delta(self, job_id: str, delta: Delta, timings: Timings, arrived: int, jumped: bool) -> None:
        record, clock = self._open[job_id]
        now = (arrived - self._origin) / SECOND
        record.output_tokens += len(delta.tokens)
        if jumped:
            clock.last = now
        elif delta.tokens:
            clock.tick(now)
        if delta.prompt:
            record.cached_tokens = delta.prompt.cached_tokens
        if delta.failure:
            record.status, record.error = "failed", delta.failure.message
        if delta.finish or delta.failure:
            record.timings = timings
            self._end(job_id)

    def _end(self, job_id: str) -> None:
        record, clock = self._open.pop(job_id)
        now = self._timeline.now
        clock.fill(record, (now - self._origin) / SECOND)
        self._records.append(record)
        self._missed += bool(self._slo.misses(record))
        self._advance()
        turns, following = self._schedule.conversations[record.conversation].turns, record.turn + 1
        if following < len(turns):
            earliest = self._starts[record.conversation] + round(turns[following].not_before * SECOND)
            due = max(earliest, now + round(turns[following].think * SECOND))
            self._schedule_turn(record.conversation, following, due)
        elif (index := next(self._unstarted, None)) is not None:
            self._schedule_turn(index, 0, now)

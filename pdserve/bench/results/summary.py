"""From token times to a record, and from records to a summary."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from pdserve.bench.results.format import LatencyStats, Record, Slo, Summary


class TokenClock:
    """Keeps just what a record needs of the times at which tokens arrived."""

    __slots__ = ("arrivals", "first", "last", "longest", "second")

    def __init__(self) -> None:
        self.arrivals = 0
        self.first = self.second = self.last = self.longest = 0.0

    def tick(self, now: float) -> None:
        if not self.arrivals:
            self.first = self.last = now
        if self.arrivals < 2:
            self.second = now
        if now - self.last > self.longest:
            self.longest = now - self.last
        self.last = now
        self.arrivals += 1

    def fill(self, record: Record, ended: float) -> None:
        """Set the latencies of a record whose `output_tokens` is known. An arrival may bring several."""
        record.e2e_ms = _ms(ended - record.due_s)
        if self.arrivals:
            record.ttft_ms = _ms(self.first - record.due_s)
        if self.arrivals and record.output_tokens > 1:
            record.second_token_ms = _ms(self.second - self.first)
            record.tpot_ms = _ms((self.last - self.first) / (record.output_tokens - 1))
            record.max_gap_ms = _ms(self.longest)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def latency_stats(values: Iterable[float | None]) -> LatencyStats:
    known = np.array([value for value in values if value is not None])
    if not known.size:
        return LatencyStats()
    figures = (known.mean(), *np.percentile(known, [50, 90, 99]), known.max())
    return LatencyStats(*(round(float(figure), 3) for figure in figures))


def summarise(records: Sequence[Record], slo: Slo) -> Summary:
    """Rates are over the time from the first request's being due to the last one's end."""
    done = [record for record in records if record.status == "ok"]
    misses = [slo.misses(record) for record in records]
    good = misses.count([])
    start = min(record.due_s for record in records)
    duration = max(max(record.due_s + record.e2e_ms / 1000 for record in records) - start, 1e-9)
    input_tokens = sum(record.input_tokens for record in done)
    cached = [record.cached_tokens for record in done if record.cached_tokens is not None]
    return Summary(
        requests=len(records),
        completed=len(done),
        failed=len(records) - len(done),
        refused=sum(record.status == "refused" for record in records),
        duration_s=duration,
        throughput_rps=len(done) / duration,
        input_tokens_per_s=input_tokens / duration,
        output_tokens_per_s=sum(record.output_tokens for record in done) / duration,
        cached_share=sum(cached) / input_tokens if cached and input_tokens else None,
        attainment=good / len(records),
        goodput_rps=good / duration,
        misses=dict(Counter(reason for reasons in misses for reason in reasons)),
        ttft_ms=latency_stats(record.ttft_ms for record in done),
        second_token_ms=latency_stats(record.second_token_ms for record in done),
        tpot_ms=latency_stats(record.tpot_ms for record in done),
        max_gap_ms=latency_stats(record.max_gap_ms for record in done),
        e2e_ms=latency_stats(record.e2e_ms for record in done),
        stages_ms=_stages(done),
    )


def _stages(records: Sequence[Record]) -> dict[str, float] | None:
    """Queue, prefill and other add up to TTFT; the transfer comes after it."""
    timed = [(record.timings, record.ttft_ms or 0) for record in records if record.timings]
    if not timed:
        return None
    queue = fmean(timings.queue_ms or 0 for timings, _ in timed)
    prefill = fmean(timings.prefill_ms or 0 for timings, _ in timed)
    return {
        "queue": queue,
        "prefill": prefill,
        "other": max(0.0, fmean(ttft for _, ttft in timed) - queue - prefill),
        "transfer": fmean(timings.transfer_ms or 0 for timings, _ in timed),
    }

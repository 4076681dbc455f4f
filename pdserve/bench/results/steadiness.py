"""Finds runs in which the server was falling behind.

A server that is a little too slow meets its SLOs for a while, since its queue needs time to grow. The
backlog shows as a TTFT that keeps rising, or, while the batch still has room, as a TPOT that does.
"""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from pdserve.bench.results.format import Growth, Record, Slo

MIN_REQUESTS = 20
MIN_SLOPE = 0.01  # seconds of delay added each second, which is about the share of overload
MIN_BACKLOG = 5  # requests; fewer pile up by chance
MIN_RISE = {"ttft_ms": 1.1, "tpot_ms": 1.25}  # from the second quarter to the last
STANDARD_ERRORS = 3
# A server hides an overload while its batch fills, which takes several times as long as a request.
MIN_LIFETIMES, ADVISED_LIFETIMES = 10, 30


def _first_turns(records: Sequence[Record]) -> list[Record]:
    """Later turns have longer prompts, and wait for earlier ones."""
    done = [record for record in records if record.status == "ok" and not record.turn]
    return sorted(done, key=lambda record: record.due_s)


def find_growth(records: Sequence[Record], slo: Slo) -> Growth | None:
    """For one run at a rate. None if it was steady, or has too few requests to tell."""
    done = _first_turns(records)
    if len(done) < MIN_REQUESTS:
        return None
    start, end = done[0].due_s, done[-1].due_s
    # The batch fills at the start and empties at the end, so TPOT there says nothing.
    lifetime = median(record.e2e_ms for record in done) / 1000
    middle = [record for record in done if start + lifetime / 2 <= record.due_s <= end - lifetime]
    tokens = median(record.output_tokens for record in done)
    limits = {"ttft_ms": slo.ttft_ms, "tpot_ms": slo.tpot_ms or slo.itl_ms}
    for name, sample, weight in (("ttft_ms", done, 1), ("tpot_ms", middle, tokens)):
        if rise := _rise(sample, name, weight):
            first, last, ms_per_second = rise
            until_missed = (end - start) + max(0, (limits[name] or 0) - last) / ms_per_second
            needed = max(3 * (end - start), 1.5 * until_missed / slo.attainment)
            return Growth(name, round(first, 3), round(last, 3), math.ceil(needed))
    return None


def _rise(records: Sequence[Record], name: str, weight: float) -> tuple[float, float, float] | None:
    """The means of the first and last quarters and the slope, if the latency rose to the very end.

    `weight` is how many times a request waits for this latency.
    """
    points = np.array([(each.due_s, value) for each in records if (value := getattr(each, name)) is not None])
    if len(points) < MIN_REQUESTS:
        return None
    quarters = np.array_split(points, 4)
    times, means = np.array([quarter.mean(axis=0) for quarter in quarters]).T
    if times[3] <= times[1]:
        return None
    gain = means[3] - means[1]
    slope = gain / (times[3] - times[1])
    overload = slope * weight / 1000
    error = math.sqrt(sum(quarters[n][:, 1].var() / len(quarters[n]) for n in (1, 3)))
    is_sustained = means[0] < means[2] and min(means[2] - means[1], means[3] - means[2]) > gain / 8
    is_large = overload > max(MIN_SLOPE, MIN_BACKLOG / len(points)) and means[3] > MIN_RISE[name] * means[1]
    if is_sustained and is_large and gain > STANDARD_ERRORS * error:
        return float(means[0]), float(means[3]), float(slope)
    return None


def seconds_needed(records: Sequence[Record]) -> int | None:
    """How long a run should be, if this one was too short for a queue to show."""
    done = _first_turns([record for record in records if not record.repeat])
    if len(done) < MIN_REQUESTS:
        return None
    lifetime = median(record.e2e_ms for record in done) / 1000
    is_short = done[-1].due_s - done[0].due_s < MIN_LIFETIMES * lifetime
    return math.ceil(ADVISED_LIFETIMES * lifetime) if is_short else None

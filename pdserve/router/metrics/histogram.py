"""A histogram of durations, which gives both the percentiles of /status and the buckets of /metrics.

prometheus-client's cannot record many tokens in one call, and one call for each token is too slow for a
router. It also has no percentiles, and cannot be added to another to cover a window of time.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec import Struct

from pdserve.observe.metrics import BUCKETS

Key = TypeVar("Key")

# Twenty steps to each power of ten, from 0.1 ms to 1,000 s: each about 12% wide. They include BUCKETS.
_STEPS = (100, 112, 125, 140, 160, 180, 200, 224, 250, 280, 315, 355, 400, 450, 500, 560, 630, 710, 800, 900)
BOUNDS = (*(float(f"{step}e{power}") for power in range(-6, 1) for step in _STEPS), 1000.0)


def add_counts(total: dict[Key, int], more: Mapping[Key, int]) -> None:
    for key, count in more.items():
        total[key] = total.get(key, 0) + count


class Histogram(Struct, array_like=True):
    counts: dict[int, int] = {}  # by the index of the bucket's upper bound; empty buckets are left out
    seconds: float = 0.0

    @classmethod
    def of(cls, durations: Iterable[float]) -> "Histogram":
        histogram = cls()
        for seconds, count in Counter(durations).items():  # the tokens of one step have the same ITL
            histogram.observe(seconds, count)
        return histogram

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    def observe(self, seconds: float, count: int = 1) -> None:
        bucket = bisect_left(BOUNDS, seconds)
        self.counts[bucket] = self.counts.get(bucket, 0) + count
        self.seconds += seconds * count

    def add(self, other: "Histogram") -> None:
        add_counts(self.counts, other.counts)
        self.seconds += other.seconds

    def quantile(self, fraction: float) -> float | None:
        """Interpolated within its bucket; None if nothing was observed."""
        rank = fraction * self.count
        for bucket, count in sorted(self.counts.items()):
            if rank <= count:
                low = BOUNDS[bucket - 1] if bucket else 0.0
                return low + (BOUNDS[min(bucket, len(BOUNDS) - 1)] - low) * rank / count
            rank -= count
        return None

    def cumulative(self) -> list[tuple[str, float]]:
        """The buckets in Prometheus's form."""
        buckets: list[tuple[str, float]] = []
        below = 0
        for bucket, bound in enumerate(BOUNDS):
            below += self.counts.get(bucket, 0)
            if bound in BUCKETS:
                buckets.append((str(bound), below))
        return [*buckets, ("+Inf", self.count)]

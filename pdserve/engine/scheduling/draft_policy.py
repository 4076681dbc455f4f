"""Adaptive speculation: the draft length (*width*) with the most expected tokens a second, which may be 0.

Both inputs are measured while serving. The acceptance rate is an EMA. A round's cost is its time divided by
that of a plain decode step of about the same batch size, run just before it. When no width pays, an
occasional *probe* round checks whether acceptance has improved.
"""

import itertools
import statistics
from collections import deque
from dataclasses import dataclass, field

ROUND_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
ROUND_TOKENS = 320  # beyond this a step is compute-bound, so verifying drafts is no longer nearly free
WIDTHS = (1, 2, 3, 4, 7, 11)

MIN_SPEEDUP = 1.03  # expected of a round, or a plain step runs instead
# Probes are limited by a token bucket, whose unit is the time of one plain step.
PROBE_SHARE = 0.005  # the credit that each step adds
MIN_PROBE_COST = 0.1
MAX_PROBE_CREDIT = 3.0
TIMED_ROUNDS = 3  # only this many rounds after a plain step are timed against it
MIN_TIMINGS = 2  # of a width, before its measured cost is used
TIMING_SHARE = 0.01  # the throughput given up to plain steps that only refresh the baseline
MIN_ROUNDS_IN_A_ROW = 8  # between two such steps
TIMING_TTL = 4096  # steps; timings expire so that a width which once looked slow is tried again


@dataclass(frozen=True)
class RoundSizes:
    """The rounds that a worker can run. Each is padded to one of these rows and widths, a width in drafts."""

    most_drafts: int
    max_sequences: int
    max_tokens: int

    @property
    def rows(self) -> list[int]:
        sizes = sorted({min(size, self.max_sequences) for size in ROUND_ROWS})
        return [size for size in sizes if self._fits(size, 1)]

    def widths(self, rows: int) -> list[int]:
        padded = next((size for size in self.rows if size >= rows), None)
        widths = sorted({min(width, self.most_drafts) for width in (*WIDTHS, self.most_drafts)})
        return [width for width in widths if padded and self._fits(padded, width)]

    def _fits(self, rows: int, width: int) -> bool:
        return rows * (width + 1) <= min(ROUND_TOKENS, self.max_tokens)


class AcceptanceRate:
    """An EMA over about `memory` drafts, of those whose predecessor was accepted."""

    PRIOR_TRIES = 4

    def __init__(self, memory: int) -> None:
        self._decay = 1 - 1 / memory
        self._hits = self._tries = 0.0

    def record(self, hit: bool) -> None:
        self._hits = self._hits * self._decay + (1 if hit else 0)
        self._tries = self._tries * self._decay + 1

    def decay(self) -> None:
        self._hits *= self._decay
        self._tries *= self._decay

    def estimate(self, prior: float) -> float:
        return (self._hits + prior * self.PRIOR_TRIES) / (self._tries + self.PRIOR_TRIES)


@dataclass
class _Cost:
    ratios: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    timed_at: int = 0


def size_class(rows: int) -> int:
    return next(size for size in ROUND_ROWS if size >= rows)


class DraftPolicy:
    """It sees only decode-only steps that are small enough to be rounds. Width 0 is a plain step."""

    def __init__(self) -> None:
        self._costs: dict[tuple[int, int], _Cost] = {}
        self._steps = 0
        self._credit = 0.0
        self._planned_since_plain = (0, 0)  # the size class of that plain step, and rounds since
        self._plain: deque[float] = deque(maxlen=3)  # seconds of the latest plain steps in a row
        self._completed_since_plain = (0, 0)

    def choose(self, rows: int, widths: list[int], probs: list[list[float]]) -> int:
        """`probs[row][i]` is the probability of draft i being accepted, given that those before it are."""
        size, longest = size_class(rows), max(map(len, probs), default=0)
        gains = [0.0] * longest
        for row in probs:
            for index, prob in enumerate(itertools.accumulate(row, lambda a, b: a * b)):
                gains[index] += prob / rows
        # Widths are tried from the narrowest up, so that poor acceptance is discovered cheaply.
        widest_timed = max(
            (width for width in widths if self._timings(size, width) >= MIN_TIMINGS), default=0
        )
        best, best_rate = 0, MIN_SPEEDUP
        for width, narrower in zip(widths, [0, *widths], strict=False):
            rate = (1 + sum(gains[:width])) / self._cost(size, width)
            if narrower < longest and narrower <= widest_timed and rate > best_rate:
                best, best_rate = width, rate
        timed_size, rounds = self._planned_since_plain
        if self._timings(size, best) < TIMED_ROUNDS:  # still being timed, so it needs a recent plain step
            return best if timed_size == size and rounds < TIMED_ROUNDS else 0
        # Refresh the baseline with a plain step: more often when rounds gain little, as it then costs little.
        return best if rounds < max(MIN_ROUNDS_IN_A_ROW, (1 - 1 / best_rate) / TIMING_SHARE) else 0

    def probe(self, rows: int, width: int, catches_up: bool) -> bool:
        """Whether there is credit for a probe of this width. If so, it is spent."""
        loss = max(self._cost(size_class(rows), width) - 1, MIN_PROBE_COST) * (2 if catches_up else 1)
        if self._planned_since_plain[1] >= TIMED_ROUNDS or self._credit < min(loss, MAX_PROBE_CREDIT):
            return False
        self._credit -= loss
        return True

    def credit_accepted(self, tokens_per_row: float) -> None:
        """Each accepted draft saves a step, so a successful probe soon pays for the next one."""
        self._credit += tokens_per_row

    def planned(self, rows: int, width: int) -> None:
        size, rounds = self._planned_since_plain
        self._planned_since_plain = (size, rounds + 1) if width else (size_class(rows), 0)
        self._credit = min(self._credit + PROBE_SHARE, MAX_PROBE_CREDIT)
        self._steps += 1
        if self._steps % (TIMING_TTL // 64) == 0:
            oldest = self._steps - TIMING_TTL
            self._costs = {key: cost for key, cost in self._costs.items() if cost.timed_at > oldest}

    def timed(self, rows: int, width: int, seconds: float) -> None:
        size, (timed_size, rounds) = size_class(rows), self._completed_since_plain
        if not width:
            if rounds or size != timed_size:
                self._plain.clear()
            self._plain.append(seconds)
            self._completed_since_plain = (size, 0)
            return
        self._completed_since_plain = (timed_size, rounds + 1)
        if size == timed_size and rounds < TIMED_ROUNDS and min(self._plain) > 0:
            cost = self._costs.setdefault((size, width), _Cost())
            cost.ratios.append(seconds / min(self._plain))
            cost.timed_at = self._steps

    def _timings(self, size: int, width: int) -> int:
        cost = self._costs.get((size, width))
        return len(cost.ratios) if cost else 0

    def _cost(self, size: int, width: int) -> float:
        """In plain steps. Until a width has been timed it is taken to be cheap, so that it gets tried."""
        if not width:
            return 1.05
        cost = self._costs.get((size, width))
        if cost and len(cost.ratios) >= MIN_TIMINGS:
            return max(1.0, statistics.median(cost.ratios))
        return self._cost(size, width - 1) + 0.05

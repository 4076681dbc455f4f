"""How many drafts a step should verify: the number that gives the most tokens a second, which may be none.

Both sides of that are measured while serving. Acceptance is a running share of hits. A round's cost is
its time over that of a plain step of about as many rows, taken just before it.
"""

import itertools
import statistics
from collections import deque
from dataclasses import dataclass, field

ROUND_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
ROUND_TOKENS = 320  # beyond this a step is bound by arithmetic, and drafts no longer ride for free
WIDTHS = (1, 2, 3, 4, 7, 11)

MARGIN = 1.03  # the least expected speed-up that is worth a round
PROBE_SHARE = 0.005  # of the time, spent on rounds that are not expected to pay, to notice when they would
LEAST_LOSS = 0.1  # of a plain step: what a probe is charged however cheap it looks
MOST_CREDIT = 3.0  # plain steps' worth of probes that can be saved up
TIMED_ROUNDS = 3  # after a plain step, those that are compared with it
TRUSTED = 2  # timings of a width, before they count
TIMING_SHARE = 0.01  # of the time, lost to plain steps that are run only to be timed
FEWEST_IN_A_ROW = 8  # rounds, before such a step
FORGET_AFTER = 4096  # steps; a width that once looked slow then gets another try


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


class HitRate:
    """The share of drafts accepted, of those whose predecessor was, over about the last `memory`."""

    PRIOR_TRIES = 4

    def __init__(self, memory: int) -> None:
        self._kept = 1 - 1 / memory
        self._hits = self._tries = 0.0

    def record(self, hit: bool) -> None:
        self._hits = self._hits * self._kept + hit
        self._tries = self._tries * self._kept + 1

    def fade(self) -> None:
        self._hits *= self._kept
        self._tries *= self._kept

    def estimate(self, prior: float) -> float:
        return (self._hits + prior * self.PRIOR_TRIES) / (self._tries + self.PRIOR_TRIES)


@dataclass
class _Cost:
    ratios: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    timed_at: int = 0


def _size_class(rows: int) -> int:
    return next(size for size in ROUND_ROWS if size >= rows)


class DraftPolicy:
    """Sees only steps of decodes that could have been rounds. Width 0 is a plain step."""

    def __init__(self) -> None:
        self._costs: dict[tuple[int, int], _Cost] = {}
        self._steps = 0
        self._credit = 0.0
        self._planned_since_plain = (0, 0)  # the size class of that plain step, and rounds since
        self._plain: deque[float] = deque(maxlen=3)  # seconds of the latest plain steps in a row
        self._landed_since_plain = (0, 0)

    def choose(self, rows: int, widths: list[int], chances: list[list[float]]) -> int:
        """`chances` has, for each row that can draft, each draft's chance if those before it are accepted."""
        size, longest = _size_class(rows), max(map(len, chances), default=0)
        gains = [0.0] * longest
        for row in chances:
            for index, chance in enumerate(itertools.accumulate(row, lambda a, b: a * b)):
                gains[index] += chance / rows
        # Widths are tried from the narrowest up, so that drafts which miss are found out cheaply.
        widest_timed = max((width for width in widths if self._timings(size, width) >= TRUSTED), default=0)
        best, best_rate = 0, MARGIN
        for width, narrower in zip(widths, [0, *widths], strict=False):
            rate = (1 + sum(gains[:width])) / self._cost(size, width)
            if narrower < longest and narrower <= widest_timed and rate > best_rate:
                best, best_rate = width, rate
        timed_size, rounds = self._planned_since_plain
        if self._timings(size, best) < TIMED_ROUNDS:
            return best if timed_size == size and rounds < TIMED_ROUNDS else 0
        # The less that rounds gain, the cheaper it is to time them again, and the more it matters.
        return best if rounds < max(FEWEST_IN_A_ROW, (1 - 1 / best_rate) / TIMING_SHARE) else 0

    def probe(self, rows: int, width: int, catches_up: bool) -> bool:
        """Whether enough time has been saved up to try a round that `choose` turned down."""
        loss = max(self._cost(_size_class(rows), width) - 1, LEAST_LOSS) * (1 + catches_up)
        if self._planned_since_plain[1] >= TIMED_ROUNDS or self._credit < min(loss, MOST_CREDIT):
            return False
        self._credit -= loss
        return True

    def repay(self, tokens_a_row: float) -> None:
        """A probe's accepted drafts win its time back, so probes that hit follow one another closely."""
        self._credit += tokens_a_row

    def planned(self, rows: int, width: int) -> None:
        size, rounds = self._planned_since_plain
        self._planned_since_plain = (size, rounds + 1) if width else (_size_class(rows), 0)
        self._credit = min(self._credit + PROBE_SHARE, MOST_CREDIT)
        self._steps += 1
        if self._steps % (FORGET_AFTER // 64) == 0:
            oldest = self._steps - FORGET_AFTER
            self._costs = {key: cost for key, cost in self._costs.items() if cost.timed_at > oldest}

    def timed(self, rows: int, width: int, seconds: float) -> None:
        size, (timed_size, rounds) = _size_class(rows), self._landed_since_plain
        if not width:
            if rounds or size != timed_size:
                self._plain.clear()
            self._plain.append(seconds)
            self._landed_since_plain = (size, 0)
            return
        self._landed_since_plain = (timed_size, rounds + 1)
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
        if cost and len(cost.ratios) >= TRUSTED:
            return max(1.0, statistics.median(cost.ratios))
        return self._cost(size, width - 1) + 0.05

"""Which rounds of speculation fit an ITL limit. A round's tokens arrive together, so its time is the ITL.

A round is predicted as a plain step's current time, times the ratio that was measured for its batch size and
width. Under load the first changes from step to step, and the second hardly does.
"""

import statistics
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.engine.scheduling.draft_policy import TIMED_ROUNDS, size_class

MARGIN = 1.1  # for errors of prediction, and for the latency between the device and the client
FIRST_DRAFT_COST = 0.33  # in plain steps: the guess on which a round of one draft is first tried
TRUSTED_TIMINGS = 3  # with fewer, a width that looks too slow may only have met a stall
RETRY_STEPS = 1024  # after which such a width is tried again
FIRST_CATCH_UP = 16  # tokens that a draft model may catch up on, until that has been timed
WEIGHTS_AS_CONTEXT = 4096  # reading the weights takes at least as long as reading so many tokens' KV


class Load(NamedTuple):
    rows: int
    context: int  # the KV tokens of all rows


@dataclass
class _Ratio:
    timings: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    timed_at: int = 0


class RoundTimes:
    def __init__(self) -> None:
        self.limit = float("inf")  # seconds; the pacer sets it before each step
        self._ratios: dict[tuple[int, int], _Ratio] = {}  # by size class and width
        self._plain: deque[float] = deque(maxlen=3)  # seconds, as the latest steps imply them
        self._load = Load(0, 0)  # of the latest of those
        self._since_plain = (0, 0)  # the size class of the latest plain step, and rounds since
        self._catch_ups: dict[int, tuple[int, float]] = {}  # tokens and seconds, for each power of two
        self._steps = 0

    @property
    def _is_paced(self) -> bool:
        """If even plain steps miss the limit, throughput is favoured, as it is for prefill chunks."""
        return self.limit < float("inf") and min(self._plain, default=0) <= self.limit

    def widths(self, load: Load, widths: list[int], in_flight: int) -> list[int]:
        """Those that fit the limit. `in_flight` is the width of the step in flight, if there is one."""
        if not self._is_paced:
            return widths
        size, plain = size_class(load.rows), self._plain_seconds(load)
        # One guess at a time, from the narrowest up: a wrong one then costs a single step, and by little.
        may_guess, fitting = not in_flight or self._measured(size, in_flight) is not None, []
        for width in widths:
            ratio = self._measured(size, width)
            if ratio is None:
                ratio, may_guess = self._guess(size, width) if may_guess else width + 1, False
            if plain * ratio * MARGIN > self.limit:
                break
            fitting.append(width)
        return fitting

    def catch_up_tokens(self, load: Load, width: int) -> int:
        """How many a draft model can catch up on, in the time that such a round leaves."""
        if not self._is_paced:
            return sys.maxsize
        size, plain = size_class(load.rows), self._plain_seconds(load)
        if not self._catch_ups:
            return FIRST_CATCH_UP
        spare = self.limit / MARGIN - plain * (self._measured(size, width) or self._guess(size, width))
        # Time grows at most in proportion to the tokens. Doubling at most keeps a noisy timing harmless.
        fitting = [(tokens, max(took, 1e-9)) for tokens, took in self._catch_ups.values() if took <= spare]
        return max((int(tokens * min(2, spare / took)) for tokens, took in fitting), default=0)

    def timed(self, load: Load, width: int, caught_up: int, seconds: float) -> None:
        """A decode-only step has completed. Width 0 is a plain step."""
        size, (plain_size, rounds) = size_class(load.rows), self._since_plain
        self._since_plain = (plain_size, rounds + 1) if width else (size, 0)
        self._steps += 1
        if (
            self._steps >= RETRY_STEPS and self._steps.bit_count() == 1
        ):  # ever more rarely, in case of a stall
            self._catch_ups.clear()
        ratio = self._measured(size, width) if width else 1.0
        has_baseline = size == plain_size and bool(self._plain) and self._plain[-1] > 0
        # Plain steps leave a draft model behind, so the very first timing may include a short catch-up.
        if caught_up > (FIRST_CATCH_UP if width == 1 and not ratio else 0):
            if has_baseline:
                extra = max(seconds - self._plain[-1] * (ratio or self._guess(size, width)), 0.0)
                self._catch_ups[caught_up.bit_length()] = caught_up, extra
        elif width and has_baseline and (rounds < TIMED_ROUNDS or ratio is None):
            entry = self._ratios.setdefault((size, width), _Ratio())
            entry.timings.append(max(1.0, seconds / self._plain[-1]))
            entry.timed_at = self._steps
        elif ratio:
            self._plain.append(seconds / ratio)
            self._load = load

    def _plain_seconds(self, load: Load) -> float:
        """An upper bound, if the load has grown. When it is too loose, a plain step runs and renews it."""
        if size_class(load.rows) != self._since_plain[0]:  # each size needs its own baseline
            return float("inf")
        longer = (load.context + WEIGHTS_AS_CONTEXT) / (self._load.context + WEIGHTS_AS_CONTEXT)
        return self._plain[-1] * max(1, load.rows / self._load.rows, longer)

    def _measured(self, size: int, width: int) -> float | None:
        entry = self._ratios.get((size, width))
        if not entry or (len(entry.timings) < TRUSTED_TIMINGS and self._steps > entry.timed_at + RETRY_STEPS):
            return None
        return statistics.median_low(entry.timings)

    def _guess(self, size: int, width: int) -> float:
        """A draft costs what it does in the nearest narrower round, or else in a smaller batch."""
        known = [key for key in self._ratios if key[0] <= size and key[1] <= width and key != (size, width)]
        if not known:
            return 1 + FIRST_DRAFT_COST * width
        nearest = max(known)
        cost = (statistics.median_low(self._ratios[nearest].timings) - 1) / nearest[1]
        return 1 + width * (cost if nearest[0] == size else max(cost, FIRST_DRAFT_COST))

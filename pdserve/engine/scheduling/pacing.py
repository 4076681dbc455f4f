"""Sizes each step's prompt chunks so that the step ends within the limits of the requests in it."""

import math
from collections import deque
from typing import NamedTuple

from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.engine.scheduling.sequence import Sequence, State
from pdserve.engine.scheduling.step_times import SMALLEST_SIZE, Chunks, StepTimes
from pdserve.engine.step import Step

HEADROOM = 1.03  # for what lies between the device and the client
WORST_ERROR = 1.5  # a step that overran by more was stalled, which no smaller chunk would have helped
EFFICIENT = 4  # times a step of decodes alone: a shorter step spends much of itself on reading weights
UNDERFILLED, PATIENCE = 0.75, 4  # this share of the time allowed, for this many steps in a row
FORGETTING = 0.995  # of an overrun, for each step
# A GPU that reaches its power limit slows by up to this much with no warning, and will do so again.
POWER_DIP, DIP_FORGETTING = 0.2, 0.9998
MEMORY_BOUND = 1.4  # times a lone decode: so short a step waits on memory, which a dip does not slow
WARNING_SECONDS = 60.0  # between warnings


class _Launched(NamedTuple):
    at: float
    rows: int
    context: int
    chunks: list[tuple[int, int]]
    verifies_drafts: bool
    allowed: float


class Pacer:
    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self.times = StepTimes(config.graph_sizes, config.chunk_tokens + config.max_running)
        self.has_limits = False  # some request has come with them
        self._scheduler = scheduler
        self._launched: deque[_Launched] = deque()
        self._lessons: deque[tuple[int, int, Chunks, float, bool]] = deque()
        self._landed_at = 0.0
        self._landed_rows: int | None = None  # if the last step had decodes alone
        self._alone = 0.0  # seconds that such a step took
        self._lost_gap: tuple[float, float] | None = None  # such a step, and the limit that it broke
        self._warning_due = 0.0
        self._underfilled = 0
        self._allowed = 0.0  # seconds for the latest step that was paced
        self._overrun = 0.0  # the worst recent error of a prediction, as a share of it
        self._dip = POWER_DIP  # the same up to that size, with a long memory

    def launched(self, step: Step, now: float) -> None:
        chunks = [(len(chunk.tokens), chunk.position) for chunk in step.chunks]
        rows, context = len(step.decode_slots), sum(step.decode_positions)
        self._launched.append(_Launched(now, rows, context, chunks, step.round is not None, self._allowed))

    def completed(self, now: float) -> None:
        at, rows, context, chunks, verifies_drafts, allowed = self._launched.popleft()
        seconds, is_repeat = now - max(at, self._landed_at), rows == self._landed_rows
        self._landed_at, self._landed_rows = now, None if chunks else rows
        if verifies_drafts or (is_repeat and not chunks):  # a run of like steps would crowd out the others
            return
        expected = self.times.predict(rows, context, chunks) if chunks else None
        error = min(seconds / expected, WORST_ERROR) - 1 if expected else 0.0
        is_surprise = error > max(self._overrun, 0.02) or error < -0.2
        self._lessons.append((rows, context, chunks, seconds, is_surprise))
        if not chunks:
            self._alone = seconds
        elif rows:  # an error in a step far shorter than allowed says little of those that fill their time
            error *= min(1.0, seconds / allowed) if allowed else 1.0
            self._overrun = max(error, self._overrun * FORGETTING)
            self._dip = max(min(error, POWER_DIP), self._dip * DIP_FORGETTING)

    def tick(self, now: float) -> None:
        scheduler = self._scheduler
        if self.times.cost:
            scheduler.cache.set_prefill_cost(self.times.cost.token)
        for seq in scheduler.waiting + scheduler.running if self.has_limits else ():
            is_waiting = seq.order.is_new and not seq.generated
            if is_waiting and seq.request.limits and now > seq.request.arrived_at + seq.request.limits.latest:
                scheduler.promote(seq)

    def warnings(self, now: float) -> list[str]:
        if not self._lost_gap or now < self._warning_due:
            return []
        (step, limit), self._lost_gap, self._warning_due = self._lost_gap, None, now + WARNING_SECONDS
        return [
            f"decodes alone took {step * 1000:.1f} ms, so the limit of {limit * 1000:g} ms was not kept: "
            "raise --slo-itl-ms, or add decode workers"
        ]

    def budget(self, now: float) -> int:
        """Prompt tokens for the next step."""
        while self._lessons:  # only now, so that a fit does not delay the tokens of a step that ran late
            self.times.learn(*self._lessons.popleft())
        most = self._scheduler.config.chunk_tokens
        if not self.has_limits:
            return most
        rows = context = 0
        limit = math.inf
        prompts: list[Sequence] = []
        for seq in self._scheduler.running:
            if seq.state is State.RUNNING and len(seq.tokens) + seq.pending - seq.planned > 1:
                prompts.append(seq)
            elif seq.incoming or (seq.state is State.RUNNING and seq.planned < seq.kv_limit):
                rows += 1  # it decodes, or will as soon as a peer's pages have come
                context += seq.planned
                if seq.request.limits and seq.request.limits.gap < limit:
                    limit = seq.request.limits.gap
        if not prompts:
            return most
        least = self.times.cost.least if self.times.cost else 0.0
        alone = self.times.predict(rows, context, ()) or 0.0
        # Steps are kept short for first tokens only as far as that is cheap; so too once the gap is lost.
        wish = max(
            EFFICIENT * max(alone, least),
            min(seq.request.limits.step if seq.request.limits else math.inf for seq in prompts),
        )
        if min(alone, self._alone) > limit:
            allowed, self._lost_gap = EFFICIENT * alone, (self._alone, limit)
        else:
            safe = max(limit / (HEADROOM + self._dip), MEMORY_BOUND * least)
            allowed = min(wish, safe, limit / (HEADROOM + self._overrun))
        if allowed == math.inf:
            return most
        self._allowed = allowed
        tokens = self._largest(rows, context, prompts, allowed)
        tokens = self._explore(tokens, rows, context, prompts[0], allowed) if tokens < most else tokens
        if not tokens and (
            not rows or self.times.cost is None or min(seq.request.due for seq in prompts) < now
        ):
            tokens = min(most, SMALLEST_SIZE)
        self._scheduler.counters.steps_paced += tokens < most
        return tokens

    def _explore(self, tokens: int, rows: int, context: int, first: Sequence, allowed: float) -> int:
        """A size that seems too slow is never run, so the belief would last. With time to spare, test it."""
        expected = self.times.predict(rows, context, [(tokens, first.planned)] if tokens else ())
        self._underfilled = self._underfilled + 1 if (expected or 0) < UNDERFILLED * allowed else 0
        if not tokens:
            self._overrun *= FORGETTING**PATIENCE
        if self._underfilled < PATIENCE:
            return tokens
        self._underfilled = 0
        size = self.times.doubtful_size(rows + tokens) if tokens else rows + SMALLEST_SIZE
        return min(size - rows, self._scheduler.config.chunk_tokens) if size else tokens

    def _largest(self, rows: int, context: int, prompts: list[Sequence], allowed: float) -> int:
        times, most = self.times, self._scheduler.config.chunk_tokens
        gaps = [(len(seq.tokens) - seq.planned, seq.planned) for seq in prompts]
        wanted = min(most, sum(gap for gap, _ in gaps))

        def fits(tokens: int) -> bool:
            chunks = []
            for gap, position in gaps:
                if tokens > 0:
                    chunks.append((min(gap, tokens), position))
                    tokens -= gap
            return (times.predict(rows, context, chunks) or math.inf) <= allowed

        if fits(wanted):
            return most
        left = allowed - times.decode_share(rows, context)
        for size, base in zip(reversed(times.sizes), reversed(times.bases), strict=True):
            if base and base < left and 1 < size - rows < wanted and fits(size - rows):
                return size - rows
        return 0

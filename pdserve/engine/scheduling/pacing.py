"""Pacing: the chunked-prefill budget of each step, chosen so that the step meets its requests' SLOs.

A step's duration is the ITL of every decode in it. So the pacer predicts durations with `StepTimes`, and
allows the most prompt tokens that fit the tightest ITL limit, less a margin for recent prediction errors.
It also passes that limit to the draft planner, whose rounds must fit it too.

With data-parallel attention a step lasts as long as its busiest set needs, and delays the decodes of all
sets. So the pacer learns from the group's load, and keeps to the tightest limit in any set.
"""

import math
from collections import deque
from typing import NamedTuple

from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.engine.scheduling.sequence import Sequence, State
from pdserve.engine.scheduling.step_times import SMALLEST_SIZE, Chunks, StepTimes
from pdserve.engine.step import Step

ITL_MARGIN = 1.03  # allows for the latency between the device and the client
MAX_SLOWDOWN = 1.5  # caps measured / predicted time: beyond it the step stalled, whatever its size
EFFICIENT_STEP = 4  # times a decode-only step: a shorter prefill step mostly waits for the weights
UNDERFILLED_SHARE = 0.75  # a step is underfilled if it is predicted to use less of the time allowed
EXPLORE_AFTER = 4  # underfilled steps in a row, after which a larger size is tried
OVERRUN_DECAY = 0.995  # per step, of the margin for prediction errors
# A GPU at its power limit throttles by up to 20% without warning, and repeatedly, so this margin lasts.
THROTTLE_MARGIN, THROTTLE_DECAY = 0.2, 0.9998
MEMORY_BOUND_STEP = 1.4  # times a step's fixed cost: that is memory-bound, so throttling cannot slow it
MIN_OWN_SHARE = 0.01  # of a step, however much of it encoding was expected to take
MAX_SPEEDUP = 5  # a step that seems this much faster than one just before it was timed wrongly
WARNING_SECONDS = 60.0  # between warnings


class GroupLoad(NamedTuple):
    """One step of all attention sets: the most work of each kind in any set, and the tightest limits."""

    rows: int = 0
    context: int = 0
    chunks: Chunks = ()
    verifies_drafts: bool = False
    itl: float = math.inf
    longest_round: float = math.inf
    encoding: float = 0.0  # seconds of images, which all sets wait for


class _Launched(NamedTuple):
    at: float
    rows: int
    context: int
    chunks: Chunks
    verifies_drafts: bool
    allowed: float
    encoding: float = 0.0


class _Timed(NamedTuple):
    completed_at: float
    seconds: float
    tokens: int


class Pacer:
    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self.times = StepTimes(config.graph_sizes, config.chunk_tokens + config.max_running)
        self.has_limits = False  # whether any request has come with SLO limits
        self.limits = math.inf, math.inf  # the tightest of this set's decodes: on ITL, and on a round
        self.encoding = 0.0  # the seconds of the next step that are for this set's images
        self.group = GroupLoad()  # of the latest step that the attention sets have agreed on
        self._scheduler = scheduler
        self._launched: deque[_Launched] = deque()
        self._samples: deque[tuple[int, int, Chunks, float, bool]] = deque()  # not yet given to `times`
        self._completed_at = 0.0
        self._timed: deque[_Timed] = deque()  # believed steps that ended after a later one was launched
        self._last_decode_rows: int | None = None  # the last step's batch size, if it was decode-only
        self._decode_seconds = 0.0  # the latest measured decode-only step
        self._missed_itl: tuple[float, float] | None = None  # a decode-only step's time, and the lower limit
        self._warning_due = 0.0
        self._underfilled = 0  # steps in a row
        self._allowed = 0.0  # seconds for the latest step that was paced
        self._overrun = 0.0  # a decaying maximum of measured / predicted time, minus 1
        self._throttle = THROTTLE_MARGIN  # the same, capped and decaying more slowly

    def launched(self, step: Step, now: float) -> None:
        chunks = [(len(chunk.tokens), chunk.position) for chunk in step.chunks]
        rows, context = len(step.decode_slots), sum(step.decode_positions)
        self._launched.append(_Launched(now, rows, context, chunks, step.round is not None, self._allowed))

    def completed(self, now: float, encode_seconds: float = 0.0) -> None:
        """Encoding has a model of its own, so its time is left out of the step's."""
        step = self._launched.popleft()
        self._record(step._replace(encoding=max(step.encoding, encode_seconds)), now)

    def group_step_done(self, load: GroupLoad, idle_since: float | None, now: float) -> None:
        """Call it before `completed`; or in its place, with the time of its launch, for an idle step."""
        at, allowed = (
            (self._launched[0].at, self._launched[0].allowed) if idle_since is None else (idle_since, 0)
        )
        step = _Launched(
            at, load.rows, load.context, load.chunks, load.verifies_drafts, allowed, load.encoding
        )
        if idle_since is None:
            self._launched[0] = step
        else:
            self._record(step, now)

    def _record(self, step: _Launched, now: float) -> None:
        at, rows, context, chunks, verifies_drafts, allowed, encoding = step
        seconds, is_repeat = now - max(at, self._completed_at), rows == self._last_decode_rows
        seconds = max(seconds - encoding, MIN_OWN_SHARE * seconds)
        self._completed_at, self._last_decode_rows = now, None if chunks or verifies_drafts else rows
        timed = _Timed(now, seconds, max(1, rows + sum(length for length, _ in chunks)))
        if self._is_too_fast(timed, at):
            return  # one such sample would make all prefill look nearly free
        self._timed.append(timed)
        if verifies_drafts or ((is_repeat or not rows) and not chunks):
            return  # `RoundTimes` has the rounds, and repeats of one step would crowd out other samples
        expected = self.times.predict(rows, context, chunks) if chunks else None
        error = min(seconds / expected, MAX_SLOWDOWN) - 1 if expected else 0.0
        is_outlier = error > max(self._overrun, 0.02) or error < -0.2
        self._samples.append((rows, context, chunks, seconds, is_outlier))
        if not chunks:
            self._decode_seconds = seconds
        elif rows:  # an error counts in proportion to how much of its allowed time the step used
            error *= min(1.0, seconds / allowed) if allowed else 1.0
            self._overrun = max(error, self._overrun * OVERRUN_DECAY)
            self._throttle = max(min(error, THROTTLE_MARGIN), self._throttle * THROTTLE_DECAY)

    def _is_too_fast(self, step: _Timed, launched_at: float) -> bool:
        """If the loop hears of a step late, those queued behind it have finished too, and seem instant.

        So a step is compared with those that it was queued behind, scaled down if it has fewer tokens.
        """
        while self._timed and self._timed[0].completed_at <= launched_at:
            self._timed.popleft()
        expected = max((each.seconds * min(1, step.tokens / each.tokens) for each in self._timed), default=0)
        # An idle pipeline's first step is timed across all stages, and the next ones end one stage apart.
        return step.seconds < expected / (MAX_SPEEDUP * self._scheduler.config.stages)

    def tick(self, now: float) -> None:
        """Update the cache's estimate of prefill cost, and promote requests that have waited too long."""
        scheduler = self._scheduler
        if self.times.cost:
            scheduler.cache.set_prefill_cost(self.times.cost.token)
        for seq in scheduler.waiting + scheduler.running if self.has_limits else ():
            is_waiting = seq.order.is_new and not seq.generated
            if is_waiting and seq.request.limits and now > seq.request.arrived_at + seq.request.limits.latest:
                scheduler.promote(seq)

    def warnings(self, now: float) -> list[str]:
        if not self._missed_itl or now < self._warning_due:
            return []
        (step, itl), self._missed_itl, self._warning_due = self._missed_itl, None, now + WARNING_SECONDS
        return [
            f"decodes alone took {step * 1000:.1f} ms, so the limit of {itl * 1000:g} ms was not kept: "
            "raise --slo-itl-ms, or add decode workers"
        ]

    def budget(self, now: float) -> int:
        """Prompt tokens for the next step."""
        while self._samples:  # not in `completed`, where a refit would delay that step's tokens
            self.times.learn(*self._samples.popleft())
        max_tokens, group = self._scheduler.config.chunk_tokens, self.group
        if drafts := self._scheduler.drafts:
            drafts.group_rows = group.rows
        self.encoding = 0.0
        self.has_limits |= group.itl < math.inf
        if not self.has_limits:
            return max_tokens
        rows = context = 0
        itl = longest_round = math.inf
        prompts: list[Sequence] = []
        for seq in self._scheduler.running:
            if seq.state is State.RUNNING and seq.unplanned > 1:
                prompts.append(seq)
            elif seq.incoming or (seq.state is State.RUNNING and seq.planned < seq.kv_limit):
                rows += 1  # it decodes, or will as soon as its KV arrives
                context += seq.planned
                if limits := seq.request.limits:
                    itl, longest_round = min(itl, limits.gap), min(longest_round, limits.round)
        stages = self._scheduler.config.stages  # a token takes one step in each
        self.limits = itl, longest_round = itl / stages, longest_round / stages
        rows, context = max(rows, group.rows), max(context, group.context)
        itl, longest_round = min(itl, group.itl), min(longest_round, group.longest_round)
        if drafts:
            drafts.times.limit = longest_round
        if not prompts:
            return max_tokens
        fixed = self.times.cost.least if self.times.cost else 0.0
        decode_only = self.times.predict(rows, context, ()) or 0.0
        # Short steps help the TTFT of new arrivals, but are not made so short that throughput suffers.
        for_ttft = max(
            EFFICIENT_STEP * max(decode_only, fixed),
            min(seq.request.limits.step if seq.request.limits else math.inf for seq in prompts),
        )
        if min(decode_only, self._decode_seconds) > itl:  # the limit cannot be met, so favour throughput
            allowed, self._missed_itl = EFFICIENT_STEP * decode_only, (self._decode_seconds, itl)
        else:
            safe = max(itl / (ITL_MARGIN + self._throttle), MEMORY_BOUND_STEP * fixed)
            allowed = min(for_ttft, safe, itl / (ITL_MARGIN + self._overrun))
        if allowed == math.inf:
            return max_tokens
        # Another attention set's chunks would follow this set's encoding, and the reverse.
        others = self.times.predict(rows, context, group.chunks) if group.chunks else None
        self.encoding = self._scheduler.images.allow(prompts, allowed - (others or decode_only))
        allowed -= max(self.encoding, group.encoding)
        self._allowed = allowed
        tokens = self._largest_budget(rows, context, prompts, allowed)
        tokens = self._explore(tokens, rows, context, prompts[0], allowed) if tokens < max_tokens else tokens
        if not tokens and (
            not rows or self.times.cost is None or min(seq.request.due for seq in prompts) < now
        ):
            tokens = min(max_tokens, SMALLEST_SIZE)  # no decode to protect, no model yet, or an overdue TTFT
        if tokens < max_tokens:
            self._scheduler.counters.steps_paced += 1
        return tokens

    def _explore(self, tokens: int, rows: int, context: int, first: Sequence, allowed: float) -> int:
        """Retry a larger size now and then: one slow measurement would otherwise exclude it for good."""
        expected = self.times.predict(rows, context, [(tokens, first.planned)] if tokens else ())
        self._underfilled = self._underfilled + 1 if (expected or 0) < UNDERFILLED_SHARE * allowed else 0
        if not tokens:  # otherwise only prefill steps decay the margin, so it could block them for good
            self._overrun *= OVERRUN_DECAY**EXPLORE_AFTER
        if self._underfilled < EXPLORE_AFTER:
            return tokens
        self._underfilled = 0
        size = self.times.next_unmeasured_size(rows + tokens) if tokens else rows + SMALLEST_SIZE
        return min(size - rows, self._scheduler.config.chunk_tokens) if size else tokens

    def _largest_budget(self, rows: int, context: int, prompts: list[Sequence], allowed: float) -> int:
        times, max_tokens = self.times, self._scheduler.config.chunk_tokens
        remaining = [(len(seq.tokens) - seq.planned, seq.planned) for seq in prompts]
        wanted = min(max_tokens, sum(length for length, _ in remaining))

        def fits(tokens: int) -> bool:
            chunks = []
            for length, position in remaining:
                if tokens > 0:
                    chunks.append((min(length, tokens), position))
                    tokens -= length
            return (times.predict(rows, context, chunks) or math.inf) <= allowed

        if fits(wanted):
            return max_tokens
        left = allowed - times.decode_seconds(rows, context)
        for size, base in zip(reversed(times.sizes), reversed(times.bases), strict=True):
            if base and base < left and 1 < size - rows < wanted and fits(size - rows):
                return size - rows
        return 0

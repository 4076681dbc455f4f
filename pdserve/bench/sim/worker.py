"""A real worker core on a device that only takes time. It is driven as worker/loop.py drives it."""

import bisect
from collections import deque
from collections.abc import Callable
from typing import Any

from pdserve.bench.results.format import WorkerUse
from pdserve.bench.sim.jumps import JumpingScheduler
from pdserve.bench.sim.profile import StepModel
from pdserve.bench.sim.timeline import MILLISECOND, SECOND, Timeline
from pdserve.common.messages import Output
from pdserve.engine.step import MAX_STEPS_IN_FLIGHT, Step, StepResult
from pdserve.worker.core import WorkerCore

REPLY_TOKEN = 0
SHORTEST_JUMP = 2


class SimulatedWorker:
    """While nothing happens but decoding, it sleeps, and catches up when a message or an ending is due.

    The steps just before and after a jump are real, and have the same rows. Steps only grow with their
    context, so no gap inside a jump is a request's longest.
    """

    def __init__(
        self,
        core: WorkerCore,
        steps: StepModel,
        timeline: Timeline,
        rank: int,
        flush: Callable[["SimulatedWorker", int | None], None],
        jump: bool,
    ) -> None:
        assert isinstance(core.scheduler, JumpingScheduler)
        self.core, self._scheduler = core, core.scheduler
        self.sends_until = self.receives_until = self.link_busy = 0
        self.copies_until = {True: 0, False: 0}  # to the host, and from it
        self._steps = steps
        self._timeline = timeline
        self._rank = rank
        self._flush = flush  # its second argument is when the last step of a jump ended
        self._may_jump = jump
        self._launched: deque[Step] = deque()
        self._landed: list[int] = []  # the slots of the last step, if it only decoded
        self._started = 0  # when the oldest launched step began
        self._first = self._growth = 0  # its duration, and how much longer each step of a jump takes
        self._jump = 0  # steps that may pass unseen before it
        self._alarm = -1
        self._busy = 0
        self._fewest_pages = core.scheduler.pool.total

    def deliver(self, event: Callable[..., None], *arguments: Any) -> None:
        """Call one of the core's entry points now, and act on what follows."""
        if self._jump:
            elapsed = self._timeline.now - self._started
            self._skip(bisect.bisect_left(range(1, self._jump + 1), elapsed, key=self._duration))
        event(*arguments)
        self._proceed()

    def use(self, duration: int) -> WorkerUse:
        scheduler = self.core.scheduler
        return WorkerUse(
            self.core.info.id,
            self.core.info.role,
            round(self._busy / duration, 4),
            round(self.link_busy / duration, 4),
            round(1 - self._fewest_pages / scheduler.pool.total, 4),
            scheduler.counters.prompt_tokens_computed,
            scheduler.counters.tokens_generated,
        )

    def _duration(self, steps: int) -> int:
        return steps * self._first + steps * (steps - 1) // 2 * self._growth

    def _pass(self, steps: int) -> None:
        spent = self._duration(steps)
        self._started += spent
        self._busy += spent
        self._first += steps * self._growth

    def _skip(self, steps: int) -> None:
        self._jump = 0
        if steps:
            for seq in self._scheduler.skip(steps, REPLY_TOKEN):
                session, request, attempt = seq.leg
                output = Output(request, attempt, len(seq.tokens) - steps, [REPLY_TOKEN] * steps)
                self.core.outbox.emit(session, output)
            self._pass(steps)
            self._flush(self, self._started)

    def _wake(self, alarm: int) -> None:
        if alarm != self._alarm:
            return
        self._alarm = -1
        self._skip(self._jump)
        self._note_pages()
        step = self._launched.popleft()
        self._landed = [] if step.chunks else step.decode_slots
        self._pass(1)
        self._first = 0
        rows = len(step.decode_slots) + sum(chunk.samples for chunk in step.chunks)
        self.core.step_done(StepResult([REPLY_TOKEN] * rows), self._timeline.now / SECOND)
        self._proceed()

    def _note_pages(self) -> None:
        self._fewest_pages = min(self._fewest_pages, self.core.scheduler.pool.available)

    def _proceed(self) -> None:
        core, now, launched = self.core, self._timeline.now, self._launched
        core.advance(now / SECOND)
        if not launched:
            self._started = now
        while len(launched) < MAX_STEPS_IN_FLIGHT and (step := core.plan(now / SECOND)):
            launched.append(step)
        self._flush(self, None)
        if not launched:
            return
        if not self._first:
            self._price(launched[0])
        if (
            self._may_jump
            and len(launched) == MAX_STEPS_IN_FLIGHT
            and launched[0].decode_slots == self._landed
        ):
            steady = self._scheduler.steady_steps()
            self._jump = steady if steady >= SHORTEST_JUMP else 0
        alarm = self._started + self._duration(self._jump + 1)
        if alarm != self._alarm:
            self._alarm = alarm
            self._timeline.at(alarm, self._wake, alarm, rank=self._rank)

    def _price(self, step: Step) -> None:
        rows, context = len(step.decode_slots), sum(step.decode_positions)
        if step.chunks:
            chunks = [(len(chunk.tokens), chunk.position) for chunk in step.chunks]
            self._first = 1 + round(self._steps.step_ms(rows, context, chunks) * MILLISECOND)
            self._growth = 0
        else:
            base, per_key = (round(cost * MILLISECOND) for cost in self._steps.decode_cost(rows))
            self._first, self._growth = 1 + base + per_key * context, per_key * rows

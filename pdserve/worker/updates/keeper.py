"""When a worker may serve, and when its weights or memory may change. No sockets, clock or tensors.

Weights and memory change only while the worker has no request and no page in use. It gets there by letting
its requests finish, or by *retracting* them: it gives them back to their routers, which have their tokens.
So no sequence, and no hand-off, outlives the weights that it began with.

A worker serves only while the checksums of its weights are those of the latest record. So one that missed
an update, or failed in it, is out of service, and loads the record's checkpoint if there is one.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from pdserve.common.card import UNLABELLED
from pdserve.common.messages import Status, Update, Updated
from pdserve.common.peers import WorkerInfo
from pdserve.common.updates import (
    FIRST_EDITION,
    Control,
    Discard,
    Edition,
    Finish,
    FromDisk,
    FromTrainer,
    Hold,
    LoadWeights,
    MemoryTag,
    RankTask,
    SetControl,
    SetMemory,
    Settle,
    TaskReport,
    UpdateStep,
    WeightsRecord,
    WeightsStatus,
)
from pdserve.handoff.outbox import WorkerOutbox
from pdserve.worker.links import Links
from pdserve.worker.updates.buckets import PausedBuckets

# Starts a task on every rank. Their joint report comes later, on the worker's thread, in the tasks' order.
TaskRunner = Callable[[RankTask, Callable[[TaskReport], None]], None]


class KeptWorker(Protocol):
    info: WorkerInfo
    outbox: WorkerOutbox
    links: Links
    draining: bool

    @property
    def is_stepping(self) -> bool: ...

    @property
    def is_empty(self) -> bool:
        """It has no request, no step in flight, and no page that anything reads or writes."""

    def retract(self, reason: str, now: float) -> None: ...

    def status(self) -> Status: ...

    def tell_routers(self) -> None: ...

    def start_afresh(self, info: WorkerInfo, drops_links: bool) -> None:
        """Take this description, and forget all cached KV."""


class WeightsKeeper:
    def __init__(self, worker: KeptWorker) -> None:
        self.run: TaskRunner = lambda task, done: done(TaskReport("this worker has no weights to change"))
        self.steps_for_others: Callable[[], bool] = lambda: False  # an attention set does, even when empty
        self._worker, info = worker, worker.info
        self._control = Control()
        checksums = {"weights": info.fingerprint["weights"]} if "weights" in info.fingerprint else {}
        self._record = WeightsRecord(FIRST_EDITION, checksums, (info.weight_version or UNLABELLED,))
        self._hold: tuple[bytes, Hold] | None = None  # with the session that asked for it
        self._waiting: list[tuple[bytes, Update]] = []  # to be answered when the worker is in their state
        self._is_used = False
        self._is_loading = self._is_moving_memory = False
        self._released: frozenset[MemoryTag] = frozenset()
        self._unusable: str | None = None  # what the ranks say of their weights
        self._buckets = PausedBuckets()
        self._memory_error: str | None = None
        self._tried_memory = self._tried_checkpoint = FIRST_EDITION  # each is tried once for an edition

    @property
    def is_paused(self) -> bool:
        return self._control.pause is not None

    @property
    def has_transports(self) -> bool:
        return "kv_cache" not in self._released and not self._is_moving_memory

    @property
    def outage(self) -> str | None:
        """Why it cannot serve, although nothing is paused."""
        return self._problem if self._is_used and not self._is_held else None

    def status(self) -> WeightsStatus | None:
        if not self._is_used:
            return None
        return WeightsStatus(
            self._control, self._record, self._is_held, not self.has_transports, self._problem
        )

    def refusal(self, edition: Edition) -> str | None:
        """Why a request that a router has placed for this edition of the weights cannot start here."""
        if edition != self._record.edition:
            return "its weights have been updated"
        return (self._is_used and (self._problem or (self._is_held and "it is paused"))) or None

    def handle(self, session: bytes, question: Update, now: float) -> None:
        answer, step = partial(self._answer, session, question.number), question.step
        match step:
            case SetControl(control):
                self._set_control(control)
                self._waiting.append((session, question))
            case Hold() if self._hold:
                answer(TaskReport("another update is under way: wait for its answer"))
            case Hold():
                self._hold, self._is_used = (session, step), True
                self._waiting.append((session, question))
                self._worker.tell_routers()
            case LoadWeights():
                self._waiting.append((session, question))
            case Finish(update, record):
                self._finish(update, record, now)
                answer(TaskReport())
            case Discard(bucket) if self._control.holds:
                self._buckets.refused(bucket)
                self._worker.tell_routers()
                self.run(step, answer)
            case _:
                self.run(step, answer)

    def forget(self, sessions: set[bytes], now: float) -> None:
        """These routers have fallen silent."""
        if self._hold and self._hold[0] in sessions:
            self._finish(self._hold[1].update, None, now)

    def advance(self, now: float) -> None:
        if not (self._is_used or self._waiting):
            return
        if reason := self._reason_to_retract():
            self._worker.retract(reason, now)
        if self._is_still:
            if self._owes_memory:
                self._move_memory()
            elif (checkpoint := self._record.checkpoint) and self._may_catch_up:
                self._tried_checkpoint = self._record.edition
                self._worker.outbox.log_lines.append(f"catching up with the weights in {checkpoint.path}")
                self._load(checkpoint, lambda report: None)
        for session, question in list(self._waiting):
            if self._proceed(question.step, partial(self._answer, session, question.number)):
                self._waiting.remove((session, question))

    @property
    def _is_held(self) -> bool:
        return bool(self._control.holds or self._hold or self._owes_memory or self._is_moving_memory)

    @property
    def _is_still(self) -> bool:
        is_busy = self._is_loading or self._is_moving_memory or self.steps_for_others()
        return not is_busy and self._worker.is_empty

    @property
    def _owes_memory(self) -> bool:
        return self._released != self._control.released and self._tried_memory != self._control.edition

    @property
    def _has_other_weights(self) -> bool:
        return not self._record.checksums.items() <= self._worker.info.fingerprint.items()

    @property
    def _may_catch_up(self) -> bool:
        is_free = not self._hold and "weights" not in self._released and not self._worker.draining
        return is_free and self._has_other_weights and self._tried_checkpoint != self._record.edition

    @property
    def _problem(self) -> str | None:
        if self._is_loading:
            return "it is loading weights"
        if self._released - self._control.released and not (self._owes_memory or self._is_moving_memory):
            return self._memory_error
        if self._unusable or not self._has_other_weights:
            return self._unusable or self._buckets.problem
        return f"it lacks the weights of {self._record.labels[-1]}: update the weights again"

    def _is_held_for(self, update: str) -> bool:
        return self._hold is not None and self._hold[1].update == update

    def _reason_to_retract(self) -> str | None:
        control, hold = self._control, self._hold and self._hold[1]
        if control.pause == "retract" or control.released or (control.pause and self._worker.draining):
            return "it is paused"
        if hold and (hold.retracts or control.pause):
            return "its weights are being updated"
        return self._problem

    def _proceed(self, step: UpdateStep, answer: Callable[[TaskReport], None]) -> bool:
        """False while the step has to wait."""
        if not isinstance(step, Hold | LoadWeights):
            if self._owes_memory or self._is_moving_memory or (self.is_paused and self._worker.is_stepping):
                return False
            answer(TaskReport(self._memory_error if self._released != self._control.released else None))
        elif not self._is_held_for(step.update):
            answer(TaskReport("it lost touch with the router during the update"))
        elif not self._is_still:
            return False
        elif isinstance(step, Hold):
            answer(TaskReport())
        else:
            self._load(step.source, answer)
        return True

    def _set_control(self, control: Control) -> None:
        if control.edition > self._control.edition:
            if self._control.holds and not control.holds:
                self.run(Settle(), lambda report: None)
            if not self._hold:  # an update that aborts requests changes the control too
                self._buckets.begin()
            self._control, self._is_used = control, True
            self._worker.tell_routers()

    def _finish(self, update: str, record: WeightsRecord | None, now: float) -> None:
        is_newer, was_held = record and record.edition > self._record.edition, self._is_held_for(update)
        if was_held:
            self._hold = None
        if record and is_newer:
            self._record, self._is_used = record, True
        if was_held or is_newer:
            self._worker.tell_routers()
        if is_newer:
            self._worker.retract("its weights have been updated", now)

    def _load(self, source: FromDisk | FromTrainer, done: Callable[[TaskReport], None]) -> None:
        def loaded(report: TaskReport) -> None:
            info = self._worker.info
            self._is_loading, self._unusable = False, report.problem
            self._worker.start_afresh(replace(info, fingerprint=info.fingerprint | report.checksums), False)
            if report.error:
                self._worker.outbox.log_lines.append(f"the update of the weights failed: {report.error}")
            elif isinstance(source, FromTrainer):
                self._buckets.loaded(source)
            else:
                self._buckets = PausedBuckets()
            self._worker.tell_routers()
            done(report)

        self._is_loading = True
        self.run(source, loaded)

    def _move_memory(self) -> None:
        def moved(report: TaskReport) -> None:
            self._is_moving_memory, self._released = False, report.released
            self._unusable, self._memory_error = report.problem, report.error
            self._worker.links.has_transports = self.has_transports
            info = self._worker.info
            self._worker.start_afresh(replace(info, endpoints=report.endpoints or info.endpoints), False)
            self._worker.tell_routers()

        self._is_moving_memory, self._tried_memory = True, self._control.edition
        self._worker.links.has_transports = False
        self._worker.start_afresh(self._worker.info, drops_links=True)
        self._worker.tell_routers()
        self.run(SetMemory(self._control.released), moved)

    def _answer(self, session: bytes, number: int, report: TaskReport) -> None:
        """The status goes first, so that the router knows the state that it has asked for."""
        answer = Updated(number, report.error, report)
        self._worker.outbox.replies += [(session, self._worker.status()), (session, answer)]

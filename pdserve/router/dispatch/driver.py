"""The order in which a router does things. Serving, the fault simulation and the planner all use it.

Each of them supplies a `RouterPlatform`. It calls `flush` after any event for the dispatcher (a request, a
worker's message, a broken connection), and `tick` several times a second.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from pdserve.common.messages import ToWorker
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Delta, Timings
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest

CONNECT_BACKOFF_SECONDS = 1.0


class RouterPlatform(Protocol):
    """Real sockets, timers and clients, or simulated ones. No call waits."""

    def connect(self, info: WorkerInfo) -> str | None:
        """Open a session with the worker, or return why that failed."""

    def disconnect(self, worker_id: str) -> None: ...

    def send(self, messages: list[tuple[str, ToWorker]]) -> None:
        """Called before every batch of deliveries, even with no messages."""

    def deliver(self, job_id: str, delta: Delta, timings: Timings) -> None: ...

    def call_at(self, when: float, callback: Callable[[], None]) -> None: ...

    def record(self, ended: list[RoutedRequest], itls: list[float], notes: list[Note]) -> None: ...


class RouterDriver:
    def __init__(self, dispatcher: Dispatcher, platform: RouterPlatform) -> None:
        self._dispatcher, self._outbox, self._platform = dispatcher, dispatcher.outbox, platform
        self._connect_at = -math.inf
        self._timer_at: float | None = None

    def tick(self, listing: Mapping[str, WorkerInfo], now: float) -> None:
        """`listing` is the registry's workers, by id."""
        dispatcher, membership = self._dispatcher, self._dispatcher.membership
        for worker_id, reason in membership.leavers(listing, now):
            dispatcher.leave(worker_id, reason, now)
        self.flush()  # a worker may rejoin at once, and must not get the messages of its old session
        for info in membership.newcomers(listing):
            if now >= self._connect_at:
                membership.add(info, now)
                if problem := self._platform.connect(info):  # even if it is refused, to tell it why
                    self._connect_at = now + CONNECT_BACKOFF_SECONDS
                    dispatcher.leave(info.id, problem, now)
        dispatcher.tick(now)
        self.flush()
        self.flush_records()

    def flush(self) -> None:
        outbox, platform = self._outbox, self._platform
        while outbox.departed:
            platform.disconnect(outbox.departed.pop())
        self.flush_messages()
        if (due := self._dispatcher.release_at) is not None and due != self._timer_at:
            self._timer_at = due
            platform.call_at(due, partial(self._release, due))
        deltas, outbox.deltas = outbox.deltas, []
        deliver = platform.deliver
        for job_id, delta, timings in deltas:
            deliver(job_id, delta, timings)

    def flush_messages(self) -> None:
        """Enough after a start or a cancel. Unlike `flush`, it may be called from within a delivery."""
        messages, self._outbox.messages = self._outbox.messages, []
        self._platform.send(messages)

    def flush_records(self) -> None:
        outbox = self._outbox
        self._platform.record(outbox.ended, outbox.itls, outbox.notes)
        outbox.ended, outbox.itls, outbox.notes = [], [], []

    def _release(self, due: float) -> None:
        self._dispatcher.release_due(due)
        self.flush()

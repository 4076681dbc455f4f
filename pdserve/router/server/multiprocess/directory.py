"""The embedded registry of a router with several processes. A worker's renewal reaches only one of them."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from pdserve.common.errors import Refused
from pdserve.common.peers import WorkerInfo
from pdserve.registry.directory import RENEW_SECONDS
from pdserve.registry.embedded import EmbeddedDirectory
from pdserve.router.server.multiprocess.board import READY_WORKERS, RENEWALS, Board, Topic


class SharedDirectory(EmbeddedDirectory):
    """Publishes the renewals that this process receives, and applies those that the others publish."""

    def __init__(self, clock: Callable[[], float], board: Board) -> None:
        super().__init__(clock)
        self._renewals = Topic(board, RENEWALS, list[tuple[float, WorkerInfo]])  # with the time of each
        self._ready = Topic(board, READY_WORKERS, list[WorkerInfo])
        self._recent: list[tuple[float, WorkerInfo]] = []
        self._has_unpublished = False
        self._published_ready: list[WorkerInfo] | None = None
        self._applied_until = dict.fromkeys(board.siblings, time.monotonic() - RENEW_SECONDS)
        # A replacement cannot wait for renewals: they may be among the connections that are waiting for it.
        for index in board.siblings:
            if board.heartbeats(index):
                for info in self._ready.read(index):
                    self._apply(info)

    def renew(self, info: WorkerInfo) -> None:
        self._apply_renewals()  # first, so that every process sees workers arrive in the same order
        super().renew(info)
        self._recent.append((time.monotonic(), info))
        self._has_unpublished = True

    def listing(self) -> Mapping[str, WorkerInfo]:
        self._apply_renewals()
        return super().listing()

    def publish(self, ready: list[WorkerInfo]) -> None:
        """Call it on every tick of the router."""
        if self._has_unpublished:
            oldest = time.monotonic() - RENEW_SECONDS  # a process that missed an older one gets the next
            self._recent = [(at, info) for at, info in self._recent if at > oldest]
            self._renewals.publish(self._recent)
            self._has_unpublished = False
        if ready != self._published_ready:
            self._ready.publish(ready)
            self._published_ready = ready

    def _apply_renewals(self) -> None:
        for index, applied_until in self._applied_until.items():
            renewals = self._renewals.read(index)
            if renewals and renewals[-1][0] > applied_until:
                self._applied_until[index] = renewals[-1][0]
                for at, info in renewals:
                    if at > applied_until:
                        self._apply(info)

    def _apply(self, info: WorkerInfo) -> None:
        with suppress(Refused):  # the registry is full
            super().renew(info)

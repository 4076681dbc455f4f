"""Passes an /abort_request to a router's other processes: any of them may have the request."""

import time
from collections import deque

from pdserve.router.server.multiprocess.board import ABORTS, Board, Topic

KEPT = 1024  # far more than a process can receive between two ticks of another

Abort = tuple[float, str | None]  # its time, and the request's id or None for every request


class SharedAborts:
    def __init__(self, board: Board) -> None:
        self._topic = Topic(board, ABORTS, list[Abort])
        self._recent: deque[Abort] = deque(maxlen=KEPT)
        self._taken_until = dict.fromkeys(board.siblings, time.monotonic())

    def publish(self, rid: str | None) -> None:
        self._recent.append((time.monotonic(), rid))
        self._topic.publish(list(self._recent))

    def take(self) -> set[str | None]:
        """What the other processes have published since the last call."""
        rids: set[str | None] = set()
        for index, taken_until in self._taken_until.items():
            aborts = self._topic.read(index)
            if aborts and aborts[-1][0] > taken_until:
                self._taken_until[index] = aborts[-1][0]
                rids.update(rid for at, rid in aborts if at > taken_until)
        return rids

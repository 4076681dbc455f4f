"""Virtual time. It is counted in integer picoseconds, so that a sum of steps is the same in any order."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

SECOND = 10**12
MILLISECOND = 10**9


class Timeline:
    def __init__(self) -> None:
        self.now = 0
        self._events: list[tuple[int, int, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when: int, action: Callable[..., None], *arguments: Any, rank: int = 0) -> None:
        """Events of one instant run by rank, and then in the order in which they were set."""
        heapq.heappush(self._events, (when, rank, next(self._order), action, arguments))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

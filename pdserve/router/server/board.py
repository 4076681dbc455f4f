"""The few numbers that a router's processes share, in memory. Each process writes only its own row."""

import mmap
import os

BEATS, OPENED, WAITING = range(3)
COLUMNS = 3


class Board:
    def __init__(self, fd: int, count: int) -> None:
        self.count = count
        os.ftruncate(fd, count * COLUMNS * 8)
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("q")

    def beats(self, index: int) -> int:
        """It rises for as long as the process runs, and is 0 if there is no such process now."""
        return self._cells[index * COLUMNS + BEATS]

    def has_opened(self, index: int) -> bool:
        return bool(self._cells[index * COLUMNS + OPENED])

    def waiting(self) -> int:
        return sum(self._cells[WAITING::COLUMNS])

    def beat(self, index: int, is_ready: bool) -> None:
        self._cells[index * COLUMNS + BEATS] += 1
        self._cells[index * COLUMNS + OPENED] |= is_ready

    def set_waiting(self, index: int, requests: int) -> None:
        self._cells[index * COLUMNS + WAITING] = requests

    def clear(self, index: int) -> None:
        self._cells[index * COLUMNS + BEATS] = self._cells[index * COLUMNS + WAITING] = 0

"""The shared memory through which a router's processes coordinate. A lone process has a board of one row.

Each process writes only its own row: a few numbers, and its latest message on each topic. There are no locks
and no calls, so a process that is frozen or killed cannot block the others. A row outlives its process.
"""

import mmap
import os
import zlib
from typing import Any, Generic, TypeVar

import msgspec

from pdserve.common.system.memory import memory_file

T = TypeVar("T")

# A row's columns. The column of a topic has the version of its message.
HEARTBEATS, WAS_READY, STATS, RENEWALS, READY_WORKERS, ABORTS, QUOTAS, WAITING_KINDS, WAITING = range(9)
QUEUES = 251  # columns from WAITING on. Two models whose names hash alike would share one limit
COLUMNS = range(WAITING + QUEUES)
BUFFER_BYTES = 1 << 35  # the file is sparse: only what is written takes memory


class Board:
    def __init__(self, count: int = 1, index: int = 0, fd: int | None = None) -> None:
        """The first process creates the board, and the others are given its `fd`."""
        self.count, self.index = count, index
        size = count * len(COLUMNS) * 8
        if fd is None:
            fd = memory_file("pdserve-router", size)
        self.fd = fd
        cells = memoryview(mmap.mmap(fd, size)).cast("q")
        self.rows = [cells[row * len(COLUMNS) : (row + 1) * len(COLUMNS)] for row in range(count)]
        self.siblings = [row for row in range(count) if row != index]
        self._own = self.rows[index]

    @property
    def all_were_ready(self) -> bool:
        return all(row[WAS_READY] for row in self.rows)

    def heartbeats(self, index: int) -> int:
        """A count that rises while the process runs. It is 0 before that, and after the process exits."""
        return self.rows[index][HEARTBEATS]

    def heartbeat(self, is_ready: bool) -> None:
        self._own[HEARTBEATS] += 1
        if is_ready:
            self._own[WAS_READY] = 1

    def mark_exited(self, index: int) -> None:
        for column in (HEARTBEATS, *COLUMNS[WAITING:]):
            self.rows[index][column] = 0

    def set_waiting(self, model: str, requests: int) -> None:
        self._own[_queue(model)] = requests

    def reserve(self, model: str, requests: int) -> int:
        """Count more requests as waiting, until the next `set_waiting`. Returns how many wait elsewhere."""
        self._own[_queue(model)] += (
            requests  # before counting, so that two processes cannot take the same room
        )
        return sum(self.rows[index][_queue(model)] for index in self.siblings)


def _queue(model: str) -> int:
    return WAITING + zlib.crc32(model.encode()) % QUEUES


class Topic(Generic[T]):
    """Each process's latest message of one type.

    A writer alternates between two buffers, and raises the version only after writing. So a process that is
    killed in the middle leaves its previous message intact.
    """

    def __init__(self, board: Board, column: int, kind: type[T]) -> None:
        self._board = board
        self._column = column
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(kind)
        self._last_read: dict[int, tuple[int, T]] = {}

    def publish(self, message: T) -> None:
        board = self._board
        if board.siblings:
            data, version = msgspec.msgpack.encode(message), self._version(board.index) + 1
            os.pwrite(board.fd, len(data).to_bytes(8) + data, self._offset(board.index, version))
            board.rows[board.index][self._column] = version

    def read(self, index: int) -> T:
        """That process's message, or an empty one. It is cached, so the caller must not change it."""
        known, message = self._last_read.get(index, (0, self._decoder.type()))
        while (version := self._version(index)) != known:
            fd, offset = self._board.fd, self._offset(index, version)
            data = os.pread(fd, int.from_bytes(os.pread(fd, 8, offset)), offset + 8)
            if self._version(index) == version:  # otherwise the writer may have begun to reuse the buffer
                known, message = self._last_read[index] = version, self._decoder.decode(data)
                break
        return message

    def _version(self, index: int) -> int:
        return self._board.rows[index][self._column]

    def _offset(self, index: int, version: int) -> int:
        return (2 * (index * WAITING + self._column) + version % 2) * BUFFER_BYTES

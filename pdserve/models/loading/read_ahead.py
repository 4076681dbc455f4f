"""Reading a large checkpoint quickly: several threads read ahead of the loader, into the page cache."""

import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pdserve.common.system.devices import gib

log = logging.getLogger(__name__)

THREADS = 8
PIECE_BYTES = 8 << 20  # read at once, by one thread
SMALLEST_BYTES = 128 << 10  # the system's own read-ahead covers less than this
PROGRESS_SECONDS, TERMINAL_SECONDS, BAR_WIDTH = 10.0, 2.0, 20


def _read(path: Path, start: int, length: int) -> None:
    """A real read, as network file systems may ignore advice. The loader itself reports any error."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.pread(file.fileno(), length, start)


class ReadAhead:
    """Its threads start when there is work, and end when it is dropped."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "read-ahead")
        self._asked: set[tuple[Path, range]] = set()

    def fetch(self, path: Path, span: range) -> None:
        if len(span) >= SMALLEST_BYTES and (path, span) not in self._asked:
            self._asked.add((path, span))
            for start in span[::PIECE_BYTES]:
                self._threads.submit(_read, path, start, min(PIECE_BYTES, span.stop - start))


class LoadProgress:
    """A bar in a log line now and then. It is not redrawn in place, because many ranks share a terminal."""

    def __init__(self, layers: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._layers, self._clock, self._bytes = layers, clock, 0
        self._started = self._reported = clock()
        self._every = TERMINAL_SECONDS if sys.stderr.isatty() else PROGRESS_SECONDS

    def add(self, layer: int, size: int) -> None:
        self._bytes += size
        if (now := self._clock()) - self._reported >= self._every:
            self._reported, rate = now, int(self._bytes / (now - self._started))
            bar = ("#" * (BAR_WIDTH * layer // max(self._layers, 1))).ljust(BAR_WIDTH, ".")
            done = f"layer {layer + 1} of {self._layers}: {gib(self._bytes)} at {gib(rate)}/s"
            log.info("loading [%s] %s", bar, done)

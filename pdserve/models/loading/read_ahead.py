"""Reading a large checkpoint quickly: several threads read ahead of the loader, into the page cache."""

import logging
import os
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
PROGRESS_SECONDS = 10.0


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
    """A log line now and then. A small model is loaded before the first."""

    def __init__(self, layers: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._layers, self._clock, self._bytes = layers, clock, 0
        self._started = self._reported = clock()

    def add(self, layer: int, size: int) -> None:
        self._bytes += size
        if (now := self._clock()) - self._reported >= PROGRESS_SECONDS:
            self._reported, rate = now, int(self._bytes / (now - self._started))
            log.info(
                "loading layer %d of %d: %s at %s/s", layer + 1, self._layers, gib(self._bytes), gib(rate)
            )

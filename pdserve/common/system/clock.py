"""Time for deadlines."""

import time

LONGEST_GAP = 1.0


class AwakeClock:
    """Seconds for which this process has been running. It must be read several times a second.

    A process that wakes from a freeze would otherwise blame every peer for the silence.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, LONGEST_GAP)
        self._read_at = read_at
        return self._now

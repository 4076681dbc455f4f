"""Time for deadlines."""

import time

MAX_STEP_SECONDS = 1.0


class AwakeClock:
    """Seconds for which this process has been running. It must be read several times a second.

    Time spent frozen is left out: otherwise every peer would time out when the process resumes.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, MAX_STEP_SECONDS)
        self._read_at = read_at
        return self._now

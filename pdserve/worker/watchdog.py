"""Telling a stuck step from a long one."""

from collections.abc import Callable

NO_PROGRESS_SECONDS = 3.0


class Watchdog:
    """A step is stalled when its threads stop using the CPU, and fatal once it has outlasted `timeout`.

    A slow CPU keeps working, and the wait for a GPU spins, so neither looks stalled however long it takes.
    """

    def __init__(self, timeout: float, cpu_seconds: Callable[[], float]) -> None:
        self._timeout = timeout
        self._cpu_seconds = cpu_seconds
        self._mark: tuple[int, float] = (-1, 0.0)
        self._step_began = self._progressed = 0.0

    def is_stalled(self, busy: bool, steps: int, now: float) -> bool:
        """Call several times a second. Raises TimeoutError when the worker should give up."""
        previous, self._mark = self._mark, (steps if busy else -1, self._cpu_seconds())
        if not busy or previous[0] != steps:
            self._step_began = self._progressed = now
        elif self._mark[1] > previous[1]:
            self._progressed = now
        if now - self._step_began > self._timeout:
            raise TimeoutError(f"a step has not finished in {self._timeout:g} s, the --watchdog-timeout")
        return now - self._progressed > NO_PROGRESS_SECONDS

"""When to start a process again."""

FIRST_DELAY = 0.5
MOST_CRASHES = 5
STEADY_SECONDS = 60.0


class Restarts:
    """The delay doubles with each crash in a row: an exit before it served, or an error soon after."""

    def __init__(self) -> None:
        self._crashes = 0

    def delay(self, status: int, served_seconds: float | None) -> float | None:
        """Seconds until the next start, or None to give up."""
        was_stopped = status in (0, -9, -15)  # drained or killed, which says nothing against the next one
        if served_seconds is not None and (was_stopped or served_seconds > STEADY_SECONDS):
            self._crashes = 0
            return 0.0
        self._crashes += 1
        return FIRST_DELAY * 2 ** (self._crashes - 1) if self._crashes < MOST_CRASHES else None


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

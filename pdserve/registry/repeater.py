"""The thread on which a process talks to its registry."""

import logging
import threading
from collections.abc import Callable

from pdserve.registry.directory import RENEW_SECONDS

log = logging.getLogger(__name__)

CLOSE_SECONDS = 0.5


class Repeater:
    """Calls `attempt`, which returns its problem or None, until it is closed. Only changes are logged."""

    def __init__(
        self, attempt: Callable[[], str | None], success: str, on_close: Callable[[], None] | None = None
    ) -> None:
        self.problem: str | None = None
        self._attempt = attempt
        self._success = success
        self._on_close = on_close
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="registry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._on_close:
            self.wait(CLOSE_SECONDS)

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        reported: set[str | None] = set()
        while not self._stopped.is_set():
            try:
                problem = self._attempt()
            except Exception as error:  # keep retrying, whatever answered
                problem = f"the registry failed: {error!r}"
            if problem not in reported and not self._stopped.is_set():
                log.log(logging.WARNING if problem else logging.INFO, "%s", problem or self._success)
            # Endpoints are tried in turn, so each distinct problem is logged once an outage.
            reported = {problem} | (reported - {None} if problem and len(reported) < 16 else set())
            self.problem = problem
            self._stopped.wait(RENEW_SECONDS)
        if self._on_close:
            self._on_close()

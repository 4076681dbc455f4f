"""Child processes: starting them, tying their lives to the parent's, restarting and stopping them."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

Child = subprocess.Popen[bytes]

PARENT_VARIABLE = "_PDSERVE_PARENT_PID"
PR_SET_PDEATHSIG = 1
FIRST_DELAY = 0.5
MAX_CRASHES = 5
STABLE_SECONDS = 60.0


def spawn(module: str, *arguments: object, env: Mapping[str, str] = os.environ, **options: Any) -> Child:
    """Run `python -m module`, which must call `die_with_parent`. The options are those of `Popen`.

    Linux takes the calling thread for the parent, so that thread must outlive the child.
    """
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env={**env, PARENT_VARIABLE: str(os.getpid())},
        process_group=0,  # Ctrl-C goes to the parent alone, which stops its children in order
        **{"stdin": subprocess.DEVNULL, **options},
    )


def die_with_parent(number: int = signal.SIGKILL, parent: int | None = None) -> None:
    """Have the kernel send this signal when the parent exits, even if it is killed.

    A fork passes its parent's pid. In a process that `spawn` did not start, the call otherwise does nothing.
    """
    if parent := parent or int(os.environ.pop(PARENT_VARIABLE, 0)):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)
        if os.getppid() != parent:  # it exited while this process was starting
            signal.raise_signal(number)


def stop(children: Collection[Child], number: int = signal.SIGKILL, seconds: float = 0) -> None:
    """Send each the signal, and kill those that do not exit in time. Ctrl-C cuts the wait short."""
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for child in children:
            child.send_signal(number)
        for child in children:
            child.wait(seconds)
    for child in children:
        child.kill()
        child.wait()


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


class Exit(NamedTuple):
    status: int
    served_seconds: float | None  # None if it never became ready
    reason: str


class Backoff:
    """The delay doubles with each crash in a row: an exit before it was ready, or an error soon after."""

    def __init__(self) -> None:
        self._crashes = 0

    def delay(self, status: int, served_seconds: float | None) -> float | None:
        """Seconds until the next start, or None to give up."""
        was_stopped = status in (0, -signal.SIGKILL, -signal.SIGTERM)  # a drain or a kill is not a crash
        if served_seconds is not None and (was_stopped or served_seconds > STABLE_SECONDS):
            self._crashes = 0
            return 0.0
        self._crashes += 1
        return FIRST_DELAY * 2 ** (self._crashes - 1) if self._crashes < MAX_CRASHES else None


async def restart_on_exit(
    kind: str, wait: Callable[[], Awaitable[Exit | None]], start: Callable[[], None]
) -> str | None:
    """Call `start` after each exit, until `wait` gives None. After a crash loop, returns the last reason."""
    backoff = Backoff()
    while ended := await wait():
        if (delay := backoff.delay(ended.status, ended.served_seconds)) is None:
            return f"giving up on a {kind} after {MAX_CRASHES} crashes in a row: {ended.reason}"
        level = logging.WARNING if ended.status else logging.INFO
        log.log(level, "%s; starting another %s in %g s", ended.reason, kind, delay)
        await asyncio.sleep(delay)
        start()
    return None

"""Tying a child process's life to its parent's."""

import ctypes
import signal
from collections.abc import Callable
from functools import partial

PR_SET_PDEATHSIG = 1


def death_with_parent() -> Callable[[], object]:
    """A call that has the kernel kill its caller when the parent ends. It is safe between fork and exec."""
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)

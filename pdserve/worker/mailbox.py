"""How other threads hand their results to the worker's loop."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial


class Mailbox:
    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._calls: deque[Callable[[], None]] = deque()

    def post(self, call: Callable[..., None], *arguments: object) -> None:
        """Have the loop make this call. Safe from any thread, and from a signal handler."""
        self._calls.append(partial(call, *arguments))
        os.eventfd_write(self.fd, 1)

    def run(self) -> None:
        """Make the posted calls, once `fd` is readable."""
        os.eventfd_read(self.fd)
        while self._calls:
            self._calls.popleft()()

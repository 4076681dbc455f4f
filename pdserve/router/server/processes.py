"""Starting a router's other processes, and keeping them alive.

The first process makes every socket and holds on to it, so connections wait while a child is replaced.
A child reads its orders from a pipe, and stops when that pipe closes: it never outlives its parent.
"""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from pdserve.common.errors import UsageError
from pdserve.common.net.address import listen
from pdserve.common.system.clock import AwakeClock
from pdserve.common.system.restarts import MOST_CRASHES, Restarts, describe_exit
from pdserve.router.server.board import Board
from pdserve.router.server.spec import RouterSpec

log = logging.getLogger(__name__)

FROZEN_SECONDS = 30.0
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Orders:
    spec: RouterSpec
    public_fd: int
    private_fd: int  # on loopback, and this process's alone
    index: int = 0
    board_fd: int | None = None
    private_ports: tuple[int, ...] = ()  # of every process
    is_replacement: bool = False


class Child:
    def __init__(self, orders: Orders) -> None:
        fds = [fd for fd in (orders.public_fd, orders.private_fd, orders.board_fd) if fd is not None]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pdserve.router.server.child"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=fds,
            process_group=0,  # Ctrl-C goes to the parent, which stops things in order
        )
        assert self.process.stdin
        self._pipe = self.process.stdin
        with suppress(BrokenPipeError):
            self._pipe.write(msgspec.json.encode(orders) + b"\n")

    def close(self, seconds: float) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


class Children:
    """Every process of a router but the first."""

    def __init__(self, spec: RouterSpec, listeners: Sequence[socket.socket]) -> None:
        self.private = [listen("127.0.0.1", 0, "--router-processes") for _ in listeners]
        self.ports = tuple(private.getsockname()[1] for private in self.private)
        fd = os.memfd_create("pdserve-router")
        self.board = Board(fd, len(listeners))
        self._listeners = listeners
        self._orders = {
            index: Orders(
                spec, listeners[index].fileno(), self.private[index].fileno(), index, fd, self.ports
            )
            for index in range(1, len(listeners))
        }
        self._children = {index: Child(orders) for index, orders in self._orders.items()}
        self._stopping = False

    def stop(self, number: int) -> None:
        self._stopping = True
        for index, child in self._children.items():
            self._listeners[index].close()
            child.process.send_signal(number)

    async def keep_running(self) -> None:
        """Returns once they have been stopped and have exited. Raises if one keeps crashing."""
        await asyncio.gather(*map(self._keep_running, self._children))

    def close(self) -> None:
        for child in self._children.values():
            child.close(2)

    async def _keep_running(self, index: int) -> None:
        restarts = Restarts()
        while True:
            status, served = await self._watch(index)
            self.board.clear(index)
            if self._stopping:
                return
            what = f"router process {index} {describe_exit(status)}"
            delay = restarts.delay(status, served)
            if delay is None:
                raise UsageError(f"giving up after {MOST_CRASHES} crashes in a row: {what}")
            log.warning("%s, and its connections are lost; starting another in %g s", what, delay)
            await asyncio.sleep(delay)
            if self._stopping:
                return
            self._children[index].close(0)
            self._children[index] = Child(
                replace(self._orders[index], is_replacement=self.board.has_opened(0))
            )

    async def _watch(self, index: int) -> tuple[int, float | None]:
        """Its exit status, and for how long it served. One that freezes is killed."""
        process, clock = self._children[index].process, AwakeClock()
        began, beats, beaten_at = None, 0, 0.0
        while (status := process.poll()) is None:
            await asyncio.sleep(POLL_SECONDS)
            now = clock()
            if beats != (beats := self.board.beats(index)):
                began, beaten_at = began or now, now
            elif began and now - beaten_at > FROZEN_SECONDS:
                log.error("router process %d has been frozen for %g s", index, FROZEN_SECONDS)
                process.kill()
        return status, began and clock() - began

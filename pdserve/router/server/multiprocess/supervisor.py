"""How a router's first process starts the others, and replaces one that exits or freezes.

The first process opens every listening socket and keeps it, so connections wait while a child is replaced.
"""

import asyncio
import logging
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from pdserve.api.protocols.responses.store import ResponseStore
from pdserve.common.errors import UsageError
from pdserve.common.system.children import Child, Exit, describe_exit, restart_on_exit, spawn, stop
from pdserve.common.system.clock import AwakeClock
from pdserve.router.server.multiprocess.board import WAS_READY, Board
from pdserve.router.server.spec import RouterSpec

log = logging.getLogger(__name__)

PARENT_EXITED = signal.SIGUSR1  # not SIGKILL, so that a child can send its last replies
EXIT_SECONDS = 2.0
FROZEN_SECONDS = 30.0
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class ProcessSpec:
    """What a child is told. It has the keys, so it is sent on standard input and not on the command line."""

    router: RouterSpec
    public_fd: int
    private_fd: int | None = None  # the loopback port at which a worker registers with its own HTTP front
    count: int = 1
    index: int = 0
    board_fd: int | None = None
    is_replacement: bool = False
    store_fd: int | None = None  # leads to the first process's stored responses


def spawn_router(spec: ProcessSpec) -> Child:
    fds = [fd for fd in (spec.public_fd, spec.private_fd, spec.board_fd, spec.store_fd) if fd is not None]
    child = spawn(f"{__package__}.child", stdin=subprocess.PIPE, pass_fds=fds)
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(msgspec.json.encode(spec))
    return child


def stop_routers(*children: Child) -> None:
    stop(children, PARENT_EXITED, EXIT_SECONDS)


class Supervisor:
    def __init__(
        self, spec: RouterSpec, listeners: Sequence[socket.socket], board: Board, store: ResponseStore
    ) -> None:
        self._spec = spec
        self._listeners = listeners
        self._board = board
        self._store = store
        self._stopping = False
        self._children: dict[int, Child] = {}
        for index in board.siblings:
            self._start(index)

    async def run(self) -> None:
        """Returns once the children have been stopped and have exited. Raises if one keeps crashing."""
        await asyncio.gather(*map(self._keep_running, self._children))

    def stop(self, number: int) -> None:
        self._stopping = True
        for index, child in self._children.items():
            self._listeners[index].close()
            child.send_signal(number)

    def close(self) -> None:
        stop_routers(*self._children.values())

    def _start(self, index: int) -> None:
        if not self._stopping:
            board, fd = self._board, self._listeners[index].fileno()
            is_replacement = bool(board.rows[0][WAS_READY])
            with self._store.share() as store:
                spec = ProcessSpec(
                    self._spec, fd, None, board.count, index, board.fd, is_replacement, store.fileno()
                )
                self._children[index] = spawn_router(spec)

    async def _keep_running(self, index: int) -> None:
        wait, start = partial(self._wait, index), partial(self._start, index)
        if failure := await restart_on_exit("router process", wait, start):
            raise UsageError(failure)

    async def _wait(self, index: int) -> Exit | None:
        child, clock = self._children[index], AwakeClock()
        began, heartbeats, heard_at = None, 0, 0.0
        while (status := child.poll()) is None:
            await asyncio.sleep(POLL_SECONDS)
            now, latest = clock(), self._board.heartbeats(index)
            if latest != heartbeats:
                began, heartbeats, heard_at = began or now, latest, now
            elif began and now - heard_at > FROZEN_SECONDS:
                log.error("router process %d has been frozen for %g s", index, FROZEN_SECONDS)
                child.kill()
        self._board.mark_exited(index)
        reason = f"router process {index} {describe_exit(status)}, and its connections are lost"
        return None if self._stopping else Exit(status, began and clock() - began, reason)

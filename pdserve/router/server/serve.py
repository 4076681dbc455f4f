"""Running one process of a router: its directory, its HTTP servers and its signals."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import uvloop

from pdserve.api.app import create_app
from pdserve.api.http.uvicorn_server import HttpServer
from pdserve.common.net.address import raise_file_limit
from pdserve.common.system.clock import AwakeClock
from pdserve.common.system.logs import configure_logging
from pdserve.registry.directory import RENEW_SECONDS, Directory
from pdserve.registry.embedded import EmbeddedDirectory
from pdserve.registry.etcd.directory import EtcdDirectory
from pdserve.registry.etcd.location import locate_etcd
from pdserve.registry.fixed import FixedDirectory
from pdserve.router.metrics.routes import observe_router
from pdserve.router.placement.slo import SloTargets
from pdserve.router.server.board import Board
from pdserve.router.server.processes import Children, Orders
from pdserve.router.server.routes import REGISTRY_ROOT, add_cluster_routes, add_registry_routes
from pdserve.router.server.service import Router
from pdserve.router.server.spec import RouterSpec

if TYPE_CHECKING:
    from pdserve.router.server.member import Siblings

log = logging.getLogger(__name__)

Companion = Callable[[Router], Coroutine[None, None, None]]

YOUNG_OBJECTS = 20_000  # with Python's own threshold, each frame of tokens would set off a collection
ORPHAN_SECONDS = 1.2  # for a child's last replies, once its parent has gone
JOIN_SECONDS = 5.0  # that a replacement may keep connections waiting while it finds the workers
FEW_CONNECTIONS = 2048
PRIVATE_CONNECTIONS = 256  # for the other processes of this router, or for a worker behind its own front


@dataclass(frozen=True)
class _Seat:
    """A process's sockets, and its place among the others."""

    public: socket.socket
    private: socket.socket | None = None
    board: Board | None = None
    index: int = 0
    ports: Sequence[int] = ()
    has_parent: bool = False
    is_replacement: bool = False


def _open_directory(spec: RouterSpec, clock: AwakeClock) -> Directory:
    if spec.etcd_url:
        return EtcdDirectory(locate_etcd(spec.etcd_url, spec.etcd), spec.access)
    if spec.worker_urls:
        return FixedDirectory(spec.worker_urls, spec.access)
    return EmbeddedDirectory(clock)


async def _no_siblings(path: str) -> list[bytes]:
    return []


class _Process:
    def __init__(self, spec: RouterSpec, seat: _Seat, children: Children | None) -> None:
        self._seat = seat
        self._children = children
        self._max_connections = spec.api.max_connections
        clock = AwakeClock()
        self._directory = directory = _open_directory(spec, clock)
        self._siblings: Siblings | None = None
        if seat.board:
            from pdserve.router.server import (
                member,  # aiohttp is slow to import, and one process has no use for it
            )

            self._router: Router = member.MemberRouter(spec, directory, clock, seat.board, seat.index)
            self._siblings = member.Siblings(spec, seat.board, seat.index, seat.ports)
        else:
            self._router = Router(spec, directory, clock)
        router, siblings = self._router, self._siblings
        app = create_app(router, spec.api, [REGISTRY_ROOT], spec.front.side if spec.front else None)
        add_cluster_routes(app, router, directory, spec.front is not None)
        private_address = seat.private.getsockname() if seat.private else None
        add_registry_routes(app, router, directory, spec, private_address, siblings)
        observe_router(app, router, spec.observe, siblings.get if siblings else _no_siblings, spec.slo)
        self._public = HttpServer(app, spec.api, spec.drain_timeout)
        self._private = HttpServer(app, replace(spec.api, max_connections=PRIVATE_CONNECTIONS), 1)

    async def run(self, companion: Companion | None) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop, number)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            loop.add_signal_handler(signal.SIGHUP, self._stop, signal.SIGHUP)
        if self._seat.has_parent:
            loop.add_reader(sys.stdin.fileno(), self._orphaned)
        if (most := self._public.connections.limits()[0]) < FEW_CONNECTIONS and most < self._max_connections:
            log.warning("the file limit leaves room for only %d requests at once: raise `ulimit -Hn`", most)
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        servers = [asyncio.create_task(self._serve_clients())]
        if self._seat.private:
            servers.append(asyncio.create_task(self._private.serve(self._seat.private)))
        others = [asyncio.create_task(self._router.run())]
        if companion:
            others.append(asyncio.create_task(companion(self._router)))
        await asyncio.wait([*servers, *others], return_when=asyncio.FIRST_COMPLETED)
        self._stop(signal.SIGINT)
        self._private.stop(at_once=True)
        outcomes = await asyncio.gather(*servers, return_exceptions=True)
        for task in others:
            task.cancel()
        outcomes += await asyncio.gather(*others, return_exceptions=True)
        self._directory.close()
        if self._siblings:
            await self._siblings.close()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def _serve_clients(self) -> None:
        if self._seat.is_replacement:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(JOIN_SECONDS):
                    await self._learn_of_workers()
                    while self._router.obstacle and not self._public.is_stopping:
                        await asyncio.sleep(0.05)
        serving = [self._public.serve(self._seat.public)]
        await asyncio.gather(*serving, *([self._children.keep_running()] if self._children else []))

    async def _learn_of_workers(self) -> None:
        """Their own renewals may never come: they can be among the connections that are kept waiting."""
        if self._siblings and isinstance(self._directory, EmbeddedDirectory):
            for info in await self._siblings.workers():
                self._directory.renew(info)
        else:
            await asyncio.sleep(RENEW_SECONDS)  # by then the whole list has been read

    def _stop(self, number: int) -> None:
        self._public.stop(at_once=number != signal.SIGTERM)
        if self._children:
            self._children.stop(number)

    def _orphaned(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(sys.stdin.fileno())
        self._stop(signal.SIGTERM)
        loop.call_later(ORPHAN_SECONDS, self._stop, signal.SIGINT)


def _run(spec: RouterSpec, seat: _Seat, children: Children | None, companion: Companion | None) -> None:
    async def main() -> None:
        await _Process(spec, seat, children).run(companion)

    raise_file_limit()
    uvloop.run(main())


def serve_router(
    listeners: Sequence[socket.socket], spec: RouterSpec, companion: Companion | None = None
) -> None:
    """Serve, in one process for each listener, until a signal comes or `companion` ends."""
    if spec.slo.limits_ms or spec.routing.adaptive_without:
        log.info("%s", SloTargets.of(spec.routing, spec.slo).describe())
    if len(listeners) == 1:
        return _run(spec, _Seat(listeners[0]), None, companion)
    with contextlib.closing(Children(spec, listeners)) as children:
        _run(
            spec,
            _Seat(listeners[0], children.private[0], children.board, 0, children.ports),
            children,
            companion,
        )


def serve_child(orders: Orders) -> None:
    spec, ports = orders.spec, orders.private_ports
    name = f"{spec.name}-{orders.index}" if orders.index else spec.name
    configure_logging(name, spec.observe.log_format, spec.observe.log_level)
    if orders.is_replacement:  # the cluster has been whole once, which is all that opening waits for
        spec = replace(spec, expected_workers=1)
    seat = _Seat(
        socket.socket(fileno=orders.public_fd),
        socket.socket(fileno=orders.private_fd),
        None if orders.board_fd is None else Board(orders.board_fd, len(ports)),
        orders.index,
        ports,
        has_parent=True,
        is_replacement=orders.is_replacement,
    )
    _run(spec, seat, None, None)

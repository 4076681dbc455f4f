"""Running a router's HTTP server."""

import asyncio
import contextlib
import gc
import math
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator

import uvicorn
import uvloop

from pdserve.api.app import create_app
from pdserve.api.config import ApiConfig
from pdserve.common.clock import AwakeClock
from pdserve.common.config import RoutingConfig
from pdserve.common.secret import AccessConfig
from pdserve.registry.embedded import REGISTER_PATH, EmbeddedDirectory
from pdserve.router.routes import add_cluster_routes, add_registry_route
from pdserve.router.service import Router

Companion = Callable[[Router], Coroutine[None, None, None]]


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again on its way out, before our own clean-up."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self.stop, number != signal.SIGTERM)
        yield

    def stop(self, at_once: bool) -> None:
        """Accept no more connections; unless `at_once`, let the open replies finish."""
        self.should_exit = True
        if at_once:
            for connection in list(self.server_state.connections):
                connection.transport.abort()


def serve_router(
    listener: socket.socket,
    routing: RoutingConfig,
    api: ApiConfig,
    access: AccessConfig,
    drain_timeout: float,
    companion: Companion | None = None,
    expected_workers: int | None = None,
) -> None:
    """Serve until a signal comes, or until `companion`, which runs beside the router, ends."""

    async def main() -> None:
        clock = AwakeClock()
        directory = EmbeddedDirectory(clock)
        router = Router(routing, access, directory, clock, expected_workers)
        app = create_app(router, api, open_paths=[REGISTER_PATH])
        add_cluster_routes(app, router)
        add_registry_route(app, router, directory, access)
        server = _Server(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                backlog=4096,
                timeout_keep_alive=75,  # longer than clients keep idle connections, so they close first
                timeout_graceful_shutdown=math.ceil(drain_timeout),
                proxy_headers=False,
            )
        )
        gc.freeze()
        serving = asyncio.create_task(server.serve([listener]))
        others = [asyncio.create_task(router.run())]
        if companion:
            others.append(asyncio.create_task(companion(router)))
        await asyncio.wait([serving, *others], return_when=asyncio.FIRST_COMPLETED)
        server.stop(at_once=True)
        await serving
        for task in others:
            task.cancel()
        for outcome in await asyncio.gather(*others, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    uvloop.run(main())

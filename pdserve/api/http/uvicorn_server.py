"""The HTTP server, and the only module that relies on uvicorn's internals.

ASGI shows an application neither a connection that has sent no request nor one that does not read, and has no
way to drop one. So this extends uvicorn's protocol class, and pyproject.toml caps uvicorn at the newest
version that tests/api/test_connections.py has passed with. The limits themselves are in connections.py.
"""

import asyncio
import contextlib
import http.client
import math
import socket
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from pdserve.api.config import ApiConfig
from pdserve.api.http.access import AT_LIMIT, SERVER_SEND, error_response
from pdserve.api.http.connections import Connections, Phase
from pdserve.common.errors import Refused

MAX_HEADER_BYTES = 32 << 10
MAX_HEADERS = 128
MAX_PIPELINED = 16


def transport_of(scope: Scope) -> asyncio.Transport | None:
    """A request's connection; None under any other server."""
    return getattr(_cycle_of(scope), "transport", None)


def chunked_transport_of(scope: Scope) -> asyncio.Transport | None:
    """The same, if the reply has begun and HTTP chunks may be written straight to it."""
    return transport_of(scope) if getattr(_cycle_of(scope), "chunked_encoding", False) else None


def _cycle_of(scope: Scope) -> object:
    return getattr(scope[SERVER_SEND], "__self__", None)


class _StopParsing(Exception):
    """Raised in a callback of the parser. uvicorn then calls `send_400_response`."""


class _Protocol(HttpToolsProtocol):
    """Tells `Connections` which phase its connection is in, and bounds what the parser may pile up."""

    def __init__(self, limits: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._unanswered: deque[RequestResponseCycle] = deque()  # more than one if the client pipelines
        self._reading = Phase.NEW  # how much of the newest request has arrived
        self._unparsed = 0  # bytes since the last piece of a body, or the last end of headers
        self._header_bytes = 0
        self._ignores_input = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = self._limits.open(transport, self._close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.forget(self._connection)
        self._notify_disconnect()
        self._unanswered.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self._unparsed += len(data)
        super().data_received(data)
        # The parser buffers a header line until it ends.
        if self._unparsed > MAX_HEADER_BYTES and not self._ignores_input:
            self._close(_headers_too_large())
        self._report()

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= MAX_PIPELINED:
            self._unanswered[-1].keep_alive = False  # the client repeats the rest on another connection
            self._ignores_input = True
            raise _StopParsing
        super().on_message_begin()
        self._reading, self._header_bytes = Phase.HEADERS, 0
        self._report()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        self._check_headers(len(self.headers) + 1)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._check_headers(len(self.headers))
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._reading, self._unparsed = Phase.BODY, 0
        self.scope[AT_LIMIT] = not self._limits.admit(self._connection)  # type: ignore[literal-required]
        self._report()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._unparsed = 0
        if self._unanswered:  # the rest of a body that has been refused does not extend the time-out
            self._limits.received_body(self._connection, len(body))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._reading, self._unparsed = Phase.IDLE, 0

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft().body = bytearray()  # what the route did not read
        super().on_response_complete()
        self._unset_keepalive_if_required()  # any byte resets uvicorn's timer, so we keep our own
        self._report()

    def send_400_response(self, msg: str) -> None:
        if not self._ignores_input:
            self._close(Refused(400, "The request is not valid HTTP/1.1."))

    def _check_headers(self, count: int) -> None:
        if count > MAX_HEADERS or len(self.url) + self._header_bytes > MAX_HEADER_BYTES:
            self._close(_headers_too_large())
            raise _StopParsing

    def _report(self) -> None:
        complete = len(self._unanswered) - (self._reading is Phase.BODY)
        self._limits.enter(self._connection, Phase.SERVING if complete > 0 else self._reading)

    def _close(self, refusal: Refused | None) -> None:
        self._ignores_input = True
        if self.transport.is_closing():
            return
        # An error must not be written in the middle of another reply, or follow this request's own.
        if self._reading is Phase.BODY:
            is_due = len(self._unanswered) == 1 and not self.cycle.response_started
        else:
            is_due = not self._unanswered
        if refusal and is_due:
            self.transport.write(_as_http(refusal, self.scope if self._reading is Phase.BODY else None))
        self._notify_disconnect()
        self.transport.close()

    def _notify_disconnect(self) -> None:
        for cycle in self._unanswered:  # uvicorn notifies only the newest of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()


def _headers_too_large() -> Refused:
    return Refused(
        431, f"A request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes with its URL."
    )


def _as_http(refusal: Refused, scope: Any) -> bytes:
    response = error_response(refusal, scope)
    status = f"HTTP/1.1 {response.status_code} {http.client.responses.get(response.status_code, '')}".encode()
    headers = [b"%b: %b" % header for header in response.raw_headers]
    return b"\r\n".join([status, *headers, b"connection: close", b"", response.body])


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again on its way out, before our own clean-up."""
        yield


class HttpServer:
    def __init__(self, app: ASGIApp, config: ApiConfig, drain_timeout: float) -> None:
        self.connections = Connections(config)
        protocol: Any = partial(_Protocol, self.connections)
        self._server = _Server(
            uvicorn.Config(
                app,
                http=protocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                backlog=4096,
                timeout_graceful_shutdown=math.ceil(drain_timeout),
                proxy_headers=False,
            )
        )

    @property
    def is_stopping(self) -> bool:
        return self._server.should_exit

    async def serve(self, listener: socket.socket) -> None:
        """Until `stop` is called and the open replies have ended."""
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self.connections.watch())
            await self._server.serve([listener])
            watching.cancel()

    def stop(self, at_once: bool) -> None:
        """Accept no more connections; unless `at_once`, let the open replies finish."""
        self._server.should_exit = True
        if at_once:
            self._server.config.timeout_graceful_shutdown = 1
            self.connections.abort_all()

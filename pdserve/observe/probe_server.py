"""The small HTTP server on a worker's --metrics-port.

It lives in the worker's own process and takes a thread for each connection, so connections are few and short.
"""

import io
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pdserve.observe import metrics

log = logging.getLogger(__name__)

Answer = Callable[[str], tuple[int, bytes]]  # from a path to a status and a body

MAX_CONNECTIONS = 64
CONNECTION_SECONDS = 10.0
MAX_HEADER_BYTES = 32 << 10


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"

    def handle(self) -> None:
        """The base class would take 6 MB of headers, so they are read here first."""
        head = b""
        while not head.endswith((b"\n\r\n", b"\n\n")):
            if not (line := self.rfile.readline(MAX_HEADER_BYTES - len(head))):
                return
            head += line
        with self.rfile:
            self.rfile = io.BytesIO(head)
        super().handle()

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", metrics.CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, answer: Answer) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.answer = answer
        self._deadlines: dict[socket.socket, float] = {}  # the oldest first

    def process_request(self, request: Any, client_address: Any) -> None:
        self._deadlines[request] = time.monotonic() + CONNECTION_SECONDS
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        """Runs after each new connection, and at intervals. Closing the oldest lets a probe in."""
        still_open = [client for client in self._deadlines if client.fileno() >= 0]
        self._deadlines = {client: self._deadlines[client] for client in still_open}
        for client in still_open:
            if len(self._deadlines) > MAX_CONNECTIONS or time.monotonic() > self._deadlines[client]:
                del self._deadlines[client]
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)  # this wakes its thread, which closes it

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a probe or scrape was cut short", exc_info=True)


@contextmanager
def serve_probes(listener: socket.socket, answer: Answer) -> Iterator[None]:
    with _Server(listener, answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), name="metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()

"""Limits what client connections can use: time, file descriptors, and replies that are not read.

Two limits keep the server reachable. Requests are limited, and the excess gets a 503. Connections are limited
to a few more, and a new one replaces the one that has waited longest without a request. So a health check or
a worker's registration always gets in, and descriptors are left for the sessions with workers.
"""

import asyncio
import enum
import logging
import resource
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from pdserve.api.config import ApiConfig
from pdserve.common.errors import Refused

log = logging.getLogger(__name__)

PROGRESS_BYTES = 64 << 10  # a client that moves less within one time-out counts as stalled
SPARE_CONNECTIONS = 64
RESERVED_FILES = (64, 4096)  # a quarter of the file limit, within these bounds; a worker's session takes 4
SWEEP_SECONDS = 1.0
REPORT_SECONDS = 10.0


class Phase(enum.Enum):
    NEW = enum.auto()  # it has sent nothing yet
    HEADERS = enum.auto()
    BODY = enum.auto()
    SERVING = enum.auto()  # a complete request has arrived, and its reply is not complete
    IDLE = enum.auto()


@dataclass(eq=False)
class ClientConnection:
    transport: asyncio.Transport
    close: Callable[[Refused | None], None]  # answers with the error first, if there is one and one is due
    since: float  # the start of its phase, or the last progress of its body
    read_at: float  # its last progress in reading its reply
    phase: Phase = Phase.NEW
    is_admitted: bool = False  # its request counts against the limit
    body_bytes: int = 0  # since the last progress
    unread: int = 0  # bytes of its reply, at the last sweep
    unread_mark: int = 0  # the same at `read_at`


class Connections:
    def __init__(self, config: ApiConfig) -> None:
        self._config = config
        self._now = 0.0  # advanced by the sweeps, so that a pause of this process is not blamed on clients
        # Every connection is in one of these, the oldest first.
        self._waiting: OrderedDict[ClientConnection, None] = OrderedDict()  # no admitted request
        self._uploading: OrderedDict[ClientConnection, None] = OrderedDict()
        self._serving: OrderedDict[ClientConnection, None] = OrderedDict()
        self._events: Counter[str] = Counter()
        self._reported_at = -REPORT_SECONDS

    def __len__(self) -> int:
        return len(self._waiting) + len(self._uploading) + len(self._serving)

    def limits(self) -> tuple[int, int]:
        """The maximum numbers of requests and of connections."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        least, most = RESERVED_FILES
        usable = max(2, files - min(max(files // 4, least), most))
        spare = min(SPARE_CONNECTIONS, max(1, usable // 4))
        requests = min(self._config.max_connections, usable - spare)
        return requests, requests + spare

    def open(self, transport: asyncio.Transport, close: Callable[[Refused | None], None]) -> ClientConnection:
        _, most = self.limits()
        while len(self) >= most and (replaceable := self._waiting or self._uploading):
            self._abort(next(iter(replaceable)), "replaced by a new one at the limit")
        connection = ClientConnection(transport, close, self._now, self._now)
        self._waiting[connection] = None
        return connection

    def forget(self, connection: ClientConnection) -> None:
        for group in (self._waiting, self._uploading, self._serving):
            group.pop(connection, None)

    def admit(self, connection: ClientConnection) -> bool:
        """A request's headers have arrived. At the limit it replaces the oldest unfinished upload."""
        if not connection.is_admitted:
            most, _ = self.limits()
            if len(self._uploading) + len(self._serving) >= most and self._uploading:
                refusal = Refused(503, "The server is full, and this request's body was slow: try again.")
                self._close(next(iter(self._uploading)), refusal, "with a slow body closed at the limit")
            connection.is_admitted = len(self._uploading) + len(self._serving) < most
            if not connection.is_admitted:
                self._events["with a request beyond the limit"] += 1
        return connection.is_admitted

    def enter(self, connection: ClientConnection, phase: Phase) -> None:
        if phase is connection.phase or connection.transport.is_closing():
            return
        if (connection.phase, phase) != (Phase.NEW, Phase.HEADERS):
            connection.since, connection.body_bytes = self._now, 0
        connection.phase = phase
        connection.is_admitted &= phase in (Phase.BODY, Phase.SERVING)
        self._regroup(connection)

    def received_body(self, connection: ClientConnection, size: int) -> None:
        connection.body_bytes += size
        if connection.body_bytes >= PROGRESS_BYTES:
            connection.since, connection.body_bytes = self._now, 0

    def abort_all(self) -> None:
        for connection in self._all():
            connection.transport.abort()

    async def watch(self) -> None:
        """One sweep for all connections costs far less than a timer per request, and nothing per token."""
        config = self._config
        seconds = min(SWEEP_SECONDS, config.request_read_timeout / 4, config.keep_alive_timeout / 4)
        while True:
            await asyncio.sleep(seconds)
            self._now += seconds
            self._close_late()
            self._cut_off_readers()
            self._report()

    def _all(self) -> list[ClientConnection]:
        return [*self._waiting, *self._uploading, *self._serving]

    def _regroup(self, connection: ClientConnection) -> None:
        self.forget(connection)
        if not connection.is_admitted:
            self._waiting[connection] = None
        else:
            (self._uploading if connection.phase is Phase.BODY else self._serving)[connection] = None

    def _close_late(self) -> None:
        timeout = self._config.request_read_timeout
        for connection in [*self._waiting, *self._uploading]:
            phase, waited = connection.phase, self._now - connection.since
            if phase is Phase.IDLE:
                if waited > self._config.keep_alive_timeout:
                    connection.close(None)
            elif phase is not Phase.SERVING and waited > timeout and not connection.transport.is_closing():
                late = "The body stalled" if phase is Phase.BODY else "The headers did not arrive"
                refusal = Refused(408, f"{late} for {timeout:g} s.")
                self._close(
                    connection, None if phase is Phase.NEW else refusal, "sent no complete request in time"
                )

    def _cut_off_readers(self) -> None:
        stuck, total, largest = [], 0, 0
        for connection in self._all():
            before, unread = connection.unread, connection.transport.get_write_buffer_size()
            connection.unread = unread
            if not unread:
                continue
            # A stream that still grows is bounded by its backlog instead.
            if unread > before or unread <= connection.unread_mark - PROGRESS_BYTES:
                connection.unread_mark, connection.read_at = unread, self._now
            if self._now - connection.read_at > self._config.stream_stall_timeout:
                self._abort(connection, "did not read a reply")
                continue
            total, largest = total + unread, max(largest, unread)
            if unread >= before > 0:
                stuck.append(connection)
        # The largest reply is not counted, since a single one may rightly exceed the budget.
        for connection in sorted(stuck, key=lambda each: -each.unread):
            if total - largest <= self._config.max_buffered_bytes:
                break
            total -= connection.unread
            self._abort(connection, "cut off as unread replies passed --max-buffered-bytes")

    def _close(self, connection: ClientConnection, refusal: Refused | None, event: str) -> None:
        connection.close(refusal)
        connection.is_admitted = False
        self._regroup(connection)
        self._events[event] += 1

    def _abort(self, connection: ClientConnection, event: str) -> None:
        connection.transport.abort()
        self.forget(connection)
        self._events[event] += 1

    def _report(self) -> None:
        """One line for many connections, so that a flood of connections cannot flood the log."""
        if self._events and self._now - self._reported_at >= REPORT_SECONDS:
            events = "; ".join(f"{count} {event}" for event, count in self._events.items())
            limit = f"the limit is {self.limits()[0]} requests, from --max-connections and the file limit"
            log.warning("client connections: %s (%d are open; %s)", events, len(self), limit)
            self._events.clear()
            self._reported_at = self._now

"""What Mooncake and NIXL share: one-sided writes, which bypass the receiver and cannot be cancelled.

A write that outlasts its deadline is reported as failed but not drained, and is still watched. If it then
completes, it is reported again as drained, and both sides can free their pages. If the library reports a
failure instead, some bytes may be anywhere on the way, so it never counts as drained.
"""

import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import msgspec
from msgspec import Struct

from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import Region
from pdserve.transfer.io.send_queues import Declined, SendQueues, StillInFlight, total_bytes
from pdserve.transfer.plan import Span
from pdserve.transfer.transport import TransportContext

STRIPE_BYTES = 1 << 30
SLOWEST_BYTES_PER_SECOND = 100e6  # neither library shows progress, so a deadline grows with the size
WATCH_SECONDS = 3600.0
REGISTRATION_REMEDY = "raise `ulimit -l`; a GPU needs nvidia-peermem or dma-buf; `pdserve doctor` checks both"

Copy = tuple[int, int, int]  # our address, the peer's address, length


class Target(Struct, frozen=True):
    """The details in a one-sided endpoint."""

    worker_id: str
    contact: bytes  # for the library
    regions: dict[str, tuple[int, int]]  # address and size
    gpu: int | None


class PendingWrite(Protocol):
    def wait(self, seconds: float) -> bool:
        """Wait that long at most. Raises `OSError` if the library has given the write up."""

    def release(self) -> None: ...


class Library(Protocol):
    @property
    def contact(self) -> bytes: ...

    def connect(self, target: Target) -> None:
        """Reach that worker, not a successor, in bounded time, or raise `OSError`. Nothing is written."""

    def start(self, target: Target, copies: list[Copy]) -> PendingWrite:
        """Raises `OSError` only if nothing was written."""

    def disconnect(self, target: Target) -> None: ...

    def close(self) -> None: ...


class _Link:
    """The library's state for one peer. It outlives a forgotten channel while a write is watched."""

    def __init__(self) -> None:
        self.write_lock = threading.Lock()  # locked from the start of a write until it completes or fails
        self.connected: Target | None = None

    def disconnect(self, library: Library) -> None:
        if self.connected:
            library.disconnect(self.connected)
            self.connected = None


@dataclass(eq=False)
class _Channel:
    _context: TransportContext
    _library: Library
    _closed: threading.Event
    _link: _Link
    _peer_id: str
    _peer: Endpoint
    _target: Target | None = None
    _interrupted: bool = False

    def send(self, ticket: int, spans: list[Span]) -> None:
        target = self._target = self._target or _read_target(self._peer_id, self._peer)
        copies = _copies(spans, self._context.regions, target)
        if not copies:
            return
        if not self._link.write_lock.acquire(timeout=self._context.timeout):
            raise TimeoutError("an earlier write to this peer is still stuck")
        try:
            if not self._link.connected:
                self._library.connect(target)
                self._link.connected = target
            if self._interrupted:
                raise ConnectionAbortedError("the link was dropped")
            pending = self._library.start(target, copies)
        except BaseException:
            self._link.write_lock.release()
            raise
        seconds = self._context.timeout + total_bytes(spans) / SLOWEST_BYTES_PER_SECOND
        try:
            completed = _wait_for(pending, seconds, lambda: self._interrupted)
        except OSError as error:
            self._finish(pending)
            raise StillInFlight(str(error)) from None
        if not completed:
            reason = "the link was dropped" if self._interrupted else f"no completion in {seconds:.1f} s"
            raise StillInFlight(reason, lambda: self._wait_drained(pending))
        self._finish(pending)

    def _wait_drained(self, pending: PendingWrite) -> bool:
        try:
            return _wait_for(pending, WATCH_SECONDS, self._closed.is_set)
        except OSError:
            return False
        finally:
            self._finish(pending)
            self.disconnect()

    def _finish(self, pending: PendingWrite) -> None:
        pending.release()
        self._link.write_lock.release()

    def interrupt(self) -> None:
        self._interrupted = True

    def disconnect(self) -> None:
        if self._link.write_lock.acquire(blocking=False):  # otherwise a write still needs the connection
            try:
                self._link.disconnect(self._library)
            finally:
                self._link.write_lock.release()


def _wait_for(pending: PendingWrite, seconds: float, stop: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not pending.wait(0.1):
        if stop() or time.monotonic() > deadline:
            return False
    return True


def _read_target(peer_id: str, peer: Endpoint) -> Target:
    try:
        target = msgspec.msgpack.decode(peer.details, type=Target)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Declined(f"malformed {peer.transport} endpoint: {error}") from None
    if target.worker_id != peer_id:
        raise Declined(f"worker {peer_id} is gone: the endpoint is another worker's")
    return target


def _copies(spans: list[Span], regions: Mapping[str, Region], target: Target) -> list[Copy]:
    """The loop makes no calls for a span, because it runs between a step's end and the first byte."""
    copies, current, here, there, size = [], None, 0, 0, 0
    for region, source, offset, length in spans:
        if region != current:
            current, here, (there, size) = region, regions[region].address, target.regions.get(region, (0, 0))
        if not 0 <= offset < offset + length <= size:
            raise Declined(f"{Span(region, source, offset, length)} lies outside the receiver's memory")
        copies.append((here + source, there + offset, length))
    return copies


class OneSidedTransport:
    def __init__(
        self, name: str, context: TransportContext, library: Library, gpu: int | None, rdma: bool
    ) -> None:
        regions = {name: (region.address, region.size) for name, region in context.regions.items()}
        details = msgspec.msgpack.encode(Target(context.worker_id, library.contact, regions, gpu))
        self.endpoint = Endpoint(name, details, one_sided=True, rdma=rdma)
        self.library = library
        self._context = context
        self._closed = threading.Event()
        self._links: weakref.WeakValueDictionary[str, _Link] = weakref.WeakValueDictionary()
        # One thread: each library spreads a batch over its own threads and queue pairs.
        self._queues = SendQueues(context.regions, self._channel, 1, STRIPE_BYTES)
        self.write, self.forget = self._queues.write, self._queues.forget

    def _channel(self, peer_id: str, peer: Endpoint) -> _Channel:
        link = self._links.setdefault(peer_id, _Link())
        return _Channel(self._context, self.library, self._closed, link, peer_id, peer)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._queues.close()
        for link in list(self._links.values()):
            with link.write_lock:  # a thread waiting for a drain releases it once we are closed
                link.disconnect(self.library)
        self.library.close()

"""The sending side of every transport: a queue for each peer, emptied by a few threads.

A write is cut into stripes, and each thread sends stripes over a channel of its own.
A peer that hangs therefore delays no other peer, and no library call runs on the engine's thread.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import Region
from pdserve.transfer.plan import Span
from pdserve.transfer.transport import OnDone, WriteResult

log = logging.getLogger(__name__)

MAX_SPANS = 1024  # in one stripe; Mooncake's TCP path refuses much larger batches
MIN_STRIPE_BYTES = 1 << 20


class Declined(Exception):
    """This write is refused, but the channel remains usable."""


class StillInFlight(Exception):
    """A one-sided write failed, and its bytes may still arrive.

    `wait_drained` waits, and returns true once they no longer can, or false if that cannot be learnt.
    """

    def __init__(self, reason: str, wait_drained: Callable[[], bool] | None = None) -> None:
        super().__init__(reason)
        self.wait_drained = wait_drained


class Channel(Protocol):
    """A way to one peer, used by one thread. It connects when it needs to."""

    def send(self, ticket: int, spans: list[Span]) -> None:
        """Return once the bytes are visible at the peer. Any failure takes bounded time."""

    def interrupt(self) -> None:
        """Make a `send` on another thread fail soon, where that is possible."""

    def disconnect(self) -> None: ...


def batches(spans: Iterable[Span], most_bytes: int) -> Iterator[list[Span]]:
    """The same bytes in the same order, cut into lists of at most `most_bytes` and MAX_SPANS."""
    batch: list[Span] = []
    room = most_bytes
    for span in spans:
        if 0 < span.length < room and len(batch) < MAX_SPANS - 1:  # the usual case, kept cheap
            batch.append(span)
            room -= span.length
            continue
        region, source, target, length = span
        while length > 0:
            taken = min(length, room)
            batch.append(Span(region, source, target, taken))
            source, target, length, room = source + taken, target + taken, length - taken, room - taken
            if not room or len(batch) == MAX_SPANS:
                yield batch
                batch, room = [], most_bytes
    if batch:
        yield batch


def total_bytes(spans: Iterable[Span]) -> int:
    return sum(map(attrgetter("length"), spans))


def within(offset: int, length: int, size: int) -> bool:
    return offset >= 0 and length > 0 and offset + length <= size


@dataclass
class _Write:
    ticket: int
    done: OnDone
    unfinished: int
    error: str | None = None
    in_flight: int = 0


class _Peer:
    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._stripes: deque[tuple[_Write, list[Span]]] = deque()
        self._changed = threading.Condition()
        self._reporting = threading.Lock()
        self._dropped = False
        self.threads = [
            threading.Thread(target=self._run, args=(channel,), name="kv-send", daemon=True)
            for channel in channels
        ]
        for thread in self.threads:
            thread.start()

    def put(self, write: _Write, stripes: list[list[Span]]) -> None:
        with self._changed:
            self._stripes.extend((write, stripe) for stripe in stripes)
            self._changed.notify(len(stripes))

    def drop(self) -> None:
        with self._changed:
            self._dropped = True
            self._fail_queued("the link was dropped")
            self._changed.notify_all()
        for channel in self._channels:
            channel.interrupt()

    def _fail_queued(self, error: str) -> None:
        with self._changed:
            for write, _ in self._stripes:
                write.error = write.error or error

    def _run(self, channel: Channel) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stripes or self._dropped)
                if not self._stripes:
                    break
                write, stripe = self._stripes.popleft()
            self._send_stripe(channel, write, stripe)
        channel.disconnect()

    def _send_stripe(self, channel: Channel, write: _Write, stripe: list[Span]) -> None:
        in_flight = None
        try:
            if write.error is None:
                channel.send(write.ticket, stripe)
        except Declined as refusal:
            write.error = write.error or str(refusal)
        except Exception as failure:
            if isinstance(failure, StillInFlight):
                in_flight = failure
            elif not isinstance(failure, OSError):
                log.exception("a KV transfer failed unexpectedly")
            error = str(failure) or type(failure).__name__
            write.error = write.error or error
            # Otherwise each write in the queue would wait out a time-out of its own.
            self._fail_queued(error)
            channel.disconnect()
        self._account(write, finished=1, in_flight=1 if in_flight else 0)
        if in_flight and in_flight.wait_drained:
            threading.Thread(
                target=self._watch, args=(write, in_flight.wait_drained), name="kv-drain", daemon=True
            ).start()

    def _watch(self, write: _Write, wait_drained: Callable[[], bool]) -> None:
        if wait_drained():
            self._account(write, finished=0, in_flight=-1)

    def _account(self, write: _Write, finished: int, in_flight: int) -> None:
        with self._reporting:
            write.unfinished -= finished
            write.in_flight += in_flight
            if write.unfinished or (write.in_flight and not finished):
                return
            try:
                write.done(WriteResult(write.error, drained=not write.in_flight))
            except Exception:
                log.exception("the callback of a KV transfer failed")


class SendQueues:
    """`write`, `forget` and `close` of a transport, given a way to make its channels."""

    def __init__(
        self,
        regions: Mapping[str, Region],
        channel: Callable[[str, Endpoint], Channel],
        threads: int,
        stripe_bytes: int,
    ) -> None:
        self._sizes = {name: region.size for name, region in regions.items()}
        self._channel = channel
        self._thread_count = threads
        self._stripe_bytes = stripe_bytes
        self._peers: dict[str, _Peer] = {}
        self._leaving: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: Sequence[Span], done: OnDone) -> None:
        with self._lock:
            error = "the transport is closed" if self._closed else self._out_of_bounds(spans)
            if error:
                threading.Thread(target=done, args=(WriteResult(error),), daemon=True).start()
                return
            size = total_bytes(spans)
            most = min(max(-(-size // self._thread_count), MIN_STRIPE_BYTES), self._stripe_bytes)
            stripes = (
                [list(spans)] if size <= most and len(spans) <= MAX_SPANS else list(batches(spans, most))
            )
            if peer_id not in self._peers:
                self._peers[peer_id] = _Peer(
                    [self._channel(peer_id, peer) for _ in range(self._thread_count)]
                )
            self._peers[peer_id].put(_Write(ticket, done, len(stripes)), stripes)

    def forget(self, peer_id: str) -> None:
        with self._lock:
            peer = self._peers.pop(peer_id, None)
            if peer:
                peer.drop()
                self._leaving = [thread for thread in self._leaving if thread.is_alive()] + peer.threads

    def close(self) -> None:
        """Fail what is queued, and wait until no thread reads our memory."""
        with self._lock:
            self._closed = True
        for peer_id in list(self._peers):
            self.forget(peer_id)
        for thread in self._leaving:
            thread.join()

    def _out_of_bounds(self, spans: Sequence[Span]) -> str | None:
        for region, source, target, length in spans:
            if not 0 <= source < source + length <= self._sizes.get(region, 0):
                return f"{Span(region, source, target, length)} lies outside the sender's memory"
        return None

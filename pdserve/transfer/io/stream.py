"""Connections of the transports in which the receiver does the writing: `tcp` and `local`.

They differ only in how a write's bytes follow its header, which is a `Sender` and a `Receiver`.
"""

import contextlib
import logging
import socket
import threading
import time
from dataclasses import dataclass
from typing import Protocol

from pdserve.common.peers import Endpoint
from pdserve.transfer.gate import GateClosed
from pdserve.transfer.io.send_queues import Declined, SendQueues
from pdserve.transfer.io.wire import Ack, Wire, WriteHeader, admit, introduce
from pdserve.transfer.plan import Span
from pdserve.transfer.transport import TransportContext

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024


class Sender:
    """By itself it sends nothing, for a transport whose header says where the bytes are."""

    def send(self, spans: list[Span]) -> None:
        """Send the bytes that follow a write's header."""

    def close(self) -> None:
        """Free what this connection allocated."""


class Receiver(Protocol):
    def receive(self, write: WriteHeader) -> None:
        """Copy the bytes in, or raise `GateClosed`. Either way the wire is left at the next frame."""

    def close(self) -> None: ...


class Medium(Protocol):
    def dial(self, peer: Endpoint) -> socket.socket: ...

    def sender(self, wire: Wire) -> Sender: ...

    def receiver(self, wire: Wire) -> Receiver: ...


@dataclass(eq=False)
class _Connection:
    _context: TransportContext
    _medium: Medium
    _peer_id: str
    _peer: Endpoint
    _wire: Wire | None = None
    _sender: Sender | None = None
    _interrupted: bool = False

    def send(self, ticket: int, spans: list[Span]) -> None:
        if self._wire and self._wire.readable():  # nothing is due, so the peer has hung up
            self.disconnect()
        if self._wire is None or self._sender is None:
            self._wire = Wire(self._medium.dial(self._peer), self._context.timeout)
            if self._interrupted:
                raise ConnectionAbortedError("the link was dropped")
            introduce(self._wire, self._context.worker_id, self._peer_id, self._context.secret)
            self._sender = self._medium.sender(self._wire)
        self._wire.send(WriteHeader(ticket, spans))
        self._sender.send(spans)
        self._wire.receive(Ack)

    def interrupt(self) -> None:
        self._interrupted = True
        if wire := self._wire:
            wire.interrupt()

    def disconnect(self) -> None:
        if self._wire:
            self._wire.socket.close()
        if self._sender:
            self._sender.close()
        self._wire = self._sender = None


class StreamTransport:
    def __init__(
        self,
        context: TransportContext,
        endpoint: Endpoint,
        listener: socket.socket,
        medium: Medium,
        threads: int,
        stripe_bytes: int,
    ) -> None:
        self.endpoint = endpoint
        self._context = context
        self._listener = listener
        self._medium = medium
        self._queues = SendQueues(
            context.regions, lambda *peer: _Connection(context, medium, *peer), threads, stripe_bytes
        )
        self.write = self._queues.write
        self._incoming: dict[Wire, threading.Thread] = {}
        self._senders: dict[Wire, str] = {}
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="kv-accept", daemon=True)
        self._acceptor.start()

    def forget(self, peer_id: str) -> None:
        self._queues.forget(peer_id)
        for wire, sender in self._senders.copy().items():
            if sender == peer_id:
                wire.interrupt()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self._queues.close()
        for wire, thread in self._incoming.copy().items():
            wire.interrupt()
            thread.join()

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock, _ = self._listener.accept()
            except OSError as error:
                if not self._closed:  # out of file descriptors, most likely
                    log.warning("cannot accept a %s connection: %s", self.endpoint.transport, error)
                    time.sleep(0.5)
                continue
            if len(self._incoming) >= MAX_CONNECTIONS:
                sock.close()
                continue
            wire = Wire(sock, self._context.timeout)
            thread = threading.Thread(target=self._serve, args=(wire,), name="kv-receive", daemon=True)
            self._incoming[wire] = thread
            thread.start()

    def _serve(self, wire: Wire) -> None:
        try:
            self._senders[wire] = admit(wire, self._context.worker_id, self._context.secret)
            with contextlib.closing(self._medium.receiver(wire)) as receiver:
                while True:
                    wire.idle()
                    try:
                        receiver.receive(wire.receive(WriteHeader))
                    except GateClosed as refusal:
                        wire.send(Ack(str(refusal)))
                    else:
                        wire.send(Ack())
        except (OSError, Declined) as error:
            log.debug("a %s connection ended: %r", self.endpoint.transport, error)
        finally:
            wire.socket.close()
            self._senders.pop(wire, None)
            del self._incoming[wire]

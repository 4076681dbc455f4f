"""The protocol that `tcp` and `local` share: length-prefixed msgpack frames on a stream socket.

    sender                                       receiver
    ClientHello(sender, receiver, nonce)  ->
                                          <-  Challenge(nonce, proof)
    ChallengeResponse(proof)              ->
                                          <-  Ack
    WriteHeader(ticket, spans), bytes     ->     (any number of times)
                                          <-  Ack

An Ack with an error may replace any reply. The secret authenticates both ends; it encrypts nothing.
"""

import contextlib
import hmac
import os
import select
import socket
import struct
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve.transfer.io.send_queues import MAX_SPANS, Declined
from pdserve.transfer.plan import Span

MAGIC = b"PDK1"  # its last byte is the version
MAX_FRAME_BYTES = 256 * 1024
_PREFIX = struct.Struct("!4sI")
_TICKS = 4  # a blocked call returns this often within one time-out

Name = Annotated[str, Meta(max_length=256)]
Nonce = Annotated[bytes, Meta(min_length=32, max_length=32)]


class ClientHello(Struct, tag="Hello"):
    sender: Name
    receiver: Name
    nonce: Nonce


class Challenge(Struct, tag=True):
    nonce: Nonce
    proof: bytes


class ChallengeResponse(Struct, tag="Answer"):
    proof: bytes


class WriteHeader(Struct, tag="Write"):
    ticket: int
    spans: Annotated[list[Span], Meta(max_length=MAX_SPANS)]


class Ack(Struct, tag=True):
    error: str | None = None


Message = TypeVar("Message", bound=Struct)


class ProtocolError(OSError):
    """The other end is not a peer, or not the right one. The connection is of no further use."""


class Wire:
    """A connected socket on which every wait but `idle` fails after `timeout` seconds without progress."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = sock
        self._timeout = timeout
        # The kernel enforces the time-out, so one call moves a full buffer and takes the GIL back only once.
        sock.setblocking(True)
        seconds, fraction = divmod(timeout / _TICKS, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def idle(self) -> None:
        self._poll.poll()

    def readable(self) -> bool:
        return bool(self._poll.poll(0))

    def send_bytes(self, data: memoryview) -> None:
        stalls = 0
        while data:
            try:
                data, stalls = data[self.socket.send(data, socket.MSG_NOSIGNAL) :], 0
            except BlockingIOError:
                stalls = self._stalled(stalls)

    def receive_bytes(self, into: memoryview) -> None:
        stalls = 0
        while into:
            try:
                into, stalls = into[self._receive(into, socket.MSG_WAITALL) :], 0
            except BlockingIOError:
                stalls = self._stalled(stalls)

    def await_bytes(self) -> None:
        stalls = 0
        while not self._poll.poll(self._timeout / _TICKS * 1000):
            stalls = self._stalled(stalls)

    def receive_ready(self, into: memoryview) -> int:
        """Take what has arrived, without waiting for more."""
        try:
            return self._receive(into, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0

    def send(self, message: Struct) -> None:
        body = msgspec.msgpack.encode(message)
        self.send_bytes(memoryview(_PREFIX.pack(MAGIC, len(body)) + body))

    def receive(self, kind: type[Message]) -> Message:
        """The next frame, which must be a `kind`. An Ack that carries an error raises `Declined`."""
        prefix = bytearray(_PREFIX.size)
        self.receive_bytes(memoryview(prefix))
        magic, length = _PREFIX.unpack(prefix)
        if magic != MAGIC or length > MAX_FRAME_BYTES:
            raise ProtocolError("the other end does not speak this version of the transfer protocol")
        body = bytearray(length)
        self.receive_bytes(memoryview(body))
        try:
            message = msgspec.msgpack.decode(body, type=kind | Ack)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"malformed frame: {error}") from None
        if isinstance(message, Ack) and message.error is not None:
            raise Declined(message.error)
        if not isinstance(message, kind):
            raise ProtocolError(f"expected {kind.__name__}")
        return message

    def interrupt(self) -> None:
        """Fail every call on this wire, from any thread."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _receive(self, into: memoryview, flags: int) -> int:
        count = self.socket.recv_into(into, 0, flags)
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        return count

    def _stalled(self, stalls: int) -> int:
        if stalls + 1 >= _TICKS:
            raise TimeoutError(f"no progress for {self._timeout:g} s")
        return stalls + 1


def introduce(wire: Wire, sender: str, receiver: str, secret: bytes | None) -> None:
    """The sender's half of the handshake."""
    hello = ClientHello(sender, receiver, os.urandom(32))
    try:
        wire.send(hello)
        challenge = wire.receive(Challenge)
        if not hmac.compare_digest(challenge.proof, _proof(secret, "receiver", hello, challenge.nonce)):
            raise ProtocolError(
                f"the cluster secret differs between {sender} and {receiver}: "
                "give both the same PDSERVE_CLUSTER_SECRET"
            )
        wire.send(ChallengeResponse(_proof(secret, "sender", hello, challenge.nonce)))
        wire.receive(Ack)
    except Declined as refusal:
        raise ProtocolError(str(refusal)) from None


def admit(wire: Wire, worker_id: str, secret: bytes | None) -> str:
    """The receiver's half of the handshake. Returns the sender's id."""
    hello = wire.receive(ClientHello)
    if hello.receiver != worker_id:
        raise _refuse(wire, f"worker {hello.receiver} is gone: another worker has its address")
    nonce = os.urandom(32)
    wire.send(Challenge(nonce, _proof(secret, "receiver", hello, nonce)))
    if not hmac.compare_digest(wire.receive(ChallengeResponse).proof, _proof(secret, "sender", hello, nonce)):
        raise _refuse(wire, "the cluster secret differs")
    wire.send(Ack())
    return hello.sender


def _refuse(wire: Wire, reason: str) -> ProtocolError:
    wire.send(Ack(reason))
    return ProtocolError(reason)


def _proof(secret: bytes | None, side: str, hello: ClientHello, nonce: bytes) -> bytes:
    if not secret:
        return b""
    return hmac.digest(secret, msgspec.msgpack.encode((MAGIC, side, hello, nonce)), "sha256")

"""The receiving end of `pdserve bench transfer`. It runs the sender's commands until that disconnects."""

import contextlib
import dataclasses
import logging
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdserve.bench.micro.transfer.pool import SyntheticPool, resolve_device
from pdserve.common.errors import UsageError
from pdserve.common.peers import Endpoint
from pdserve.common.system.children import die_with_parent
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.io.wire import Ack, Wire, admit
from pdserve.transfer.transport import Transport, TransportContext

NAME = "pdserve bench transfer"
TICKET = 1
MAX_PAGES = 16384
CONTROL_TIMEOUT = 120.0


@dataclasses.dataclass(frozen=True)
class EndConfig:
    """Where one end's pool and transports are."""

    device: str = "auto"
    ib_device: str | None = None
    secret: bytes | None = dataclasses.field(default=None, repr=False)
    gpu: int = 0


# The tags are fixed, since the two hosts may run different versions.
class PoolShape(Struct, tag="Setup"):
    pages: Annotated[int, Meta(gt=0, le=MAX_PAGES)]
    page_bytes: Annotated[int, Meta(gt=0)]


class ReceiverCommand(Struct, tag="Order"):
    verb: Literal["open", "clear", "checksum", "sink"]
    transport: str = ""
    pages: list[int] = []


class ReceiverReply(Struct, tag="Reply"):
    worker_id: str = ""
    hardware: str = ""
    endpoint: Endpoint | None = None
    checksums: list[int] = []


def context_for(pool: SyntheticPool, place: EndConfig, control: socket.socket) -> TransportContext:
    """Transports advertise the address at which the other end already reaches us."""
    host = control.getsockname()[0]
    return TransportContext(
        secrets.token_hex(8), pool.regions, pool.gate, host, host, 0, place.ib_device, 30.0, place.secret
    )


def serve(control: socket.socket, place: EndConfig) -> None:
    control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire = Wire(control, CONTROL_TIMEOUT)
    admit(wire, NAME, place.secret)
    setup = wire.receive(PoolShape)
    try:
        pool = SyntheticPool(setup.pages, setup.page_bytes, resolve_device(place.device, place.gpu))
    except UsageError as error:
        wire.send(Ack(str(error)))
        raise
    receiver = _Receiver(wire, pool, context_for(pool, place, control))
    wire.send(ReceiverReply(receiver.context.worker_id, pool.hardware))
    with contextlib.closing(receiver), contextlib.suppress(ConnectionResetError):
        while True:
            wire.idle()
            try:
                wire.send(receiver.execute(wire.receive(ReceiverCommand)))
            except UsageError as error:
                wire.send(Ack(str(error)))


def serve_one_run(listener: socket.socket, place: EndConfig, refused: Callable[[str], None]) -> None:
    """Wait for a sender. A connection that turns out not to be one does not end the wait."""
    while True:
        control, address = listener.accept()
        with control:
            try:
                return serve(control, place)
            except OSError as error:
                refused(f"{address[0]}: {error}")


class _Receiver:
    def __init__(self, wire: Wire, pool: SyntheticPool, context: TransportContext) -> None:
        self.context = context
        self._wire = wire
        self._pool = pool
        self._transport: Transport | None = None
        self._host_buffer = pool.region.buffer or memoryview(bytearray(pool.region.size))
        pool.gate.open(TICKET, pool.pages)

    def execute(self, command: ReceiverCommand) -> ReceiverReply:
        match command.verb:
            case "open":
                self.close()
                self._transport = open_transports(command.transport, self.context)[command.transport]
                return ReceiverReply(endpoint=self._transport.endpoint)
            case "clear":
                self._pool.clear()
            case "checksum":
                return ReceiverReply(checksums=self._pool.checksums(command.pages))
            case "sink":
                size = len(command.pages) * self._pool.region.page_bytes
                self._wire.receive_bytes(self._host_buffer[:size])
        return ReceiverReply()

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None


if __name__ == "__main__":
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sender hangs up, and that ends us
    logging.disable(logging.WARNING)  # the sender has said the same
    descriptor, device, ib_device, gpu = sys.argv[1:]
    with contextlib.suppress(OSError, UsageError):  # the sender reports them
        serve(
            socket.socket(fileno=int(descriptor)),
            EndConfig(device, ib_device=ib_device or None, gpu=int(gpu)),
        )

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
from pdserve.transfer.transport import TransportContext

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


def context_for(pool: SyntheticPool, config: EndConfig, control: socket.socket) -> TransportContext:
    """Transports advertise the address at which the other end already reaches us."""
    host = control.getsockname()[0]
    return TransportContext(
        secrets.token_hex(8), pool.regions, pool.gate, host, host, 0, config.ib_device, 30.0, config.secret
    )


def serve(control: socket.socket, config: EndConfig) -> None:
    control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire = Wire(control, CONTROL_TIMEOUT)
    admit(wire, NAME, config.secret)
    setup = wire.receive(PoolShape)
    try:
        pool = SyntheticPool(setup.pages, setup.page_bytes, resolve_device(config.device, config.gpu))
    except UsageError as error:
        wire.send(Ack(str(error)))
        raise
    context = context_for(pool, config, control)
    host_buffer = pool.region.buffer or memoryview(bytearray(pool.region.size))
    pool.gate.open(TICKET, pool.pages)
    wire.send(ReceiverReply(context.worker_id, pool.hardware))

    def execute(command: ReceiverCommand) -> ReceiverReply:
        match command.verb:
            case "open":
                opened.close()  # the previous transport
                transport = open_transports(command.transport, context)[command.transport]
                opened.callback(transport.close)
                return ReceiverReply(endpoint=transport.endpoint)
            case "clear":
                pool.clear()
            case "checksum":
                return ReceiverReply(checksums=pool.checksums(command.pages))
            case "sink":
                wire.receive_bytes(host_buffer[: len(command.pages) * setup.page_bytes])
        return ReceiverReply()

    with contextlib.ExitStack() as opened, contextlib.suppress(ConnectionResetError):
        while True:
            wire.idle()
            try:
                wire.send(execute(wire.receive(ReceiverCommand)))
            except UsageError as error:
                wire.send(Ack(str(error)))


def serve_one_run(listener: socket.socket, config: EndConfig, refused: Callable[[str], None]) -> None:
    """Wait for a sender. A connection that turns out not to be one does not end the wait."""
    while True:
        control, address = listener.accept()
        with control:
            try:
                return serve(control, config)
            except OSError as error:
                refused(f"{address[0]}: {error}")


if __name__ == "__main__":
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sender hangs up, and that ends us
    logging.disable(logging.WARNING)  # the sender logs the same warnings
    descriptor, device, ib_device, gpu = sys.argv[1:]
    config = EndConfig(device, ib_device=ib_device or None, gpu=int(gpu))
    with contextlib.suppress(OSError, UsageError):  # the sender reports them
        serve(socket.socket(fileno=int(descriptor)), config)

"""`tcp`: pages over pooled connections. Host memory is sent and received in place; a GPU's is staged."""

import socket
from collections.abc import Iterator
from typing import cast

from pdserve.common.net.address import join_address, listen, split_address
from pdserve.common.peers import Endpoint
from pdserve.transfer.gate import GateClosed
from pdserve.transfer.io.cuda import CopyStream, CudaDevice, gpu_of
from pdserve.transfer.io.send_queues import batches
from pdserve.transfer.io.stream import Receiver, Sender, StreamTransport
from pdserve.transfer.io.wire import ProtocolError, Wire, WriteHeader
from pdserve.transfer.plan import Span
from pdserve.transfer.transport import TransportContext

CONNECTIONS = 4
STRIPE_BYTES = 32 << 20
STAGE_BYTES = 2 << 20


def open_tcp(context: TransportContext) -> StreamTransport:
    medium = _Tcp(context)
    listener = listen(context.host, context.port, "--transfer-port")
    address = join_address(context.advertise_host, listener.getsockname()[1])
    return StreamTransport(
        context, Endpoint("tcp", address.encode()), listener, medium, CONNECTIONS, STRIPE_BYTES
    )


class _Tcp:
    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._gpu = gpu_of(context.regions)

    def dial(self, peer: Endpoint) -> socket.socket:
        address = peer.details.decode(errors="replace")
        try:
            return _tuned(socket.create_connection(split_address(address), self._context.timeout))
        except (OSError, ValueError, OverflowError) as error:
            raise ConnectionError(f"cannot connect to {address}: {error}") from None

    def sender(self, wire: Wire) -> Sender:
        return _GpuSender(self._context, wire, self._gpu) if self._gpu else _HostSender(self._context, wire)

    def receiver(self, wire: Wire) -> Receiver:
        _tuned(wire.socket)
        if self._gpu:
            return _GpuReceiver(self._context, wire, self._gpu)
        return _HostReceiver(self._context, wire)


def _tuned(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # An idle connection to a host that lost power would otherwise stay for ever.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock


def _view(context: TransportContext, region: str, offset: int, length: int) -> memoryview:
    return cast(memoryview, context.regions[region].buffer)[offset : offset + length]


def _packed(spans: list[Span], address: int) -> Iterator[tuple[Span, int]]:
    """Each span with its place in a buffer where they lie end to end."""
    for span in spans:
        yield span, address
        address += span.length


class _HostSender(Sender):
    def __init__(self, context: TransportContext, wire: Wire) -> None:
        self._context = context
        self._wire = wire

    def send(self, spans: list[Span]) -> None:
        for span in spans:
            self._wire.send_bytes(_view(self._context, span.region, span.source, span.length))


class _GpuSender(Sender):
    """One pinned buffer fills from the GPU while the other drains into the socket."""

    def __init__(self, context: TransportContext, wire: Wire, gpu: CudaDevice) -> None:
        self._regions = context.regions
        self._wire = wire
        self._stages = [CopyStream(gpu, STAGE_BYTES) for _ in range(2)]

    def send(self, spans: list[Span]) -> None:
        filling: tuple[CopyStream, int] | None = None
        for turn, batch in enumerate(batches(spans, STAGE_BYTES)):
            stage = self._stages[turn % 2]
            stage.start(
                (place, self._regions[span.region].address + span.source, span.length)
                for span, place in _packed(batch, stage.address)
            )
            if filling:
                self._drain(*filling)
            filling = stage, sum(span.length for span in batch)
        if filling:
            self._drain(*filling)

    def _drain(self, stage: CopyStream, length: int) -> None:
        stage.wait()
        self._wire.send_bytes(stage.buffer[:length])

    def close(self) -> None:
        for stage in self._stages:
            stage.close()


class _HostReceiver:
    def __init__(self, context: TransportContext, wire: Wire) -> None:
        self._context = context
        self._wire = wire
        self._unread = 0

    def receive(self, write: WriteHeader) -> None:
        self._unread = sum(span.length for span in write.spans)
        if self._unread > STRIPE_BYTES or any(span.length <= 0 for span in write.spans):
            raise ProtocolError("a write's size is out of range")
        try:
            self._context.gate.check(write.ticket, write.spans)
            self._copy_in(write)
        except GateClosed:
            waste = memoryview(bytearray(min(self._unread, STAGE_BYTES)))
            for left in range(self._unread, 0, -STAGE_BYTES):
                self._wire.receive_bytes(waste[:left])
            raise

    def _copy_in(self, write: WriteHeader) -> None:
        for span in write.spans:
            room = _view(self._context, span.region, span.target, span.length)
            while room:
                with self._context.gate.copying(write.ticket) as permit:
                    count = self._wire.receive_ready(room)
                    permit.received_bytes += count
                room, self._unread = room[count:], self._unread - count
                if room:
                    self._wire.await_bytes()

    def close(self) -> None:
        pass


class _GpuReceiver(_HostReceiver):
    """The socket's own buffer keeps filling during the short copy to the GPU, so one stage is enough."""

    def __init__(self, context: TransportContext, wire: Wire, gpu: CudaDevice) -> None:
        super().__init__(context, wire)
        self._stage = CopyStream(gpu, STAGE_BYTES)

    def _copy_in(self, write: WriteHeader) -> None:
        regions, stage = self._context.regions, self._stage
        for batch in batches(write.spans, STAGE_BYTES):
            length = sum(span.length for span in batch)
            self._wire.receive_bytes(stage.buffer[:length])
            self._unread -= length
            with self._context.gate.copying(write.ticket) as permit:
                stage.start(
                    (regions[span.region].address + span.target, place, span.length)
                    for span, place in _packed(batch, stage.address)
                )
                stage.wait()
                permit.received_bytes += length

    def close(self) -> None:
        self._stage.close()

"""Times transports between two processes, against a plain copy, a plain socket and the bare libraries.

A time runs from `write` until its result reaches the caller's thread, so it includes the receiver's
acknowledgement. Pages are shuffled on both sides, and compared before each series.
"""

import contextlib
import queue
import random
import signal
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
from msgspec import Struct

from pdserve.bench.micro.transfer.pool import SyntheticPool, resolve_device
from pdserve.bench.micro.transfer.receiver import (
    CONTROL_TIMEOUT,
    MAX_PAGES,
    NAME,
    TICKET,
    EndConfig,
    PoolShape,
    ReceiverCommand,
    ReceiverReply,
    context_for,
)
from pdserve.common.errors import UsageError
from pdserve.common.net.address import split_address
from pdserve.common.peers import Endpoint
from pdserve.common.system.children import spawn, stop
from pdserve.common.system.memory import KV_REGION
from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from pdserve.transfer.backends.mooncake import Mooncake
from pdserve.transfer.backends.nixl import Nixl
from pdserve.transfer.catalog import TRANSPORTS, open_transports
from pdserve.transfer.io.onesided import STRIPE_BYTES, Copy, OneSidedTransport, Target
from pdserve.transfer.io.rdma_devices import choose_ports
from pdserve.transfer.io.send_queues import Declined, batches
from pdserve.transfer.io.wire import Wire, introduce
from pdserve.transfer.plan import Span, plan_pages
from pdserve.transfer.transport import Transport, WriteResult

PAGE_SIZE = 64
WARM_UPS = 2
PAGES_DIFFER = "the pages that arrived differ from those sent"


class TransferTiming(Struct):
    name: str
    tokens: int
    bytes: int
    gb_s: float  # at the median
    median_ms: float
    min_ms: float
    max_ms: float
    rdma: bool = False


class TransferResult(Struct):
    shape: str
    page_bytes: int
    repeats: int
    sender: str
    receiver: str
    one_host: bool
    rows: list[TransferTiming] = []
    skipped: dict[str, str] = {}  # transports that one of the ends cannot open, and why
    failed: dict[str, str] = {}
    version: int = 1


def measure(
    shape: str,
    tokens: Sequence[int],
    transports: Sequence[str],
    repeats: int,
    config: EndConfig,
    peer: str | None,
    receiver_gpu: int | None = None,
) -> TransferResult:
    """With no `transports`, every one that both ends have. With no `peer`, a receiver is started here."""
    shape = shape.lower()
    if shape not in SHAPES:
        raise UsageError(f"there is no shape {shape!r}: choose from {', '.join(SHAPES)}")
    if unknown := [name for name in transports if name not in TRANSPORTS]:
        raise UsageError(f"there is no transport {unknown[0]!r}: choose from {', '.join(TRANSPORTS)}")
    if not tokens or not all(0 < count <= MAX_PAGES * PAGE_SIZE for count in tokens):
        raise UsageError(f"--tokens takes prompt lengths from 1 to {MAX_PAGES * PAGE_SIZE}")
    choose_ports(config.ib_device)  # a wrong name must not be reported as a missing library
    layout = parse_spec(SHAPES[shape]).kv_layout(PAGE_SIZE, 2)
    if not peer:
        config = replace(config, secret=None)  # our own receiver is started without one
    try:
        with _dial(peer) if peer else _own_receiver(config, receiver_gpu) as control:
            run = _Run(control, config, layout.page_bytes, tokens, repeats)
            result = TransferResult(
                shape, layout.page_bytes, repeats, run.pool.hardware, run.receiver.hardware, not peer
            )
            result.rows += run.baselines()
            for name in transports or TRANSPORTS:
                try:
                    result.rows += run.transport(name)
                except (UsageError, Declined) as error:
                    (result.failed if transports else result.skipped)[name] = str(error)
                except _Failed as error:
                    result.failed[name] = str(error)
            return result
    except (OSError, Declined) as error:
        raise UsageError(f"the receiver at {peer or 'this host'} failed: {error}") from None


class _Failed(Exception):
    pass


def _dial(peer: str) -> socket.socket:
    try:
        return socket.create_connection(split_address(peer), 10)
    except (ValueError, OverflowError):
        raise UsageError(f"--peer {peer} is not HOST:PORT: write it like 10.0.0.2:30100") from None
    except OSError as error:
        raise UsageError(
            f"cannot reach {peer} ({error}): give HOST:PORT of a `pdserve bench transfer --listen`"
        ) from None


@contextlib.contextmanager
def _own_receiver(config: EndConfig, gpu: int | None) -> Iterator[socket.socket]:
    gpu = config.gpu if gpu is None else gpu
    with socket.create_server(("127.0.0.1", 0)) as listener:
        control = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as theirs:
            arguments = [theirs.fileno(), config.device, config.ib_device or "", gpu]
            child = spawn("pdserve.bench.micro.transfer.receiver", *arguments, pass_fds=[theirs.fileno()])
    try:
        yield control
    finally:
        control.close()
        stop([child], signal.SIGINT, 10)  # it ignores the signal, and exits when the socket closes


class _Run:
    def __init__(
        self, control: socket.socket, config: EndConfig, page_bytes: int, tokens: Sequence[int], repeats: int
    ) -> None:
        self._pages = {count: -(-count // PAGE_SIZE) for count in tokens}
        self._page_bytes = page_bytes
        self._repeats = repeats
        self._device = resolve_device(config.device, config.gpu)
        self.pool = SyntheticPool(max(self._pages.values()), page_bytes, self._device)
        self.pool.fill(0, self.pool.pages)
        self._checksums = dict(zip(self.pool.pages, self.pool.checksums(self.pool.pages), strict=True))
        self._context = context_for(self.pool, config, control)
        control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wire = Wire(control, CONTROL_TIMEOUT)
        introduce(self._wire, self._context.worker_id, NAME, config.secret)
        self.receiver = self._ask(PoolShape(len(self.pool.pages), page_bytes))

    def baselines(self) -> list[TransferTiming]:
        twin = SyntheticPool(len(self.pool.pages), self._page_bytes, self._device)
        host_buffer = self.pool.region.buffer or memoryview(bytearray(b"\1") * self.pool.region.size)

        def plain_socket(pages: int) -> None:
            self._wire.send(ReceiverCommand("sink", pages=list(range(pages))))
            self._wire.send_bytes(host_buffer[: pages * self._page_bytes])
            self._wire.receive(ReceiverReply)

        rows = []
        for tokens, pages in self._pages.items():
            copy = partial(twin.copy_from, self.pool, pages * self._page_bytes)
            rows += self._time(tokens, {"plain copy": copy})
            rows += self._time(tokens, {"plain socket": partial(plain_socket, pages)})
        return rows

    def transport(self, name: str) -> list[TransferTiming]:
        with contextlib.closing(open_transports(name, self._context)[name]) as transport:
            theirs = self._ask(ReceiverCommand("open", name)).endpoint
            if theirs is None or theirs.scope != transport.endpoint.scope:
                raise UsageError("it works only within one host, between pools of one kind")
            return [row for tokens in self._pages for row in self._series(transport, theirs, tokens)]

    def _series(self, transport: Transport, theirs: Endpoint, tokens: int) -> list[TransferTiming]:
        shuffle, name = random.Random(tokens), theirs.transport
        sources, targets = (shuffle.sample(self.pool.pages, self._pages[tokens]) for _ in range(2))
        spans = plan_pages(KV_REGION, self._page_bytes, sources, targets)
        results: queue.SimpleQueue[WriteResult] = queue.SimpleQueue()

        def write() -> None:
            transport.write(self.receiver.worker_id, theirs, TICKET, spans, results.put)
            if error := results.get().error:
                raise _Failed(error)

        self._ask(ReceiverCommand("clear"))
        write()
        arrived = self._ask(ReceiverCommand("checksum", pages=targets)).checksums
        if arrived != [self._checksums[page] for page in sources]:
            raise _Failed(PAGES_DIFFER)
        methods: dict[str, Callable[[], None]] = {name: write}
        if isinstance(transport, OneSidedTransport):
            methods[f"bare {name}"] = self._bare(transport, theirs, spans)
        return self._time(tokens, methods, transport.endpoint.rdma and theirs.rdma)

    def _bare(self, transport: OneSidedTransport, theirs: Endpoint, spans: list[Span]) -> Callable[[], None]:
        """The library's own blocking write of the same ranges, with no thread or check of ours."""
        target = msgspec.msgpack.decode(theirs.details, type=Target)
        here, there = self.pool.region.address, target.regions[KV_REGION][0]
        calls = [
            [(here + span.source, there + span.target, span.length) for span in batch]
            for batch in batches(spans, STRIPE_BYTES)
        ]
        library = transport.library
        if isinstance(library, Mooncake):
            return partial(_bare_mooncake, library, library.segment(target), calls)
        assert isinstance(library, Nixl)
        return partial(_bare_nixl, library, target, calls)

    def _time(
        self, tokens: int, methods: dict[str, Callable[[], None]], rdma: bool = False
    ) -> list[TransferTiming]:
        """The methods alternate, so that noise affects all of them alike."""
        times: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(WARM_UPS + self._repeats):
            for name, method in methods.items():
                start = time.perf_counter()
                method()
                times[name].append((time.perf_counter() - start) * 1000)
        size, rows = self._pages[tokens] * self._page_bytes, []
        for name, all_times in times.items():
            kept = all_times[WARM_UPS:]
            median = statistics.median(kept)
            rows.append(
                TransferTiming(name, tokens, size, size / median / 1e6, median, min(kept), max(kept), rdma)
            )
        return rows

    def _ask(self, command: ReceiverCommand | PoolShape) -> ReceiverReply:
        self._wire.send(command)
        return self._wire.receive(ReceiverReply)


def _bare_mooncake(library: Mooncake, segment: str, calls: list[list[Copy]]) -> None:
    for copies in calls:
        if library.engine.batch_transfer_sync_write(segment, *map(list, zip(*copies, strict=True))):
            raise _Failed("Mooncake's own write failed")


def _bare_nixl(library: Nixl, target: Target, calls: list[list[Copy]]) -> None:
    deadline = time.monotonic() + CONTROL_TIMEOUT
    for copies in calls:
        request = library.request(target, copies)
        status = library.agent.postXferReq(request)
        while status != library.bindings.NIXL_SUCCESS:
            if time.monotonic() > deadline:
                raise _Failed("NIXL's own write did not finish")
            status = library.agent.getXferStatus(request)
        library.agent.releaseXferReq(request)

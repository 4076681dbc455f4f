"""`mooncake`: one-sided writes with Mooncake's Transfer Engine."""

import ctypes
import hashlib
import importlib
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from pdserve.common.errors import UsageError
from pdserve.common.net.address import join_address
from pdserve.transfer.io.cuda import CudaDevice
from pdserve.transfer.io.onesided import REGISTRATION_REMEDY, Copy, OneSidedTransport, Target
from pdserve.transfer.io.rdma_devices import RdmaPort, has_peer_memory
from pdserve.transfer.transport import TransportContext

INSTALL = (
    "pip install mooncake-transfer-engine-cuda13 (CUDA 13), mooncake-transfer-engine (CUDA 12) "
    "or mooncake-transfer-engine-non-cuda (no GPU), only one of them; and apt install libibverbs1 "
    "ibverbs-providers libnuma1 libcurl4"
)
INSTALL_EFA = (
    "install AWS's EFA software, and replace the package with mooncake-transfer-engine-efa-cuda13 (CUDA 13), "
    "mooncake-transfer-engine-efa (CUDA 12) or mooncake-transfer-engine-efa-non-cuda (no GPU)"
)
PROTOCOL_VARIABLE = "MOONCAKE_PROTOCOL"  # as in SGLang
# Once Mooncake's call gives up, nothing more can be learnt of the write. So it waits far longer than
# our own deadline, though not for ever, because it waits by spinning.
LIBRARY_TIMEOUT_SECONDS = 120
ID_BYTES = 32
ID_SLOTS = 1023


class _Contact(Struct):
    address: str
    nameplate: int  # the address at which peers can read a hash of this worker's id


def open_mooncake(
    context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]
) -> OneSidedTransport:
    if "MC_FORCE_TCP" in os.environ or os.environ.get(PROTOCOL_VARIABLE) == "tcp":
        ports = []
    library = Mooncake(context, gpu, ports)
    return OneSidedTransport("mooncake", context, library, gpu.index if gpu else None, rdma=bool(ports))


def _configure(context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]) -> str:
    """Set the variables that Mooncake reads, and return the protocol to start it with."""
    protocol = os.environ.get(PROTOCOL_VARIABLE) or ("efa" if ports and ports[0].is_efa else "rdma")
    if protocol == "rdma" and not ports:
        protocol = "tcp"
    timeout = max(LIBRARY_TIMEOUT_SECONDS, int(4 * context.timeout))
    defaults = {
        "MC_TRANSFER_TIMEOUT": timeout,
        # A shorter time-out here would end the watch early, with bytes still in the peer's socket.
        "MC_TCP_STATUS_TIMEOUT_SEC": 2 * timeout,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": 2 * timeout,
        "MC_LOG_LEVEL": "ERROR",
    }
    if ":" in context.advertise_host:
        defaults["MC_USE_IPV6"] = 1
    if ports:
        defaults["MC_IB_PORT"] = ports[0].number
    if protocol == "tcp":
        defaults["MC_FORCE_TCP"] = 1  # the protocol argument alone does not choose
    if gpu and ports and not has_peer_memory():
        defaults["WITH_NVIDIA_PEERMEM"] = 0  # Mooncake never turns to dma-buf by itself
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    return protocol


def _id_hash(worker_id: str) -> bytes:
    return hashlib.sha256(worker_id.encode()).digest()


class Mooncake:
    def __init__(self, context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]) -> None:
        protocol = _configure(context, gpu, ports)
        try:
            module = importlib.import_module("mooncake.engine")
        except ImportError as error:
            raise UsageError(
                f"Mooncake cannot be loaded ({error}): {INSTALL_EFA if protocol == 'efa' else INSTALL}"
            ) from None
        if gpu and not getattr(module, "SUPPORT_CUDA", True):
            raise UsageError(f"this build of Mooncake cannot reach GPU memory: {INSTALL}")
        # Another build would accept the protocol, use verbs, and crash at the first write.
        if protocol == "efa" and not getattr(module, "SUPPORT_EFA", False):
            raise UsageError(f"this build of Mooncake cannot use EFA: {INSTALL_EFA}")
        self._gpu = gpu
        self._is_tcp = protocol == "tcp"
        self._timeout = context.timeout
        self.engine: Any = module.TransferEngine()
        host = join_address(context.advertise_host, 0).removesuffix(":0")
        devices = ",".join(port.device for port in ports)
        if self.engine.initialize(host, "P2PHANDSHAKE", protocol, devices):
            raise UsageError(
                f"Mooncake cannot start with {protocol} on {devices or host}: check --advertise-host, "
                "and see `pdserve doctor`"
            )
        # A hash of our id, then slots to read peers' into: Mooncake itself never checks whom it has reached.
        self._ids = ctypes.create_string_buffer(_id_hash(context.worker_id), (1 + ID_SLOTS) * ID_BYTES)
        self._reads = itertools.count()
        self._registered: list[int] = []
        ranges = [(region.address, region.size) for region in context.regions.values()]
        for address, size in [*ranges, (ctypes.addressof(self._ids), len(self._ids))]:
            if self.engine.register_memory(address, size):
                raise UsageError(f"Mooncake cannot register {size:,} bytes: {REGISTRATION_REMEDY}")
            self._registered.append(address)
        address_here = join_address(context.advertise_host, self.engine.get_rpc_port())
        self.contact = msgspec.msgpack.encode(_Contact(address_here, ctypes.addressof(self._ids)))
        self._calls: set[_Call] = set()
        self._workers_at: dict[str, list[str]] = {}

    def segment(self, target: Target) -> str:
        """Mooncake caches a peer under this text for good, so a restart on the same port would fail.

        Each new worker at an address therefore gets one more zero in front of its port.
        """
        address = _contact(target).address
        workers = self._workers_at.setdefault(address, [])
        if target.worker_id not in workers:
            workers.append(target.worker_id)
        host, _, port = address.rpartition(":")
        return f"{host}:{'0' * workers.index(target.worker_id)}{port}"

    def connect(self, target: Target) -> None:
        if not _Call(lambda: self._identify(target), self._gpu, self._calls).wait(self._timeout):
            raise TimeoutError(f"no answer from {_contact(target).address} in {self._timeout:g} s")

    def _identify(self, target: Target) -> None:
        contact = _contact(target)
        # The first transfer looks the peer up under a global lock, so first check that it is not frozen.
        if self.engine.send_probe(contact.address):
            raise ConnectionError(f"cannot connect to {contact.address}")
        place = self._next_slot()
        ctypes.memset(place, 0, ID_BYTES)
        failed = self.engine.transfer_sync_read(self.segment(target), place, contact.nameplate, ID_BYTES)
        if failed or ctypes.string_at(place, ID_BYTES) != _id_hash(target.worker_id):
            raise ConnectionError(f"worker {target.worker_id} cannot be reached at {contact.address}")

    def _next_slot(self) -> int:
        return ctypes.addressof(self._ids) + ID_BYTES * (1 + next(self._reads) % ID_SLOTS)

    def start(self, target: Target, copies: list[Copy]) -> "_Call":
        segment = self.segment(target)

        def write() -> None:
            sources, targets, lengths = map(list, zip(*copies, strict=True))
            # The asynchronous calls report completion too early.
            if self.engine.batch_transfer_sync_write(segment, sources, targets, lengths):
                raise OSError(f"Mooncake's write to {_contact(target).address} failed")
            # Over TCP, the peer acknowledges bytes once it has queued their copy to its GPU. It answers a
            # read only after that queue is empty, so a read shows that they have arrived.
            is_queued = self._is_tcp and target.gpu is not None
            if is_queued and self.engine.transfer_sync_read(segment, self._next_slot(), targets[-1], 1):
                raise OSError(f"Mooncake's read after a write to {_contact(target).address} failed")

        return _Call(write, self._gpu, self._calls)

    def disconnect(self, target: Target) -> None:
        """Mooncake has no call for it; its connections end when the peer does."""

    def close(self) -> None:
        if not self._calls:  # otherwise a stuck call still uses the engine, and keeps it alive
            for address in self._registered:
                self.engine.unregister_memory(address)
            self.engine = None


def _contact(target: Target) -> _Contact:
    try:
        return msgspec.msgpack.decode(target.contact, type=_Contact)
    except msgspec.DecodeError as error:
        raise ConnectionError(f"malformed mooncake endpoint: {error}") from None


class _Call:
    """A blocking call on a thread of its own, so that the wait for it can time out."""

    def __init__(self, function: Callable[[], None], gpu: CudaDevice | None, running: set["_Call"]) -> None:
        self._returned = threading.Event()
        self._error: Exception | None = None

        def run() -> None:
            try:
                if gpu:
                    gpu.bind()
                function()
            except Exception as error:
                self._error = error
            running.discard(self)
            self._returned.set()

        running.add(self)
        threading.Thread(target=run, name="kv-mooncake", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        if not self._returned.wait(seconds):
            return False
        if self._error:
            raise OSError(str(self._error))
        return True

    def release(self) -> None:
        pass

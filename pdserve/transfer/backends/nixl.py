"""`nixl`: one-sided writes with NVIDIA's NIXL, over UCX, or over libfabric on AWS.

This uses NIXL's bindings directly: its Python wrapper gives the progress thread no delay, so that an
idle agent spins a whole core.
"""

import contextlib
import importlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import psutil

from pdserve.common.errors import UsageError
from pdserve.common.net.address import WILDCARDS, bare_host
from pdserve.transfer.io.cuda import CudaDevice
from pdserve.transfer.io.onesided import REGISTRATION_REMEDY, Copy, OneSidedTransport, Target
from pdserve.transfer.io.rdma_devices import RdmaPort
from pdserve.transfer.transport import TransportContext

BUILDS = ("nixl_cu13", "nixl_cu12")
INSTALL = "pip install nixl-cu13 (CUDA 13) or nixl-cu12 (CUDA 12, or no GPU)"
BACKEND_VARIABLE = "SGLANG_DISAGGREGATION_NIXL_BACKEND"
PROGRESS_DELAY_MICROSECONDS = 100_000  # traffic wakes the thread sooner
SHORTEST_SLEEP = 1e-4  # the kernel's timers make a shorter one about this long


def open_nixl(context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]) -> OneSidedTransport:
    library = Nixl(context, gpu, ports)
    return OneSidedTransport("nixl", context, library, gpu.index if gpu else None, rdma=bool(ports))


def _bindings() -> ModuleType:
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    reason = "it is not installed"
    for build in sorted(BUILDS, key=lambda build: build != f"nixl_cu{cuda[:2]}"):
        try:
            return importlib.import_module(f"{build}._bindings")
        except ImportError as error:
            if error.name != build:
                reason = str(error)
    raise UsageError(f"NIXL cannot be loaded ({reason}): {INSTALL}")


def _interface(context: TransportContext) -> str | None:
    """The network interface that has our address."""
    host = bare_host(context.advertise_host if bare_host(context.host) in WILDCARDS else context.host)
    with contextlib.suppress(OSError):
        ours = {entry[4][0] for entry in socket.getaddrinfo(host, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address in ours for entry in addresses):
                return name
    return None


@contextlib.contextmanager
def _as_os_error(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no base class of their own
        raise OSError(f"NIXL cannot {doing}: {error}") from None


class Nixl:
    def __init__(self, context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]) -> None:
        # These two load the system's libibverbs beside the wheel's own, and the process then crashes at exit.
        os.environ.setdefault("UCX_MODULES", "^efa,rdmacm")
        # Left alone, UCX listens on every interface, and may choose TCP over a slow RDMA device.
        devices = ",".join(f"{port.device}:{port.number}" for port in ports) or _interface(context)
        if devices:
            os.environ.setdefault("UCX_NET_DEVICES", devices)
        # On an EFA device, UCX would fall back to TCP.
        backend = os.environ.get(BACKEND_VARIABLE) or ("LIBFABRIC" if ports and ports[0].is_efa else "UCX")
        self.bindings = bindings = _bindings()
        self._gpu = gpu
        self.bind()
        config = bindings.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
        config.pthrDelay = PROGRESS_DELAY_MICROSECONDS
        try:
            self.agent: Any = bindings.nixlAgent(context.worker_id, config)
            self.agent.createBackend(backend, {})
        except Exception as error:
            remedy = "see `pdserve doctor`"
            if backend == "LIBFABRIC":
                remedy = "install AWS's EFA software and libhwloc, with libfabric on LD_LIBRARY_PATH"
            where = os.environ.get("UCX_NET_DEVICES", "this machine")
            raise UsageError(f"NIXL cannot start {backend} on {where} ({error}): {remedy}") from None
        self._index = gpu.index if gpu else None
        self._registered = bindings.nixlRegDList(
            self._kind(self._index),
            [(region.address, region.size, self._index or 0, "") for region in context.regions.values()],
        )
        try:
            self.agent.registerMem(self._registered)
        except Exception as error:
            raise UsageError(f"NIXL cannot register the KV pool ({error}): {REGISTRATION_REMEDY}") from None
        self.contact: bytes = self.agent.getLocalMD()

    def bind(self) -> None:
        if self._gpu:
            self._gpu.bind()

    def _kind(self, gpu: int | None) -> Any:
        return self.bindings.DRAM_SEG if gpu is None else self.bindings.VRAM_SEG

    def connect(self, target: Target) -> None:
        self.bind()
        with _as_os_error(f"connect to {target.worker_id}"):
            self.agent.loadRemoteMD(target.contact)

    def request(self, target: Target, copies: list[Copy]) -> int:
        """A write that is ready to be posted."""
        here, there = self._index or 0, target.gpu or 0
        ours = [(source, length, here) for source, _, length in copies]
        theirs = [(address, length, there) for _, address, length in copies]
        return self.agent.createXferReq(
            self.bindings.NIXL_WRITE,
            self.bindings.nixlXferDList(self._kind(self._index), ours),
            self.bindings.nixlXferDList(self._kind(target.gpu), theirs),
            target.worker_id,
        )

    def start(self, target: Target, copies: list[Copy]) -> "_Request":
        self.bind()
        with _as_os_error(f"prepare a write to {target.worker_id}"):
            return _Request(self, self.request(target, copies))

    def disconnect(self, target: Target) -> None:
        self.bind()
        with contextlib.suppress(Exception):  # NIXL drops a peer by itself when the connection breaks
            self.agent.invalidateRemoteMD(target.worker_id)

    def close(self) -> None:
        self.bind()
        self.agent.deregisterMem(self._registered)
        self.agent = None


class _Request:
    def __init__(self, library: Nixl, handle: int) -> None:
        self._library = library
        self._handle = handle
        self._posted: float | None = None

    def wait(self, seconds: float) -> bool:
        agent, success = self._library.agent, self._library.bindings.NIXL_SUCCESS
        self._library.bind()
        until = time.monotonic() + seconds
        with _as_os_error("finish a write"):
            if self._posted is None:  # posted here, since a post that fails may have written a part
                self._posted = time.monotonic()
                agent.postXferReq(self._handle)
            while agent.getXferStatus(self._handle) != success:
                now = time.monotonic()
                if now > until:
                    return False
                # NIXL can only be polled. This way the answer is at most 2% late, and a long wait is cheap.
                if (pause := (now - self._posted) / 50) < SHORTEST_SLEEP:
                    os.sched_yield()
                else:
                    time.sleep(min(pause, seconds))
        return True

    def release(self) -> None:
        with contextlib.suppress(Exception):  # it refuses a request that is still under way
            self._library.agent.releaseXferReq(self._handle)

"""The memory through which a link probe's nonce travels.

Each rank has one small buffer on the same device as its KV pool, and transports treat it as one more
region. The nonce cannot use the pool itself: steps overwrite the scratch page at any time, and a late
one-sided write must never reach a page that a request owns.

The buffer starts with the nonces that this rank is sending. After them, each peer has a slot of its own,
with one cell for each of its ranks, so that many senders can probe at once.
"""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64

from msgspec import Struct

from pdserve.common.peers import MAX_RANKS, PROBE_SLOTS
from pdserve.common.system.memory import Region, host_region
from pdserve.transfer.io.cuda import CopyStream, gpu_of
from pdserve.transfer.transport import OnDone, WriteResult

PROBE_REGION = "probe"
PROBE_BYTES = 2 << 20  # one GPU page, so that CUDA IPC and dma-buf share nothing else with it
NONCE_BYTES = 16
SLOT_BYTES = MAX_RANKS * NONCE_BYTES


def outgoing_offset(probe_number: int) -> int:
    return probe_number % PROBE_SLOTS * NONCE_BYTES


def slot_offset(slot: int) -> int:
    return PROBE_SLOTS * NONCE_BYTES + slot * SLOT_BYTES


def derive_nonce(seed: bytes, number: int) -> bytes:
    """Gives each probe of a worker, and then each rank of a probe, bytes that no other has."""
    return hashlib.sha256(b"%d/%b" % (number, seed)).digest()[:NONCE_BYTES]


class Store(Struct, tag=True):
    offset: int
    nonce: bytes


class Compare(Struct, tag=True):
    offset: int
    expected: dict[int, bytes]  # by sending rank
    rank: int  # the receiving one, for the error


class ProbeBuffer:
    """It has its own thread and CUDA stream, so neither the event loop nor a step waits for it."""

    def __init__(self, pools: Mapping[str, Region]) -> None:
        self._thread = ThreadPoolExecutor(1, "probe")
        self._stream: CopyStream | None = None
        if gpu := gpu_of(pools):
            address = c_uint64()
            gpu.call("cuMemAlloc_v2", byref(address), c_size_t(PROBE_BYTES))
            self._region = Region(address.value, PROBE_BYTES, PROBE_BYTES)
            self._stream = CopyStream(gpu, SLOT_BYTES)
        else:
            self._region = host_region(1, PROBE_BYTES)
        # The buffer is a single page 0, which the gate always leaves open to probes.
        self.regions = {**pools, PROBE_REGION: self._region}

    def run(self, task: Store | Compare, done: OnDone) -> None:
        self._thread.submit(lambda: done(WriteResult(self._attempt(task))))

    def _attempt(self, task: Store | Compare) -> str | None:
        try:
            if isinstance(task, Compare):
                return self._compare(task)
            self._write(task.offset, task.nonce)
        except OSError as error:
            return str(error)
        return None

    def _compare(self, task: Compare) -> str | None:
        slot = self._read_slot(task.offset)
        for sender, nonce in task.expected.items():
            if not slot.startswith(nonce, sender * NONCE_BYTES):
                return (
                    f"the test write from rank {sender} to rank {task.rank} reported success, but its bytes "
                    "did not arrive: run `pdserve doctor` on both hosts"
                )
        return None

    def _write(self, offset: int, data: bytes) -> None:
        if stream := self._stream:
            stream.buffer[: len(data)] = data
            stream.start([(self._region.address + offset, stream.address, len(data))])
            return stream.wait()
        assert self._region.buffer is not None
        self._region.buffer[offset : offset + len(data)] = data

    def _read_slot(self, offset: int) -> bytes:
        if stream := self._stream:
            stream.start([(stream.address, self._region.address + offset, SLOT_BYTES)])
            stream.wait()
            return bytes(stream.buffer)
        assert self._region.buffer is not None
        return bytes(self._region.buffer[offset : offset + SLOT_BYTES])

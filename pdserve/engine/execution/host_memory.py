"""The host tier's memory, and the copies to and from it. They use their own streams and threads."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.errors import UsageError
from pdserve.common.system.devices import host_memory

log = logging.getLogger(__name__)

MEMORY_SHARE = 0.85
# A step's inputs and tokens cross the same bus, and wait for at most this much.
BURST_BYTES = 32 << 20


def page_bytes(pools: Sequence[Tensor]) -> int:
    return sum(pool[0].nbytes for pool in pools)


def host_pages(config: HostCacheConfig, pools: Sequence[Tensor], ranks: int) -> int:
    """The pages that each rank keeps on the host, if the machine has the memory."""
    pages, (free, total) = config.pages(page_bytes(pools), len(pools[0]) - 1), host_memory()
    each, everyone = pages * page_bytes(pools), max(ranks, config.hicache_ranks)
    # Workers that start together all see the same free memory.
    if each > (room := min(free / ranks, MEMORY_SHARE * total / everyone)):
        raise UsageError(
            f"a host cache of {each / 1e9:,.1f} GB for each of {everyone} ranks does not fit in this "
            f"machine's memory: give a --hicache-size under {room / 1e9:,.1f}"
        )
    if pages < len(pools[0]):
        log.warning("the host cache is no larger than the KV pool, so it adds little: raise --hicache-size")
    return pages


class HostPool:
    def __init__(self, pools: Sequence[Tensor], pages: int, enter_thread: Callable[[], None]) -> None:
        self.pages, self._device = pages, pools[0].device
        self._pools = [pool.flatten(1).view(torch.uint8) for pool in pools]
        self._hosts = [torch.empty(pages, pool.shape[1], dtype=torch.uint8) for pool in self._pools]
        self._burst = max(1, BURST_BYTES // page_bytes(pools))
        # The bus carries both directions at once, and a load must not queue behind saves.
        self._threads = {way: ThreadPoolExecutor(1, "host", enter_thread) for way in ("save", "load")}
        self._streams: dict[str, torch.cuda.Stream] = {}
        if self._device.type == "cuda":
            self._streams = {way: torch.cuda.Stream(self._device) for way in self._threads}
            for host in self._hosts:  # torch's own pinned memory is rounded up to a power of two
                if int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)):
                    raise UsageError(f"{host.nbytes / 1e9:.3g} GB could not be pinned: lower --hicache-size")

    def copy(self, to_host: bool, pairs: list[tuple[int, int]], done: Callable[[str | None], None]) -> None:
        """`pairs` are device and host pages. `done` is called on another thread, with any error."""
        way = "save" if to_host else "load"
        copying = self._threads[way].submit(self._copy, to_host, pairs, self._streams.get(way))
        copying.add_done_callback(lambda future: done(repr(error) if (error := future.exception()) else None))

    @torch.inference_mode()
    def _copy(self, to_host: bool, pairs: list[tuple[int, int]], stream: torch.cuda.Stream | None) -> None:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for start in range(0, len(pairs), self._burst):
                for page, slot in pairs[start : start + self._burst]:
                    for pool, host in zip(self._pools, self._hosts, strict=True):
                        target, source = (host[slot], pool[page]) if to_host else (pool[page], host[slot])
                        target.copy_(source, non_blocking=True)
                if stream:
                    stream.synchronize()

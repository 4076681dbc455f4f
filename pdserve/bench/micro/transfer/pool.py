"""A KV pool with no model behind it, whose pages can be filled and compared."""

import ctypes
import os
import random
import zlib
from collections.abc import Iterable

from pdserve.common.errors import UsageError
from pdserve.common.system.memory import KV_REGION, Region, host_region
from pdserve.transfer.gate import Gate

_PATTERN_BYTES = 65521  # a prime, so that a block in the wrong place shows


def resolve_device(device: str, gpu: int = 0) -> str:
    if device == "cpu" or (device == "auto" and not os.path.exists("/dev/nvidiactl")):
        return "cpu"  # without the seconds that importing torch takes
    import torch

    if torch.cuda.is_available():
        if gpu >= (count := torch.cuda.device_count()):
            raise UsageError(f"there is no GPU {gpu}: this machine has {count}, numbered from 0")
        return f"cuda:{gpu}"
    if device == "cuda":
        raise UsageError("torch sees no GPU: use --device cpu, or see `pdserve doctor`")
    return "cpu"


class SyntheticPool:
    """`pages` pages after the scratch page, all zero, in one allocation."""

    def __init__(self, pages: int, page_bytes: int, device: str) -> None:
        self.pages = range(1, pages + 1)
        self.region = _allocate(pages + 1, page_bytes, device)
        self.regions = {KV_REGION: self.region}
        self.gate = Gate({KV_REGION: page_bytes})

    @property
    def hardware(self) -> str:
        if self.region.tensor is None:
            return f"host memory, {len(os.sched_getaffinity(0))} cores"
        import torch

        return torch.cuda.get_device_name(self.region.tensor.device)

    def fill(self, seed: int, pages: Iterable[int]) -> None:
        size = self.region.page_bytes
        for page in pages:
            pattern = random.Random(f"{seed}/{page}").randbytes(min(size, _PATTERN_BYTES))
            self.store(page, (bytearray(pattern) * (size // len(pattern) + 1))[:size])

    def clear(self) -> None:
        if self.region.tensor is None:
            ctypes.memset(self.region.address, 0, self.region.size)
        else:
            self.region.tensor.zero_()
            self._synchronize()

    def store(self, page: int, data: bytearray) -> None:
        if self.region.buffer is not None:
            self.region.buffer[self._bytes_of(page)] = data
        elif self.region.tensor is not None:
            import torch

            self.region.tensor[self._bytes_of(page)].copy_(torch.frombuffer(data, dtype=torch.uint8))
            self._synchronize()

    def load(self, page: int) -> memoryview:
        if self.region.buffer is not None:
            return self.region.buffer[self._bytes_of(page)]
        assert self.region.tensor is not None
        return self.region.tensor[self._bytes_of(page)].cpu().numpy().data

    def checksums(self, pages: Iterable[int]) -> list[int]:
        return [zlib.crc32(self.load(page)) for page in pages]

    def copy_from(self, other: "SyntheticPool", size: int) -> None:
        """One contiguous copy within this process: the most that a transport could reach."""
        if self.region.tensor is None or other.region.tensor is None:
            ctypes.memmove(self.region.address, other.region.address, size)
        else:
            self.region.tensor[:size].copy_(other.region.tensor[:size])
            self._synchronize()

    def _bytes_of(self, page: int) -> slice:
        return slice(page * self.region.page_bytes, (page + 1) * self.region.page_bytes)

    def _synchronize(self) -> None:
        import torch

        assert self.region.tensor is not None
        torch.cuda.synchronize(self.region.tensor.device)


def _allocate(pages: int, page_bytes: int, device: str) -> Region:
    size = pages * page_bytes
    too_large = UsageError(f"no room for a pool of {size / 2**30:.1f} GiB: use smaller --tokens")
    if device == "cpu":
        # A run on one host allocates up to four buffers of this size.
        if 4 * size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise too_large
        return host_region(pages, page_bytes)
    import torch

    try:
        tensor = torch.zeros(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise too_large from None
    torch.cuda.synchronize(tensor.device)
    return Region(tensor.data_ptr(), size, page_bytes, tensor=tensor)

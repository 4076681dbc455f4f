"""Memory that transports may read and write."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

KV_REGION = "kv"
SCRATCH_PAGE = 0  # never given to a request: padding rows and link probes write here


@dataclass(frozen=True, eq=False)
class Region:
    """One allocation, divided into pages. It is on the host (`buffer`, `fd`) or on a GPU (`tensor`)."""

    address: int
    size: int
    page_bytes: int
    buffer: memoryview | None = None
    fd: int | None = None  # lets another process map the same memory
    tensor: torch.Tensor | None = None  # flat uint8


def host_region(pages: int, page_bytes: int) -> Region:
    """Zeroed, shareable host memory. It has no name, so even a killed process leaves nothing behind."""
    size = pages * page_bytes
    fd = os.memfd_create("pdserve-kv")
    os.ftruncate(fd, size)
    mapping = mmap.mmap(fd, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    region = Region(address, size, page_bytes, memoryview(mapping), fd)
    weakref.finalize(region, os.close, fd)
    return region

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
MFD_CLOEXEC = 1


@dataclass(frozen=True, eq=False)
class Region:
    """One allocation, divided into pages. It is on the host (`buffer`, `fd`) or on a GPU (`tensor`)."""

    address: int
    size: int
    page_bytes: int
    buffer: memoryview | None = None
    fd: int | None = None  # lets another process map the same memory
    tensor: torch.Tensor | None = None  # flat uint8


def memory_file(label: str, size: int) -> int:
    """The descriptor of a zeroed file in memory. With no path, it cannot outlive its processes."""
    # Conda's Python is built against an old C library, and so has no `os.memfd_create`.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, size)
    return fd


def host_region(pages: int, page_bytes: int) -> Region:
    """Zeroed, shareable host memory."""
    size = pages * page_bytes
    fd = memory_file("pdserve-kv", size)
    mapping = mmap.mmap(fd, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    region = Region(address, size, page_bytes, memoryview(mapping), fd)
    weakref.finalize(region, os.close, fd)
    return region

"""The GPU's properties, and programmatic dependent launch (PDL).

From Hopper on, a kernel launched with `launch_pdl` may start while its predecessor still runs. Every
program of such a kernel calls `await_inputs` before it writes anything, reads what the predecessor
wrote, or returns. Before that call it may read weights and whatever earlier kernels wrote.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The most shared memory that one program may use. Every card from Ampere on has at least the smallest.
SMALL_SHARED_MEMORY, A100_SHARED_MEMORY, LARGE_SHARED_MEMORY = 99 << 10, 163 << 10, 227 << 10

Tile = TypeVar("Tile", bound=tuple[Any, ...])  # of a matmul. It starts with its tokens and its outputs


@dataclass(frozen=True)
class Gpu:
    num_sms: int
    capability: tuple[int, int]

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        if device.type != "cuda":  # Triton's interpreter
            return Gpu(num_sms=8, capability=(8, 9))
        properties = torch.cuda.get_device_properties(device)
        return Gpu(properties.multi_processor_count, (properties.major, properties.minor))

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def shared_memory(self) -> int:
        if self.capability[0] in (9, 10):
            return LARGE_SHARED_MEMORY
        return A100_SHARED_MEMORY if self.capability == (8, 0) else SMALL_SHARED_MEMORY

    @property
    def needs_small_tiles(self) -> bool:
        """True of the A10, L4, L40S and RTX cards."""
        return self.shared_memory == SMALL_SHARED_MEMORY

    @property
    def is_hopper(self) -> bool:
        """The TMA (tensor descriptor) kernels are tuned for Hopper, and used only there."""
        return self.capability == (9, 0)

    @cached_property
    def overlap(self) -> dict[str, bool]:
        """Launch arguments that enable PDL for a kernel that calls `await_inputs`."""
        supported = self.capability >= (9, 0)
        return {"OVERLAP": supported, "launch_pdl": supported}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
        # After the wait, so that the next kernel can overlap this one but never an earlier one.
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses):
    """Starts to read the 128 bytes around each address into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def fitting_tile(gpu: Gpu, tiles: Sequence[Tile], tokens: int, outputs: int) -> Tile:
    """Of tiles in ascending order: the largest that the tokens more than half fill, with most SMs busy."""
    for tile in reversed(tiles[1:]):
        count = ceil_div(tokens, tile[0]) * ceil_div(outputs, tile[1])
        if 2 * tokens > tile[0] and 3 * count >= 2 * gpu.num_sms:
            return tile
    return tiles[0]

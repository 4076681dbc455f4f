"""Random inputs for the kernel tests. With no GPU they live on the CPU, for Triton's interpreter."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

from pdserve.kernels.cuda.backend import CudaKernels
from pdserve.kernels.interface import Attention, Batch, Chunk, KernelLimits, Linear, Norm
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.kernels.reference.linear import quantize_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def kernels(prefill_attention="triton", max_tokens=8192, context_length=1 << 17):
    return CudaKernels(KernelLimits(max_tokens, 256, context_length, prefill_attention), DEVICE)


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def worst_row_error(got, expected):
    """NaN if anything is not finite, which no bound admits."""
    got, expected = got.float(), expected.float()
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max())


def make_norm(width, dtype):
    return Norm(1 + 0.3 * randn(width, dtype=dtype), 1e-5)


def make_linear(height, width, dtype, bias=False, fp8=False):
    linear = Linear(
        randn(height, width, dtype=dtype) / width**0.5, randn(height, dtype=dtype) if bias else None
    )
    if fp8:
        linear.weight, linear.scale = quantize_rows(linear.weight)
    return linear


@dataclass(frozen=True)
class Shape:
    group: int
    dim: int
    dtype: torch.dtype
    page: int = 64
    kv_heads: int = 2
    fp8: bool = False
    window: int | None = None
    norms: bool = False
    sinks: bool = False
    scale: float | None = None
    soft_cap: float | None = None
    v_norm_eps: float | None = None

    def __str__(self):
        return "-".join(f"{name}={value}" for name, value in dataclasses.asdict(self).items() if value)

    @property
    def width(self):
        return (self.group + 2) * self.kv_heads * self.dim

    def attention(self, positions):
        angles = torch.rand(positions, self.dim // 2, device=DEVICE) * 6.28
        q_norm, k_norm = (make_norm(self.dim, self.dtype) if self.norms else None for _ in range(2))
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        heads = self.group * self.kv_heads
        sinks = (
            5 + 2 * randn(heads, dtype=torch.float32) if self.sinks else None
        )  # as large as the best scores
        scoring = {
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "sinks": sinks,
            "v_norm_eps": self.v_norm_eps,
        }
        return Attention(heads, self.kv_heads, self.dim, cos_sin, q_norm, k_norm, self.window, **scoring)

    def pool(self, pages):
        """Two layers, so that one layer's view is strided."""
        return randn(pages, 2, self.kv_heads, 2, self.page, self.dim, dtype=FP8 if self.fp8 else self.dtype)

    def pages_for(self, decodes, chunks):
        ends = [position + 1 for position in decodes] + [position + length for position, length in chunks]
        return [-(-end // self.page) for end in ends]


def make_batch(shape, decodes, chunks, pages, table_shape=None):
    """Decodes by position and chunks of (position, length), on shuffled pages. Slot 0 is scratch."""
    needs = shape.pages_for(decodes, chunks)
    table = torch.zeros(table_shape or (len(needs) + 1, max(needs)), dtype=torch.int32)
    slots = (torch.randperm(len(needs)) + 1).tolist()
    for slot, own in zip(slots, (torch.randperm(pages - 1) + 1)[: sum(needs)].split(needs), strict=True):
        table[slot, : len(own)] = own
    positions, token_slots, host_chunks = list(decodes), slots[: len(decodes)], []
    for slot, (position, length) in zip(slots[len(decodes) :], chunks, strict=True):
        host_chunks.append(Chunk(len(positions), length, slot, position))
        positions += range(position, position + length)
        token_slots += [slot] * length
    return Batch(
        ints(positions),
        ints(token_slots),
        table.to(DEVICE),
        ints([len(decodes)]),
        len(decodes),
        ints(host_chunks).view(-1, 4),
        host_chunks,
    )


def padded(batch, tokens, max_decodes, chunk_rows):
    """The batch as a CUDA graph sees it."""
    pad = torch.nn.functional.pad
    spare = tokens - len(batch.positions)
    return Batch(
        pad(batch.positions, (0, spare)),
        pad(batch.slots, (0, spare)),
        batch.page_table,
        batch.num_decodes if chunk_rows else ints([tokens]),
        max_decodes,
        pad(batch.chunks, (0, 0, 0, chunk_rows - len(batch.chunks))),
        None,
    )


def attend(backend, qkv, attention, cache, batch):
    backend.prepare(batch, attention)
    return backend.attend(qkv, attention, cache, batch)


def expected_attention(qkv, attention, pool, batch):
    """The reference's result and pool, from float32 queries."""
    pool = pool.clone()
    return attend(ReferenceKernels(), qkv.float(), attention, pool[:, 1], dataclasses.replace(batch)), pool


def assert_attention_matches(shape, got, pool, expected, expected_pool):
    # A key that lies between two fp8 values may round either way.
    assert worst_row_error(got[: len(expected)], expected) < (0.05 if shape.fp8 else TOLERANCE[shape.dtype])
    assert worst_row_error(pool[1:], expected_pool[1:]) < (0.06 if shape.fp8 else TOLERANCE[shape.dtype])

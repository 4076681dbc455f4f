"""Attention on the compressed cache against the reference."""

import dataclasses

import pytest
import torch

from pdserve.kernels.interface import LatentAttention
from pdserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.cases import (
    FP8,
    TOLERANCE,
    Shape,
    kernels,
    make_batch,
    make_norm,
    on_gpu,
    padded,
    randn,
    worst_row_error,
)

SMALL, LARGE = (
    ([0, 17, 200], [(0, 5), (30, 9)]),
    ([0, 63, 64, 3000, *range(100, 900, 9)], [(0, 700), (1000, 130)]),
)


@pytest.mark.parametrize(
    ("heads", "rank", "page", "dtype", "fp8", "rows"),
    [
        (3, 32, 16, torch.float32, False, SMALL),
        (4, 32, 64, torch.float16, False, (SMALL[0], [])),
        on_gpu(16, 512, 64, torch.bfloat16, False, LARGE),
        on_gpu(128, 512, 16, torch.bfloat16, False, LARGE),
        on_gpu(16, 512, 64, torch.bfloat16, True, ([5000, 9], [])),
    ],
)
def test_latent_attention_equals_the_reference(heads, rank, page, dtype, fp8, rows):
    torch.manual_seed(heads)
    shape, key_dim = Shape(heads, 64 if rank == 512 else 16, dtype, page), 32
    pages = sum(shape.pages_for(*rows)) + 1
    pool = randn(pages, 2, 1, 1, page, rank + shape.dim, dtype=FP8 if fp8 else dtype)
    ups = (randn(*sizes, dtype=dtype) / rank**0.5 for sizes in ((heads, key_dim, rank), (heads, rank, 16)))
    attention = LatentAttention(*ups, make_norm(rank, dtype), shape.attention(6000).cos_sin, 0.15)
    batch = make_batch(shape, *rows, pages)
    tokens = len(batch.positions)
    q, compressed = (
        randn(tokens + 3, *sizes, dtype=dtype)
        for sizes in ((heads, key_dim + shape.dim), (rank + shape.dim,))
    )
    expected_pool = pool.clone()
    wide = dataclasses.replace(
        attention, key_up=attention.key_up.float(), value_up=attention.value_up.float()
    )
    expected = ReferenceKernels().attend_latent(
        q[:tokens].float(), compressed[:tokens].float(), wide, expected_pool[:, 1], batch
    )
    as_in_a_graph = padded(batch, tokens + 3, tokens + 3, 4 if rows[1] else 0)
    got = kernels().attend_latent(q, compressed, attention, pool[:, 1], as_in_a_graph)
    tolerance = 0.06 if fp8 else TOLERANCE[dtype]
    assert worst_row_error(got[:tokens], expected) < tolerance
    assert worst_row_error(pool[1:], expected_pool[1:]) < tolerance

"""Attention on the compressed cache against the reference."""

import dataclasses

import pytest
import torch

from pdserve.kernels.cuda.attention import cudnn_prefill
from pdserve.kernels.cuda.attention.latent_expand import expand, rotate_latent_queries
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


def test_a_head_stores_latents_alone_and_attends_from_position_1():
    torch.manual_seed(0)
    shape, rows, dtype = Shape(2, 16, torch.float32, 16), ([0, 1, 40], []), torch.float32
    pages = sum(shape.pages_for(*rows)) + 1
    pool, batch = randn(pages, 1, 1, 16, 48, dtype=dtype), make_batch(shape, *rows, pages)
    ups = randn(2, 32, 32, dtype=dtype) / 6, randn(2, 32, 16, dtype=dtype) / 6
    whole = LatentAttention(*ups, make_norm(32, dtype), shape.attention(64).cos_sin, 0.15)
    late = dataclasses.replace(whole, first_position=1)
    q, compressed = randn(3, 2, 48, dtype=dtype), randn(3, 48, dtype=dtype)

    def attend(backend, attention, cache):
        return backend.attend_latent(q, compressed, attention, cache, dataclasses.replace(batch, plan=None))

    expected_pool, stored = pool.clone(), pool.clone()
    expected = attend(ReferenceKernels(), late, expected_pool)
    assert worst_row_error(attend(kernels(), late, pool.clone()), expected) < TOLERANCE[dtype]
    assert worst_row_error(attend(ReferenceKernels(), whole, pool), expected) > 0.1
    kernels().store_latent(compressed, late, stored, batch)
    assert worst_row_error(stored, expected_pool) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page", "fp8"), [(16, 64, False), (128, 16, False), (20, 64, True)])
@pytest.mark.parametrize(
    "rows", [([], [(0, 1500)]), ([], [(3300, 1100)]), ([7, 900], [(10, 70), (2050, 1024), (300, 9)])]
)
def test_long_chunks_are_expanded_for_cudnn(heads, page, fp8, rows, monkeypatch):
    torch.manual_seed(heads)
    dtype, shape = torch.bfloat16, Shape(heads, 64, torch.bfloat16, page)
    pages = sum(shape.pages_for(*rows)) + 1
    pool = randn(pages, 1, 1, page, 576, dtype=FP8 if fp8 else dtype)
    ups = (randn(*sizes, dtype=dtype) / 512**0.5 for sizes in ((heads, 128, 512), (heads, 512, 128)))
    attention = LatentAttention(*ups, make_norm(512, dtype), shape.attention(6000).cos_sin, 0.1)
    backend, expanded = kernels("auto", max_tokens=1536, context_length=4608), []
    backend.warm_up(attention, pool, dtype)
    monkeypatch.setattr(cudnn_prefill, "expand", lambda *given: expanded.append(given) or expand(*given))
    batch = make_batch(shape, *rows, pages)
    q, compressed = (randn(len(batch.positions), *sizes, dtype=dtype) for sizes in ((heads, 192), (576,)))
    wide = dataclasses.replace(
        attention, key_up=attention.key_up.float(), value_up=attention.value_up.float()
    )
    expected = ReferenceKernels().attend_latent(
        q.float(), compressed.float(), wide, pool.clone(), dataclasses.replace(batch)
    )
    got = backend.attend_latent(q, compressed, attention, pool, batch)
    assert expanded and worst_row_error(got, expected) < (0.06 if fp8 else TOLERANCE[dtype])


def test_expanded_keys_values_and_queries_give_the_same_attention():
    torch.manual_seed(0)
    heads, rank, key_dim, dtype, shape = 3, 32, 24, torch.float32, Shape(3, 16, torch.float32, 16)
    pool = randn(4, 1, 1, 16, rank + 16, dtype=dtype)
    ups = (randn(*sizes, dtype=dtype) / rank**0.5 for sizes in ((heads, key_dim, rank), (heads, rank, 16)))
    attention = LatentAttention(*ups, make_norm(rank, dtype), shape.attention(64).cos_sin, 0.15)
    batch = make_batch(shape, [], [(30, 9)], 4)
    q, compressed = randn(9, heads, key_dim + 16, dtype=dtype), randn(9, rank + 16, dtype=dtype)
    expected = ReferenceKernels().attend_latent(q, compressed, attention, pool, batch)
    keys, values = expand(attention, pool, batch.page_table[batch.host_chunks[0].slot], 0, 39, 64)
    rotate_latent_queries(q, attention, 30, rotated := torch.empty_like(q))
    scores = torch.einsum("qhd,khd->hqk", rotated, keys) * attention.scale
    is_later = torch.arange(64, device=q.device) > batch.positions[:, None]
    got = torch.einsum("hqk,khd->qhd", scores.masked_fill(is_later, -torch.inf).softmax(-1), values)
    assert worst_row_error(got.flatten(1), expected) < TOLERANCE[dtype]
    assert not keys[39:].any() and not values[39:].any()

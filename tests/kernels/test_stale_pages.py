"""A stale entry of a page table may name a page of recurrent state, whose bytes can read as NaN."""

from dataclasses import replace

import pytest
import torch

from pdserve.kernels.cuda.attention import cudnn_prefill
from pdserve.kernels.cuda.attention.latent_expand import expand
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.interface import LatentAttention
from pdserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.cases import DEVICE, FP8, Shape, attend, kernels, make_batch, make_norm, on_gpu, randn
from tests.kernels.test_attention import float32_attention

BF16, FP16 = torch.bfloat16, torch.float16
BACKENDS = pytest.mark.parametrize("backend", [ReferenceKernels, kernels], ids=["reference", "triton"])
DECODES, CHUNKS = [0, 15, 118], [(101, 9)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_unaffected(run, shape, make_pool, decodes, chunks):
    """`run(pool, batch)` is the same with NaN in the pages beyond a sequence's end and behind its window."""
    needs = shape.pages_for(decodes, chunks)
    batch = make_batch(shape, decodes, chunks, sum(needs) + 1, (len(needs) + 1, max(needs) + 8))
    pool, stale = make_pool(sum(needs) + 2), sum(needs) + 1
    expected = run(pool.clone(), replace(batch))
    table = batch.page_table.clone()
    table[1:].masked_fill_(table[1:] == 0, stale)
    if shape.window:
        for slot in range(1, len(table)):
            oldest = int(batch.positions[batch.slots == slot].min()) + 1 - shape.window
            table[slot, : max(0, oldest) // shape.page] = stale
    pool[stale].view(torch.uint8).fill_(255)  # NaN in every dtype
    assert torch.equal(run(pool, replace(batch, page_table=table)), expected)


@BACKENDS
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "chunk"])
@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 16, FP16, page=16, kv_heads=1),
        Shape(1, 16, FP16, page=16, kv_heads=1, window=20),  # a tile of keys spans several pages
        Shape(1, 16, FP16, kv_heads=1, window=20),
        *(on_gpu(Shape(4, 128, BF16, page, window=window)) for page in (16, 64) for window in (None, 20)),
        on_gpu(Shape(4, 128, BF16, page=16, fp8=True, window=1)),
    ],
    ids=str,
)
def test_paged_attention(backend, shape, decoding):
    attention, qkv = shape.attention(128), randn(3 if decoding else 9, shape.width, dtype=shape.dtype)

    def run(pool, batch):
        return attend(backend(), qkv.clone(), attention, pool[:, 1], batch)

    assert_unaffected(run, shape, shape.pool, *((DECODES, []) if decoding else ([], CHUNKS)))


def test_the_gather_for_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn_prefill, "dense_attention", float32_attention)
    shape, gpu = Shape(1, 16, FP16, page=16, kv_heads=1, scale=0.25), Gpu.of(DEVICE)
    attention, queries = shape.attention(128), randn(512, 1, 16, dtype=FP16)

    def run(pool, batch):
        [chunk] = batch.host_chunks
        pages = batch.page_table[chunk.slot]
        return cudnn_prefill.attend_long(gpu, queries, attention, pool[:, 1], pages, chunk, None)

    assert_unaffected(run, shape, shape.pool, [], CHUNKS)


def latent_layer(dtype, page, fp8):
    shape, rank = Shape(2, 16, dtype, page=page), 32
    ups = (randn(*sizes, dtype=dtype) / 6 for sizes in ((2, 16, rank), (2, rank, 16)))
    attention = LatentAttention(*ups, make_norm(rank, dtype), shape.attention(128).cos_sin, 0.15)
    return attention, shape, lambda pages: randn(pages, 1, 1, page, rank + 16, dtype=FP8 if fp8 else dtype)


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "page", "fp8"), [(FP16, 16, False), on_gpu(BF16, 16, True), on_gpu(BF16, 64, False)], ids=str
)
def test_latent_attention(backend, dtype, page, fp8):
    attention, shape, make_pool = latent_layer(dtype, page, fp8)
    q, compressed = randn(4, 2, 32, dtype=dtype), randn(4, 48, dtype=dtype)

    def run(pool, batch):
        return backend().attend_latent(q, compressed, attention, pool, batch)

    assert_unaffected(run, shape, make_pool, [15, 40], [(33, 2)])


def test_the_expansion_of_latents():
    attention, shape, make_pool = latent_layer(FP16, 16, fp8=False)

    def run(pool, batch):
        return torch.cat(expand(attention, pool, batch.page_table[1], 0, 35, 96), 2)

    assert_unaffected(run, shape, make_pool, [], [(33, 2)])

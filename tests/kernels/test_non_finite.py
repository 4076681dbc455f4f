"""A NaN or an infinity reaches its own token's output, so that the engine fails that request alone."""

import pytest
import torch

from pdserve.kernels.interface import LatentAttention
from pdserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.cases import FP8, Shape, attend, kernels, make_batch, make_linear, make_norm, on_gpu, randn
from tests.kernels.test_experts import BIASED, PLAIN, both_forms

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BACKENDS = pytest.mark.parametrize("backend", [ReferenceKernels, kernels], ids=["reference", "triton"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def failed_rows(out):
    return (~out.isfinite()).any(1).nonzero().flatten().tolist()


def spoil(rows, columns):
    """One bad number in each of the first rows: NaN in each of the columns, then an infinity in each."""
    places = [(column, value) for value in (torch.nan, torch.inf) for column in columns]
    for index, (column, value) in enumerate(places):
        rows[index, column] = value
    return list(range(len(places)))


@BACKENDS
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "chunk"])
@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 16, FP16, page=16, kv_heads=1),
        Shape(2, 16, FP16, page=16, kv_heads=1, fp8=True),
        on_gpu(Shape(4, 128, BF16, norms=True)),
        on_gpu(Shape(4, 128, BF16, fp8=True)),
    ],
    ids=str,
)
def test_attention(backend, shape, decoding):
    rows = ([0, 70, 7, 9, 0, 3, 30], []) if decoding else ([], [(3, 7)])
    pages = sum(shape.pages_for(*rows)) + 1
    qkv, pool, size = randn(7, shape.width, dtype=shape.dtype), shape.pool(pages), shape.kv_heads * shape.dim
    expected = spoil(qkv, (1, -size - 1, -1))  # in q, k and v
    out = attend(backend(), qkv, shape.attention(256), pool[:, 1], make_batch(shape, *rows, pages))
    assert set(expected) <= set(failed_rows(out))
    assert not decoding or failed_rows(out) == expected  # in a chunk, later tokens are the same request's
    assert pool.float().isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("position", [0, 2048])
def test_long_chunks_through_cudnn(position):
    shape, backend = Shape(4, 128, BF16), kernels("cudnn", max_tokens=1024)
    attention, pool = shape.attention(4096), shape.pool(60)
    backend.warm_up(attention, pool[:, 1], shape.dtype)
    qkv = randn(1024, shape.width, dtype=shape.dtype)
    expected = spoil(qkv, (1, -257, -1))
    out = attend(backend, qkv, attention, pool[:, 1], make_batch(shape, [], [(position, 1024)], 60))
    assert set(expected) <= set(failed_rows(out))


@BACKENDS
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "chunk"])
@pytest.mark.parametrize(("dtype", "fp8"), [(FP16, False), on_gpu(BF16, True)], ids=str)
def test_latent_attention(backend, dtype, fp8, decoding):
    shape, rank = Shape(2, 16, dtype, page=16), 32
    rows = ([0, 70, 7, 0, 9], []) if decoding else ([], [(3, 5)])
    pages = sum(shape.pages_for(*rows)) + 1
    pool = randn(pages, 1, 1, 16, rank + 16, dtype=FP8 if fp8 else dtype)
    ups = (randn(*sizes, dtype=dtype) / 6 for sizes in ((2, 16, rank), (2, rank, 16)))
    attention = LatentAttention(*ups, make_norm(rank, dtype), shape.attention(128).cos_sin, 0.15)
    q, compressed = randn(5, 2, 32, dtype=dtype), randn(5, rank + 16, dtype=dtype)
    expected = spoil(compressed, (1, -1))  # in the compressed part and in the rotated key
    out = backend().attend_latent(q, compressed, attention, pool, make_batch(shape, *rows, pages))
    assert set(expected) <= set(failed_rows(out))
    assert not decoding or failed_rows(out) == expected
    assert pool.float().isfinite().all()


@pytest.mark.parametrize("backend", [ReferenceKernels, on_gpu(kernels)], ids=["reference", "triton"])
def test_fp8_activations(backend):
    ours, x, linear = backend(), randn(32, 256, dtype=BF16), make_linear(256, 256, BF16, fp8=True)
    expected, residual = spoil(x, (5,)), torch.zeros_like(x)
    gated = ours.norm_gated_linear(x, make_norm(256, BF16), ours.join_gate_up(linear, linear), "silu", linear)
    ours.linear_add(gated, linear, residual)
    assert failed_rows(residual) == expected
    ours.linear_add(x, linear, residual.zero_())
    assert failed_rows(residual) == expected


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize(
    ("routing", "spoiled"),
    [(PLAIN, "x"), (BIASED, "x"), (PLAIN, "router"), (BIASED, "router"), (BIASED, "bias")],
)
def test_experts(backend, routing, spoiled):
    ours, reference = both_forms(routing, range(routing.experts), 32, 16, FP32, fp8=False)
    experts, x = ours if backend is kernels else reference, randn(3, 32, dtype=FP32)
    (x if spoiled == "x" else getattr(experts, spoiled)).view(-1)[1] = torch.nan
    residual = torch.zeros_like(x)
    backend().experts_add(x, experts, residual)
    assert failed_rows(residual) == ([0] if spoiled == "x" else [0, 1, 2])

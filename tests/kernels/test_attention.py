from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from pdserve.common.errors import UsageError
from pdserve.kernels.cuda.attention import cudnn_prefill, prefill_hopper
from pdserve.kernels.cuda.attention.decode import plan_decodes
from pdserve.kernels.cuda.backend import CudaKernels
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.interface import Batch
from tests.kernels.cases import (
    DEVICE,
    FP8,
    Shape,
    assert_attention_matches,
    attend,
    expected_attention,
    ints,
    kernels,
    make_batch,
    on_gpu,
    padded,
    randn,
    worst_row_error,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL_SHAPES = [
    Shape(3, 16, FP32, page=16, norms=True),
    Shape(1, 32, FP16, kv_heads=1, window=70),
]
GPU_SHAPES = [
    *(Shape(group, dim, BF16, norms=group == 3) for group in (1, 3, 4, 7) for dim in (64, 128)),
    Shape(3, 64, FP32, kv_heads=3),
    Shape(7, 128, FP16, page=16, window=300),
    Shape(4, 128, BF16, page=256, window=1000),
    Shape(4, 128, BF16, fp8=True),
    Shape(2, 64, FP16, page=32, fp8=True, norms=True),
    Shape(3, 64, FP16, page=16, kv_heads=3),
    Shape(2, 32, BF16),
    Shape(20, 256, BF16, kv_heads=1),
    Shape(8, 64, BF16, sinks=True),
    Shape(8, 64, BF16, window=128, sinks=True),
    Shape(2, 256, BF16, window=1024, norms=True, scale=0.07, soft_cap=5.0),
    Shape(2, 256, BF16, window=1024, norms=True, v_norm_eps=1e-6),  # Gemma 4's two kinds of layer
    Shape(8, 512, BF16, norms=True, v_norm_eps=1e-6),
    Shape(8, 512, BF16, kv_heads=1, page=16, fp8=True),
    Shape(2, 512, FP32, kv_heads=1),
    Shape(1, 80, FP16, kv_heads=3, norms=True),
    Shape(4, 96, BF16, fp8=True),
    Shape(4, 120, BF16, page=16, fp8=True, window=300),
    Shape(16, 192, BF16, window=128, sinks=True),
    Shape(3, 320, BF16, kv_heads=1),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def put_on_fp8_grid(qkv, attention, positions):
    """Changes the queries, so that after their norm and rope a scale for each head makes them fp8 values."""
    if attention.q_norm:
        attention.q_norm.weight.fill_(2)
    queries = qkv.view(len(qkv), -1, attention.head_dim)[:, : attention.heads]
    step = queries.float().abs().amax(2, keepdim=True) / 448
    low, high = ((queries / step).to(FP8).float() * step).chunk(2, 2)
    cos, sin = attention.cos_sin[positions, None].chunk(2, 2)
    queries.copy_(torch.cat([low * cos + high * sin, high * cos - low * sin], 2))


def check(shape, decodes, chunks, backend=None, padding=None, rounds_queries=False):
    pages = sum(shape.pages_for(decodes, chunks)) + 2
    batch = make_batch(shape, decodes, chunks, pages)
    attention, pool = shape.attention(int(batch.positions.max()) + 1), shape.pool(pages)
    run = padded(batch, *padding) if padding else batch
    qkv = 2 * randn(len(run.positions), shape.width, dtype=shape.dtype)  # sharp enough that each key counts
    if rounds_queries:
        put_on_fp8_grid(qkv, attention, run.positions)
    expected = expected_attention(qkv[: len(batch.positions)], attention, pool, batch)
    torch.full((qkv.numel() * 4,), torch.nan, dtype=shape.dtype, device=DEVICE)  # poisons free memory
    got = attend(backend or kernels(), qkv, attention, pool[:, 1], run)
    assert_attention_matches(shape, got, pool, *expected)


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_a_small_mixed_step(shape):
    check(shape, [0, 64, 530], [(0, 70), (131, 9)], padding=(85, 5, 3))


@pytest.mark.parametrize(
    ("shape", "decodes", "chunks"),
    [
        (Shape(3, 24, FP32, kv_heads=1, norms=True, v_norm_eps=0.5), [0, 200], [(1030, 3)]),  # both are split
        (Shape(1, 80, FP16, page=16, window=20), [40], [(30, 3)]),
        (Shape(2, 320, FP16, kv_heads=1), [70], [(3, 18)]),
        pytest.param(
            Shape(8, 512, FP32, kv_heads=1, norms=True, v_norm_eps=0.5),
            [70],
            [(3, 2)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_heads_that_are_large_or_not_a_power_of_two(shape, decodes, chunks):
    check(shape, decodes, chunks)


def test_sinks_with_a_scale_and_a_soft_cap():
    """The long decode and the late chunk are split, and each must count its sink once."""
    check(Shape(2, 16, FP32, kv_heads=1, sinks=True, scale=0.4, soft_cap=6.0), [0, 200], [(1030, 3)])


def float32_attention(queries, kv, causal, scale=None):
    """What `dense_attention` asks of cuDNN."""
    k, v = (each.float().repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in kv)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), k) * scale
    if causal:
        scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -torch.inf)
    result = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(queries.dtype)
    return cudnn_prefill.Partial(result, scores.logsumexp(-1))


@pytest.mark.parametrize("position", [5, 37])
def test_sinks_are_merged_into_a_dense_result(monkeypatch, position):
    monkeypatch.setattr(cudnn_prefill, "dense_attention", float32_attention)
    monkeypatch.setattr(cudnn_prefill, "_ALIGN", 32)
    monkeypatch.setattr(cudnn_prefill, "_PIECES", (32,))
    shape, gpu = Shape(2, 16, FP32, kv_heads=1, sinks=True, scale=0.4), Gpu.of(DEVICE)
    batch, attention, pool = make_batch(shape, [], [(position, 6)], 2), shape.attention(64), shape.pool(2)
    qkv, [chunk] = 2 * randn(6, shape.width, dtype=FP32), batch.host_chunks
    expected, pool = expected_attention(qkv, attention, pool, batch)
    queries, pages = cudnn_prefill.padded_queries(gpu, qkv, attention, chunk), batch.page_table[chunk.slot]
    got = cudnn_prefill.attend_long(gpu, queries, attention, pool[:, 1], pages, chunk, None)
    assert worst_row_error(got.flatten(1), expected) < 1e-4


@pytest.mark.gpu
def test_cudnn_with_sinks_and_a_scale():
    shape, backend = Shape(8, 64, BF16, sinks=True, scale=0.1), kernels("cudnn", 2048, 8192)
    backend.warm_up(shape.attention(1), shape.pool(1)[:, 1], shape.dtype)
    check(shape, [], [(0, 1500)], backend)
    check(shape, [70], [(3100, 1100)], backend)


def test_decodes_are_split_to_fit_the_plan():
    attention, gpu = Shape(1, 16, FP16, kv_heads=4).attention(1), Gpu(8, (8, 9))
    for lengths in (
        [1],
        [100000],
        [3000] * 9,
        [90000, 70000, *[4000] * 8],
        torch.randint(1, 9999, (17,)).tolist(),
    ):
        count = len(lengths)
        batch = Batch(ints(lengths) - 1, ints(range(count)), None, ints([count]), count, None, None)
        items = plan_decodes(gpu, batch, attention, FP16).items.tolist()
        used = [(token, part, parts) for token, _, _, part, parts, *_ in items if parts]
        parts_of = {token: parts for token, _, parts in used}
        assert sorted(used) == [(t, part, parts_of[t]) for t in range(count) for part in range(parts_of[t])]
        spans = [lengths[token] // parts for token, _, parts in used]
        assert spans == sorted(spans, reverse=True)
        assert spans[0] <= max(64, sum(lengths) // 4)


def test_a_small_decode_step_with_padding():
    check(SMALL_SHAPES[0], [300, 15], [], padding=(4, 4, 0))


@pytest.mark.parametrize("window", [None, 40])
def test_a_padded_step_with_one_short_chunk_after_a_long_context(window):
    check(Shape(1, 16, FP16, kv_heads=1, window=window), [], [(1030, 3)], padding=(4, 4, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        Shape(4, 128, BF16, kv_heads=8),
        Shape(2, 128, FP16, kv_heads=8, page=256, norms=True, window=1100),
        Shape(8, 64, BF16, kv_heads=4, sinks=True),
        Shape(8, 64, BF16, kv_heads=4, sinks=True, window=1024),
        Shape(7, 128, BF16, scale=0.07, soft_cap=5.0),
        Shape(4, 128, BF16, kv_heads=8, fp8=True),
        Shape(2, 128, FP16, kv_heads=8, page=256, fp8=True, norms=True, window=1100, sinks=True),
        Shape(7, 128, BF16, fp8=True, scale=0.07),
    ],
    ids=str,
)
def test_large_steps_on_hopper(shape):
    if not Gpu.of(DEVICE).is_hopper:
        pytest.skip("needs an H100 or H200")
    backend = kernels("auto" if shape.fp8 else "triton")
    backend.warm_up(shape.attention(1), shape.pool(1)[:, 1], shape.dtype)
    step = partial(check, shape, backend=backend, rounds_queries=shape.fp8)
    with mock.patch.object(prefill_hopper, "attend", wraps=prefill_hopper.attend) as launch:
        step([], [(0, 3000)])
        step([70], [(0, 1), (63, 2), (64, 65), (20001, 130), (127, 2300)])
        step([5], [(index, 1 + index) for index in range(80)], padding=(3300, 4, 200))
    assert launch.call_count == 3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=str)
def test_steps_of_every_kind(shape):
    check(shape, [0], [])
    check(shape, [127, 128, 129, 1, 63, 64], [])
    check(shape, [131071], [])
    check(shape, [600 + index for index in range(270)], [])  # a little over one wave, with two KV heads
    check(shape, [40000, *torch.randint(0, 300, (299,)).tolist()], [])
    check(shape, [], [(0, 1000), (0, 1), (0, 64), (63, 2), (64, 65), (20001, 130)])
    check(shape, [], [(100000, 3)])
    check(shape, [7], [(5000, 70), (600, 1)])
    check(shape, [5, 3000], [(77, 300), *((index, 3) for index in range(200))])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [Shape(4, 128, BF16), Shape(3, 64, FP16, fp8=True, norms=True)], ids=str)
def test_long_chunks_through_cudnn(shape):
    backend = kernels("cudnn", max_tokens=2048)
    backend.warm_up(shape.attention(1), shape.pool(1)[:, 1], shape.dtype)
    check(shape, [], [(0, 1024)], backend)
    check(shape, [], [(1023, 1025)], backend)
    check(shape, [], [(15 * 1024 + 500, 1500)], backend)
    check(shape, [9, 700], [(3, 40), (2048, 1100), (0, 2000), (0, 3)], backend)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_rows", [0, 32])
def test_a_graph_follows_its_inputs(chunk_rows):
    shape, tokens, pages, table_shape = Shape(4, 128, BF16), 256, 2400, (300, 2048)
    backend, attention, pool = kernels(), shape.attention(1 << 17), shape.pool(pages)
    steps = [([3], []), ([131000, 5, 900], []), (list(range(256)), []), ([64], [])]
    if chunk_rows:
        steps += [
            ([], [(0, 256)]),
            ([], [(30000, 20)]),
            ([4000, 1], [(9000, 100), (0, 7)]),
            ([], [(n, 8) for n in range(32)]),
        ]
    batches = [make_batch(shape, *step, pages, table_shape) for step in steps]
    static = padded(make_batch(shape, [0], [], pages, table_shape), tokens, tokens, chunk_rows)
    qkv = randn(tokens, shape.width, dtype=shape.dtype)
    attend(backend, qkv, attention, pool[:, 1], static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend(backend, qkv, attention, pool[:, 1], static)
        out = backend.attend(qkv, attention, pool[:, 1], static)  # as a second layer, with the same plan
    for batch in batches:
        step = padded(batch, tokens, tokens, chunk_rows)
        for name in ("positions", "slots", "page_table", "num_decodes", "chunks"):
            getattr(static, name).copy_(getattr(step, name))
        qkv.normal_(std=2)
        expected = expected_attention(qkv[: len(batch.positions)], attention, pool, batch)
        graph.replay()
        assert_attention_matches(shape, out, pool, *expected)


@pytest.mark.gpu
def test_pages_beyond_32_bit_offsets():
    shape, decodes, chunks = Shape(4, 128, BF16), [200], [(100, 100), (1024, 1024)]
    pages = sum(shape.pages_for(decodes, chunks)) + 1
    attention, compact, batch = (
        shape.attention(2048),
        shape.pool(pages),
        make_batch(shape, decodes, chunks, pages),
    )
    stride = compact.stride(0)
    skipped = (1 << 31) // stride + 1
    large = compact.new_empty((skipped + pages, *compact.shape[1:]))
    large[skipped:] = compact
    qkv = 2 * randn(len(batch.positions), shape.width, dtype=shape.dtype)
    expected = expected_attention(qkv, attention, compact, batch)
    batch.page_table += skipped
    backend = kernels("cudnn", max_tokens=1024)
    backend.warm_up(attention, large[:, 1], shape.dtype)
    got = attend(backend, qkv, attention, large[:, 1], batch)
    assert_attention_matches(shape, got, large[skipped:], *expected)


@pytest.mark.parametrize("shape", [SMALL_SHAPES[1], on_gpu(Shape(4, 128, BF16, fp8=True))], ids=str)
def test_only_finite_values_are_stored(shape):
    batch, pool = make_batch(shape, [3], [(0, 2)], 3), shape.pool(3)
    qkv = randn(3, shape.width, dtype=shape.dtype)
    qkv[:, 0::3], qkv[:, 1::3] = torch.nan, torch.inf
    attend(kernels(), qkv, shape.attention(4), pool[:, 1], batch)
    assert pool.float().isfinite().all()
    assert pool.float().max() == torch.finfo(pool.dtype).max


@pytest.mark.parametrize(("head_dim", "page_size"), [(100, 64), (520, 64), (128, 8), (128, 48)])
def test_unsupported_sizes_are_named(head_dim, page_size):
    with pytest.raises(UsageError, match=str(head_dim if page_size == 64 else page_size)):
        CudaKernels.check_supported(head_dim, page_size)


@pytest.mark.slow
def test_window_layers_stay_on_triton_when_cudnn_serves_the_others(monkeypatch):
    planned, backend, shape = [], kernels("cudnn"), SMALL_SHAPES[1]
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(
        cudnn_prefill, "warm_up", lambda _gpu, _limits, layer, *_: planned.append(layer.window)
    )
    for window in (None, 70):
        backend.warm_up(replace(shape, window=window).attention(1), shape.pool(1)[:, 1], shape.dtype)
    assert planned == [None]


@pytest.mark.parametrize("changes", [{"dim": 96}, {"dim": 512}, {"soft_cap": 5.0}], ids=str)
def test_a_layer_beyond_cudnn_stays_on_triton_when_a_drafters_does_not(monkeypatch, changes):
    backend, shape = kernels("cudnn"), Shape(1, 16, FP16, kv_heads=1)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(cudnn_prefill, "warm_up", lambda *_: None)
    backend.warm_up(shape.attention(1), shape.pool(1)[:, 1], shape.dtype)
    batch = make_batch(shape, [], [(0, 1024)], 17)
    for layer, long in ((shape, batch.host_chunks), (replace(shape, **changes), [])):
        backend.prepare(batch, layer.attention(1))
        assert batch.plan.long == long


def test_cudnn_is_refused_where_it_cannot_work():
    shape = SMALL_SHAPES[1]
    with pytest.raises(UsageError, match="sliding window"):
        kernels("cudnn").warm_up(shape.attention(1), shape.pool(1)[:, 1], shape.dtype)

"""After warm-up nothing is compiled or planned, whatever the step."""

import random

import pytest
import torch
import triton

from pdserve.kernels.cuda.attention import cudnn_prefill
from pdserve.kernels.interface import Attention, Chunk, KernelLimits, SamplingTable
from tests.kernels.cases import DEVICE, Shape, ints, kernels, make_batch, make_linear, make_norm, randn


def misaligned(tensor, rng):
    shift = rng.randrange(4)
    return torch.cat([tensor.new_zeros(shift), tensor.flatten()])[shift:].view(tensor.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_random_steps_compile_nothing_after_warm_up(fp8, monkeypatch):
    rng, dtype, hidden, vocab = random.Random(0), torch.bfloat16, 768, 20000
    shape = Shape(5, 64, dtype, fp8=fp8, norms=True)
    backend = kernels("cudnn", max_tokens=2048, context_length=4096)
    attention, pool, norm = shape.attention(4096), shape.pool(5000), make_norm(hidden, dtype)
    qkv, output, gate, down = (
        make_linear(*size, dtype, fp8=fp8)
        for size in ((shape.width, hidden), (hidden, 640), (2048, hidden), (hidden, 2048))
    )
    gate_up, head = backend.join_gate_up(gate, gate), make_linear(vocab, hidden, dtype)
    ones = torch.ones(300, device=DEVICE)
    table = SamplingTable(ones, ones.int() * 9, ones * 0.9, ones * 0, ones.long())

    def step(decodes, chunks):
        batch = make_batch(shape, decodes, chunks, len(pool))
        for name in ("positions", "slots", "page_table", "num_decodes", "chunks"):
            setattr(batch, name, misaligned(getattr(batch, name), rng))
        x, rows = randn(len(batch.positions), hidden, dtype=dtype), len(decodes) + len(chunks)
        backend.prepare(batch, attention)
        attended = backend.attend(backend.norm_linear(x, norm, qkv), attention, pool[:, 1], batch)
        backend.linear_add(attended, output, x)
        backend.linear_add(backend.norm_gated_linear(x, norm, gate_up, "silu", down), down, x)
        logits = backend.norm_linear(x[-rows:], norm, head)
        tokens, _ = backend.sample(logits, batch.slots[-rows:], ints(range(rows)), table)
        assert logits.isfinite().all() and len(tokens) == rows

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    backend.warm_up(attention, pool[:, 1], dtype)
    step([], [(0, 2048)])
    assert compiled, "the hook sees compilations"
    compiled.clear()
    for _ in range(150):
        decodes = [rng.randrange(1000) for _ in range(rng.choice([0, 1, 2, 16, rng.randrange(200)]))]
        longest = rng.choice([1, 16, 100, 600])
        chunks = [
            (rng.randrange(2000), rng.randint(1, longest)) for _ in range(rng.randrange(not decodes, 4))
        ]
        if rng.random() < 0.2:
            chunks = [(rng.choice([0, 1, 1024, rng.randrange(2000)]), rng.randint(1024, 1800))]
        step(decodes, chunks)
    assert compiled == []


def test_cudnn_is_asked_only_for_planned_shapes(monkeypatch):
    asked = set()

    def record(queries, piece, causal, scale):
        asked.add((len(queries), len(piece), causal))
        return cudnn_prefill.Partial(queries, torch.empty(1, len(queries)))

    monkeypatch.setattr(cudnn_prefill, "dense_attention", record)
    monkeypatch.setattr(cudnn_prefill, "_merge", lambda merged, other, out: merged)
    monkeypatch.setattr(cudnn_prefill, "_gather", lambda gpu, attention, cache, pages, piece, *_: piece)
    monkeypatch.setattr(cudnn_prefill, "rotate_queries", lambda *arguments: None)
    rng, attention, qkv = random.Random(0), Attention(1, 1, 1, None), torch.empty(20000, 3)
    for max_tokens, context in ((8192, 131072), (20000, 40000), (3000, 3500), (8192, 2047)):
        asked.clear()
        for _ in range(400):
            length = rng.randint(1, min(max_tokens, context))
            whole = Chunk(0, length, 0, rng.randint(0, context - length))
            long, rest = cudnn_prefill.assign_chunks([whole], attention, cudnn_prefill.ANY_CHUNK)
            covered = sorted(
                (chunk.offset, chunk.position - whole.position, chunk.length) for chunk in long + rest
            )
            assert covered == [(start, start, min(8192, length - start)) for start in range(0, length, 8192)]
            for chunk in long:
                queries = cudnn_prefill.padded_queries(None, qkv, attention, chunk)
                cudnn_prefill.attend_long(None, queries, attention, None, None, chunk, None)
        planned = cudnn_prefill.shapes(KernelLimits(max_tokens, 256, context))
        assert asked and asked <= planned and len(planned) < 50


@pytest.mark.parametrize(
    ("length", "position", "cache_dtype", "to_cudnn"),
    [
        (4096, 0, torch.bfloat16, False),
        (4096, 0, torch.float8_e4m3fn, True),
        (8000, 8000, torch.bfloat16, True),
        (1100, 60000, torch.bfloat16, False),  # nearly half of its query rows would be padding
        (500, 120000, torch.bfloat16, False),
    ],
)
def test_cudnn_gets_the_chunks_that_repay_it(length, position, cache_dtype, to_cudnn):
    chunks = [Chunk(0, length, 0, position)]
    divided = cudnn_prefill.assign_chunks(
        chunks, attention := Attention(32, 8, 128, None), cudnn_prefill.threshold_for(attention, cache_dtype)
    )
    assert divided == ((chunks, []) if to_cudnn else ([], chunks))

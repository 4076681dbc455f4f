import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from pdserve.kernels.cuda.sampling import noise_bits, noise_keys
from pdserve.kernels.interface import SamplingTable
from pdserve.kernels.reference import noise
from pdserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.cases import DEVICE, ints, kernels, on_gpu, randn

# temperature, top-k, top-p, min-p
FEW = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.3, 0), (1.5, 20, 0.8, 0), (2, 0, 1, 0.5), (1, 1, 1, 0)]
MANY = FEW + list(
    itertools.product((1e-6, 0.7, 2), (0, 3, 50, 9000, 1 << 30), (1e-6, 0.5, 0.9, 1), (0, 0.1, 1))
)


def make_table(settings):
    temperature, top_k, top_p, min_p = torch.tensor(
        settings, dtype=torch.float64, device=DEVICE
    ).T.contiguous()
    seeds = torch.randint(-(1 << 62), 1 << 62, (len(settings),), device=DEVICE)
    return SamplingTable(temperature.float(), top_k.int(), top_p.float(), min_p.float(), seeds)


@triton.jit
def _noise_kernel(seeds, positions, out, VOCAB: tl.constexpr):
    row, token = tl.program_id(0), tl.arange(0, VOCAB)
    first, second = noise_keys(tl.load(seeds + row), tl.load(positions + row))
    tl.store(out + row * VOCAB + token, noise_bits(first, second, token).to(tl.int64))


def test_noise_equals_the_reference_bit_for_bit():
    seeds = torch.tensor([0, 1, -1, (1 << 63) - 1, -(1 << 63), 1 << 32], device=DEVICE)
    positions = ints([0, 5, 131071, 1, 2, 3])
    out = torch.empty(6, 256, dtype=torch.int64, device=DEVICE)
    _noise_kernel[(6,)](seeds, positions, out, 256)
    assert np.array_equal(out.cpu(), noise.noise_bits(seeds.cpu().numpy(), positions.cpu().numpy(), 256))


@pytest.mark.parametrize(
    ("vocab", "dtype", "settings"),
    [
        (9001, torch.float32, FEW),
        (300, torch.float16, FEW),
        on_gpu(128256, torch.bfloat16, MANY),
        on_gpu(32001, torch.float16, MANY),
        on_gpu(49152, torch.float32, MANY),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_tokens_equal_the_reference(vocab, dtype, settings):
    torch.manual_seed(0)
    table, rows = make_table(settings), len(settings)
    for spread, shift in ((0.3, 0), (4, -30)):
        logits = randn(rows, vocab, dtype=dtype) * spread + shift
        logits[:, ::7] = -torch.inf
        slots, positions = torch.randperm(rows, device=DEVICE).int(), ints(range(100, 100 + rows))
        before = logits.clone()
        got = kernels().sample(logits, slots, positions, table)
        assert got.tolist() == ReferenceKernels().sample(logits, slots, positions, table).tolist()
        assert torch.equal(logits, before)


def test_greedy_takes_the_lowest_of_equals():
    logits = torch.zeros(1, 9001, device=DEVICE)
    logits[0, [4000, 4001, 9000]] = 1
    assert kernels().sample(logits, ints([0]), ints([0]), make_table(FEW)).tolist() == [[4000], [0]]


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_rows_with_no_finite_logit_give_a_token(value):
    logits, rows = (
        torch.full((len(FEW), 300), value, dtype=torch.float16, device=DEVICE),
        ints(range(len(FEW))),
    )
    tokens, nonfinite = kernels().sample(logits, rows, rows, make_table(FEW)).tolist()
    assert all(0 <= token < 300 for token in tokens) and all(nonfinite)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_logit_that_is_not_finite_flags_its_row_alone(value):
    logits, rows = torch.zeros(len(FEW), 9000, dtype=torch.float16, device=DEVICE), ints(range(len(FEW)))
    logits[::2, 8500] = value
    for backend in (kernels(), ReferenceKernels()):
        tokens, nonfinite = backend.sample(logits, rows, rows, make_table(FEW)).tolist()
        assert all(0 <= token < 9000 for token in tokens)
        assert nonfinite == [1 - row % 2 for row in range(len(FEW))]


def test_the_only_allowed_token_is_chosen():
    logits = torch.full((len(FEW), 300), -torch.inf, dtype=torch.float16, device=DEVICE)
    logits[:, 299], rows = -5, ints(range(len(FEW)))
    tokens, nonfinite = kernels().sample(logits, rows, rows, make_table(FEW)).tolist()
    assert tokens == [299] * len(FEW) and not any(nonfinite)

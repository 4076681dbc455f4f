"""What hybrid models need beside their recurrence: output gates, and MLPs and experts with ReLU²."""

import pytest
import torch

from pdserve.kernels.interface import Experts, GatedNorm, Linear
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.kernels.routing import Routing
from tests.kernels.cases import TOLERANCE, kernels, make_linear, make_norm, on_gpu, randn, worst_row_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("tokens", "groups", "group", "dtype"),
    [(3, 5, 24, FP32), (1, 9, 128, FP16), on_gpu(3000, 32, 128, BF16), on_gpu(70, 8, 1280, BF16)],
    ids=str,
)
def test_output_gates(tokens, groups, group, dtype):
    torch.manual_seed(0)
    width, backends = groups * group, (kernels(), ReferenceKernels())
    x, gate = randn(tokens, width, dtype=dtype), 2 * randn(tokens, width + 24, dtype=dtype)
    gate = gate[:, 16 : 16 + width]  # as it lies in a fused projection
    assert worst_row_error(*(each.sigmoid_gate(x, gate) for each in backends)) < TOLERANCE[dtype]
    for gate_first in (False, True):
        norm = GatedNorm(randn(width, dtype=dtype), 0.1, group, gate_first)
        assert worst_row_error(*(each.gated_norm(x, gate, norm) for each in backends)) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("hidden", "inner", "dtype", "fp8", "batches"),
    [
        (40, 24, FP16, False, (1, 17)),
        *(on_gpu(2688, 3712, BF16, fp8, (1, 7, 64, 3000)) for fp8 in (False, True)),
    ],
    ids=str,
)
def test_squared_relu(hidden, inner, dtype, fp8, batches):
    torch.manual_seed(0)
    norm, up = make_norm(hidden, dtype), make_linear(inner, hidden, dtype, fp8=fp8)
    ours, reference = kernels(), ReferenceKernels()
    for tokens in batches:
        x = randn(tokens, hidden, dtype=dtype)
        got, expected = (
            each.norm_gated_linear(x, norm, each.join_gate_up(None, up), "relu2")
            for each in (ours, reference)
        )
        assert worst_row_error(got, expected) < (0.1 if fp8 else 2 * TOLERANCE[dtype])
    x[0, 0] = torch.nan
    assert ours.norm_gated_linear(x[:1], norm, up, "relu2").isnan().all()


@pytest.mark.parametrize(
    ("tokens", "hidden", "latent", "width", "dtype"),
    [(5, 48, 32, 40, FP32), *(on_gpu(tokens, 4096, 1024, 2688, BF16) for tokens in (1, 100, 1000))],
    ids=str,
)
def test_squared_relu_experts_in_a_narrower_space(tokens, hidden, latent, width, dtype):
    torch.manual_seed(0)
    up, down = (
        Linear(randn(4, outputs, inputs, dtype=dtype) / inputs**0.5)
        for outputs, inputs in ((width, latent), (latent, width))
    )
    router = randn(6, hidden, dtype=dtype) / hidden**0.5
    experts = Experts(Routing(6, 3, normalise=True), router, None, range(2, 6), up, down, activation="relu2")
    x, router_input = randn(tokens, latent, dtype=dtype), randn(tokens, hidden, dtype=dtype)
    got, expected = torch.zeros_like(x), torch.zeros_like(x)
    kernels().experts_add(x, experts, got, router_input)
    ReferenceKernels().experts_add(x, experts, expected, router_input)
    assert worst_row_error(got, expected) < 2 * TOLERANCE[dtype]

import pytest
import torch

from pdserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.cases import TOLERANCE, kernels, make_linear, make_norm, on_gpu, randn, worst_row_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("hidden", "inner", "dtype", "bias", "fp8", "batches"),
    [
        (48, 21, FP32, True, False, (1, 3)),
        (40, 16, FP16, False, False, (1, 2)),
        on_gpu(4096, 14336, BF16, False, False, (1, 2, 16, 33, 50, 256, 3000)),
        on_gpu(1024, 3072, BF16, False, False, (1, 7, 64, 200, 8192)),
        on_gpu(576, 1536, FP16, True, False, (1, 5, 20, 130, 2500)),
        on_gpu(592, 1528, FP16, False, False, (1, 5, 20, 130, 2500)),
        on_gpu(576, 1531, FP32, True, False, (1, 5, 130)),
        on_gpu(4096, 14336, BF16, False, True, (1, 2, 33, 256, 3000)),
        on_gpu(896, 4864, FP16, True, True, (1, 5, 130)),
        on_gpu(896, 4864, BF16, True, True, (1, 5, 130)),
    ],
    ids=str,
)
def test_projections_match_the_reference(hidden, inner, dtype, bias, fp8, batches):
    torch.manual_seed(0)
    ours, reference, norm = kernels(), ReferenceKernels(), make_norm(hidden, dtype)
    gate, up = (make_linear(inner, hidden, dtype, bias, fp8) for _ in range(2))
    down = make_linear(hidden, inner, dtype, bias, fp8)
    # Rounding an activation to fp8 costs up to 1/16 of it, and a lone token is not rounded at all.
    tolerance = 0.06 if fp8 else TOLERANCE[dtype]
    for tokens in batches:
        x = 3 * randn(tokens, hidden, dtype=dtype)
        assert worst_row_error(ours.norm_linear(x, norm, up), reference.norm_linear(x, norm, up)) < tolerance
        gated = ours.norm_gated_linear(x, norm, ours.join_gate_up(gate, up))
        expected = reference.norm_gated_linear(x, norm, reference.join_gate_up(gate, up))
        assert worst_row_error(gated, expected) < tolerance
        for_down = ours.norm_gated_linear(x, norm, ours.join_gate_up(gate, up), "silu", down)
        assert (for_down.dtype == torch.float8_e4m3fn) == (fp8 and tokens > 1)
        for given, exact in (for_down, gated), (-gated, -gated):
            got = 0.3 * randn(tokens, hidden, dtype=dtype)
            expected = got.clone()
            ours.linear_add(given, down, got)
            reference.linear_add(exact, down, expected)
            assert worst_row_error(got, expected) < tolerance


@pytest.mark.parametrize(
    ("hidden", "inner", "dtype", "fp8", "batches"),
    [
        (40, 16, FP16, False, (1, 17)),
        on_gpu(2560, 10240, BF16, False, (1, 7, 20, 64, 3000)),
        on_gpu(2560, 10240, BF16, True, (1, 7, 300)),
    ],
    ids=str,
)
def test_gelu_after_a_float32_norm(hidden, inner, dtype, fp8, batches):
    torch.manual_seed(0)
    norm, pair = make_norm(hidden, FP32), [make_linear(inner, hidden, dtype, fp8=fp8) for _ in range(2)]
    backends = kernels(), ReferenceKernels()
    for tokens in batches:
        x = 3 * randn(tokens, hidden, dtype=dtype)
        got, expected = (
            each.norm_gated_linear(x, norm, each.join_gate_up(*pair), "gelu") for each in backends
        )
        assert worst_row_error(got, expected) < (0.06 if fp8 else TOLERANCE[dtype])

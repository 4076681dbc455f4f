"""Keeps torch's elementwise functions on the CPU at full precision."""

import torch

# The functions that torch computes with MKL and that a model, a sampler or a quantiser may call.
FUNCTIONS = (torch.cos, torch.sin, torch.exp, torch.log, torch.log2, torch.sqrt, torch.tanh, torch.erf)


def initialize_vector_math() -> None:
    """Make each function's first call on one element, so that it runs on a single thread.

    MKL chooses its kernel at the first call. If several threads make that call together, on an Intel CPU
    one may get a kernel that is 1e-4 off, and a rotary table would keep that error for good.
    See https://github.com/pytorch/pytorch/issues/188792.
    """
    for dtype in (torch.float32, torch.float64):
        for function in FUNCTIONS:
            function(torch.ones(1, dtype=dtype, device="cpu"))

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_configure(config):
    # The interpreter computes with numpy, which warns of the infinities and NaNs that masks rely on.
    config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")

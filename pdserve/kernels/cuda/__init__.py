"""The GPU backend: Triton kernels, with cuBLAS for matrix products and cuDNN for long prefill."""

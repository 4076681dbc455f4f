"""The GPU back end: Triton kernels, with cuBLAS for matrix products and cuDNN for long prefill."""

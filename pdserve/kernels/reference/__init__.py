"""Plain-torch operations: the base of the CPU backend, and the reference for the GPU kernels' tests."""

"""Plain-torch operations: the CPU path, and the truth that GPU kernels are tested against."""

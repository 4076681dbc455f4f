"""Plain-torch operations: the CPU path's base, and the truth that GPU kernels are tested against."""

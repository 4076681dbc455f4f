"""The model's operations: Triton for the GPU, each beside a plain-torch reference."""

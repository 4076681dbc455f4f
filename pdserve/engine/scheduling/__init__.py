"""What each step computes. No tensors, sockets or clocks."""

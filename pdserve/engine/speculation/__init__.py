"""Speculative decoding on the device. What to draft is decided in `engine/scheduling`."""

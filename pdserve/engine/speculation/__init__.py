"""Speculative decoding. `lookup`, `policy` and `scheduler` are pure; the rest runs on the device."""

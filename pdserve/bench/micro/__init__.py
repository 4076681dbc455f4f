"""Benchmarks of one part alone: the engine, speculation, kernels, the router and KV transfer."""

"""Benchmarks: the load generator with its workloads and reports, and micro-benchmarks of single parts."""

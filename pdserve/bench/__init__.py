"""Benchmarks, the load generator, the simulator and the planner."""

"""Runs the engine and its transfers on every rank of a worker."""

"""Timing an engine's steps, and fitting a profile to them."""

"""Modules that run in vLLM's Python, with this folder on its path. They must not import pdserve."""

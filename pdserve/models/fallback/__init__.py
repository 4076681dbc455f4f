"""Serves a decoder with Transformers' layers and our paged attention. No other folder imports it."""

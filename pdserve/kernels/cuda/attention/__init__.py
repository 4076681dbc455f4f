"""Paged attention: decode, prefill and multi-head latent attention."""

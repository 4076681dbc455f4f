"""Placement, each request's token log, and the HTTP app."""

"""Families with sparse latent attention, and their dense sibling."""

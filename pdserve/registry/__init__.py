"""The bootstrap registry: which workers exist, and where."""

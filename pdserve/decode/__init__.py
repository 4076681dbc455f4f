"""The receiving side of a hand-off (pure)."""

"""The sending side of a hand-off (pure)."""

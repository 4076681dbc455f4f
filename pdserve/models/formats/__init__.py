"""The formats in which checkpoints store quantised weights, and the settings that select them."""

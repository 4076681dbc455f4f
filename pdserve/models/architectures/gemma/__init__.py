"""Google's Gemma families. Each builds on Gemma 2."""

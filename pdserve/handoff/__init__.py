"""What the sending side of a hand-off (`prefill`) and the receiving side (`decode`) share."""

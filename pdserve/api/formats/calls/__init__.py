"""What the families share: one description of a call gives both its parser and its grammar."""

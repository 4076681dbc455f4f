"""What every part shares: messages, settings, addresses and hashes."""

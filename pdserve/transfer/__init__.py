"""Moving KV bytes between workers: the plan (pure) and the transports."""

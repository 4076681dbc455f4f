"""What routers and workers share for their metrics and probes."""

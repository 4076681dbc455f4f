"""Metrics, request logs, crash dumps and the live page, for routers and workers."""

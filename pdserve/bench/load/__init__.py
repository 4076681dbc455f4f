"""The load generator: replays a workload against an HTTP server."""

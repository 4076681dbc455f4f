"""Logging for the serving processes."""

import logging


def configure_logging(name: str) -> None:
    """Send our log to stderr, with `name` telling the processes of a cluster apart."""
    logging.basicConfig(format=f"%(asctime)s {name:<16} %(message)s", datefmt="%H:%M:%S", force=True)
    logging.getLogger("pdserve").setLevel(logging.INFO)

"""Keeping Python's garbage collector out of a measurement."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Collections pass over all that exists now, as in a worker: a full one would look like a stall."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # Triton reports what is still frozen at exit as a leak

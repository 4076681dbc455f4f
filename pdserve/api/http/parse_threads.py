"""The threads that parse and tokenise request bodies.

Bodies queue by size, so a short prompt never waits for a long one. Tokenising takes many times a text's size
in memory, so the larger the bodies, the fewer run at once.
"""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LANES = ((64 << 10, 4), (1 << 20, 2), (math.inf, 1))  # each lane's largest body in bytes, and its threads


class ParseThreads:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(sum(threads for _, threads in LANES), "planner")
        # Bodies wait for these and not in the pool's queue, which would keep a cancelled one in memory.
        self._lanes = [(largest, asyncio.Semaphore(threads)) for largest, threads in LANES]

    async def run(self, size: int, work: Callable[[], T], abandoned: threading.Event) -> T:
        """If the caller is cancelled, queued work is dropped, and `abandoned` is set for running work."""
        lane = next(lane for largest, lane in self._lanes if size <= largest)
        await lane.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)

        def ended(future: asyncio.Future[T]) -> None:
            lane.release()
            future.exception()  # it may have no caller left, and asyncio would log the error as unseen

        running.add_done_callback(ended)
        try:
            await asyncio.wait([running])  # unlike a plain await, this leaves it running when cancelled
            return running.result()
        except asyncio.CancelledError:
            abandoned.set()
            raise
        finally:
            del running  # an error's traceback refers to this frame, and that cycle would keep the body alive

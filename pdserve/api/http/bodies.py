"""Receives request bodies, and bounds the memory that all of them take until they have been planned."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.types import Receive

from pdserve.api.config import ApiConfig
from pdserve.common.errors import Refused


async def disconnection(receive: Receive) -> None:
    """Returns once the client has gone. Call it only after the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Received:
    """A request's body, and a way to interrupt the work on it."""

    def __init__(self, request: Request, scope: asyncio.Timeout) -> None:
        self.data = bytearray()
        self.stated_size = int(request.headers.get("content-length", 0))
        self.refusal: tuple[int, str] | None = None  # why it was interrupted
        self._receive = request.receive
        self._scope = scope
        self._watcher: asyncio.Task[None] | None = None

    def interrupt(self, status: int, message: str) -> None:
        if self.refusal is None:
            self.refusal = status, message
            self._scope.reschedule(0)

    def watch_client(self) -> None:
        """From now on, the work is interrupted if the client disconnects."""
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _watch(self) -> None:
        await disconnection(self._receive)
        self.interrupt(400, "The client disconnected.")


class Bodies:
    def __init__(self, config: ApiConfig) -> None:
        self._largest = config.max_request_bytes
        self._budget = max(config.max_buffered_bytes, config.max_request_bytes)
        self._sizes: dict[Received, int] = {}  # bytes, in order of arrival
        self._total = 0

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Received]:
        """Read the body. It counts against the budget until the block ends, or is interrupted by Refused."""
        scope = asyncio.timeout(None)
        received = Received(request, scope)
        try:
            async with scope:
                await self._read(request, received)
                yield received
        except TimeoutError:
            if received.refusal is None:
                raise
            raise Refused(*received.refusal) from None
        finally:
            received.stop_watching()
            self._total -= self._sizes.pop(received, 0)

    async def _read(self, request: Request, received: Received) -> None:
        self._check_size(received.stated_size)
        async for chunk in request.stream():
            self._check_size(len(received.data) + len(chunk))
            if received.refusal:
                raise Refused(*received.refusal)
            received.data += chunk
            self._sizes[received] = len(received.data)
            self._total += len(chunk)
            while self._total > self._budget:
                self._drop_one()

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            raise Refused(413, f"The body is larger than the limit of {self._largest} bytes.")

    def _drop_one(self) -> None:
        """Evict the newest of the largest bodies, so small requests pass and older large ones finish."""
        victim = max(
            reversed(self._sizes), key=lambda body: max(body.stated_size, len(body.data)).bit_length()
        )
        self._total -= self._sizes.pop(victim)
        victim.interrupt(503, "The server has too many large request bodies: try again shortly.")

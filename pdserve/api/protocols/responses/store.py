"""How a router's processes reach the one store, which is in the memory of the first.

The first process has a thread and a socket pair for each of the others, so one that freezes or dies blocks
nobody else. In every process the calls run on a thread, and the event loop only awaits them.
"""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal

from msgspec import msgpack

from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.api.protocols.responses.memory import StoredResponses
from pdserve.common.errors import Refused

CALL_SECONDS = 5.0
EXPIRE_SECONDS = 10.0

Operation = Literal["put", "body", "conversation", "items", "delete", "expire"]  # of `StoredResponses`


class ResponseStore:
    def __init__(self, config: ResponseStoreConfig, fd: int | None = None) -> None:
        """The first process has the responses. Each of the others is given an `fd` from its `share`."""
        self.config = config
        self._thread = ThreadPoolExecutor(1, "response-store")
        self._call: Callable[..., Any] = self._call_here if fd is None else self._call_first_process
        if fd is None:
            self._responses = StoredResponses(config)
        else:
            self._connection = Connection(fd)

    @property
    def is_enabled(self) -> bool:
        return self.config.response_store_bytes > 0

    async def call(self, operation: Operation, *arguments: object) -> Any:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await loop.run_in_executor(self._thread, self._call, operation, *arguments)
        except (TimeoutError, EOFError, OSError):
            message = "The router's first process, which stores responses, does not answer."
            raise Refused(503, message) from None

    async def keep_expiring(self) -> None:
        """Without it, an idle router would keep expired conversations in its memory."""
        while True:
            await asyncio.sleep(EXPIRE_SECONDS)
            with suppress(Refused):
                await self.call("expire")

    def share(self) -> socket.socket:
        """A socket for one other process. It is served until every copy of it is closed."""
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        threading.Thread(target=self._serve, args=[connection], name="response-store", daemon=True).start()
        return theirs

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                connection.send_bytes(
                    msgpack.encode(self._call_here(*msgpack.decode(connection.recv_bytes())))
                )

    def _call_here(self, operation: Operation, *arguments: object) -> Any:
        return getattr(self._responses, operation)(*arguments)

    def _call_first_process(self, *call: object) -> Any:
        self._connection.send_bytes(msgpack.encode(call))
        return msgpack.decode(self._connection.recv_bytes())


class TenantStore:
    """The store as one tenant sees it: the ids of other tenants' responses name nothing."""

    def __init__(self, store: ResponseStore, owned: Callable[[str], str]) -> None:
        self.config, self.is_enabled = store.config, store.is_enabled
        self._store, self._owned = store, owned

    async def call(self, operation: Operation, key: str, *arguments: object) -> Any:
        return await self._store.call(operation, self._owned(key), *arguments)

    async def items(self, places: Iterable[tuple[str, int]], most_bytes: int) -> Any:
        return await self._store.call("items", [(self._owned(key), at) for key, at in places], most_bytes)

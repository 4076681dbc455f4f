"""What changes for a router that is one of several processes on a port."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

import aiohttp
import msgspec

from pdserve.api.backend import Listener
from pdserve.common.errors import Refused
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Job
from pdserve.registry.directory import Directory
from pdserve.registry.embedded import REGISTER_PATH, SIGNATURE_HEADER
from pdserve.registry.fixed import DESCRIBE_PROOF
from pdserve.router.server.board import Board
from pdserve.router.server.service import Router
from pdserve.router.server.spec import RouterSpec

SIBLING_SECONDS = 2.0


class MemberRouter(Router):
    """Its queue limit, and its first readiness, are those of all the processes together."""

    def __init__(
        self, spec: RouterSpec, directory: Directory, clock: Callable[[], float], board: Board, index: int
    ) -> None:
        super().__init__(spec, directory, clock)
        self._board = board
        self._index = index
        self._limit = spec.routing.max_queued_requests

    @property
    def obstacle(self) -> str | None:
        opened = all(map(self._board.has_opened, range(self._board.count)))
        return super().obstacle or (None if opened else "the router's other processes are starting")

    def start(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        self.check_ready()
        # The places are claimed before they are counted, so that two processes cannot take the same ones.
        self._publish(len(jobs))
        try:
            total = self._board.waiting()
            if total > max(self._limit, len(jobs)):
                raise Refused(429, f"{total - len(jobs)} requests are already waiting: try again shortly.")
            super().start(jobs)
        finally:
            self._publish()

    def tick(self) -> None:
        super().tick()
        self._board.beat(self._index, super().obstacle is None)

    def _send(self) -> None:
        self._publish()  # before a client can hear of a token, and send its next request to a sibling
        super()._send()

    def _publish(self, claimed: int = 0) -> None:
        self._board.set_waiting(self._index, self.dispatcher.unanswered + claimed)


class Siblings:
    """HTTP calls to the other living processes, on their private ports."""

    def __init__(self, spec: RouterSpec, board: Board, index: int, ports: Sequence[int]) -> None:
        self._board = board
        self._ports = {other: port for other, port in enumerate(ports) if other != index}
        self._proof = {SIGNATURE_HEADER: spec.access.sign(DESCRIBE_PROOF)}
        key = spec.api.admin_api_key or spec.api.api_key
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=SIBLING_SECONDS),
            raise_for_status=True,
        )
        self._relays: set[asyncio.Future[list[bytes | BaseException]]] = set()

    async def get(self, path: str) -> list[bytes]:
        """Raises if one of them does not answer."""
        return await asyncio.gather(*(self._call("GET", url, {}, None) for url in self._urls(path)))

    async def workers(self) -> list[WorkerInfo]:
        """The workers known to those that answer."""
        calls = (self._call("GET", url, self._proof, None) for url in self._urls(REGISTER_PATH))
        bodies = [
            body for body in await asyncio.gather(*calls, return_exceptions=True) if isinstance(body, bytes)
        ]
        return [info for body in bodies for info in msgspec.json.decode(body, type=list[WorkerInfo])]

    def relay(self, path: str, headers: Mapping[str, str], body: bytes) -> None:
        """Post without waiting. What is relayed is repeated by its sender, so a failure needs no care."""
        posts = (self._call("POST", url, headers, body) for url in self._urls(path))
        self._relays.add(relay := asyncio.gather(*posts, return_exceptions=True))
        relay.add_done_callback(self._relays.discard)

    async def close(self) -> None:
        await self._session.close()

    def _urls(self, path: str) -> list[str]:
        return [f"http://127.0.0.1:{port}{path}" for i, port in self._ports.items() if self._board.beats(i)]

    async def _call(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
        try:
            async with self._session.request(method, url, headers=headers, data=body) as response:
                return await response.read()
        except aiohttp.ClientResponseError as error:  # its repr would show the request's key
            raise ConnectionError(f"HTTP {error.status}") from None

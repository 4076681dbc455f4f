"""Runs a reply's jobs for as long as its client is there, and sends what they produce.

A streamed token costs no task switch: the backend's listener formats the event and steps the server's
`send` coroutine itself, and that finishes at once unless the client has fallen behind. Only then does the
request's own task take over, with a bounded backlog.
"""

import asyncio
import logging
import types
from collections.abc import Coroutine, Generator
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pdserve.api.backend import Backend
from pdserve.api.config import ApiConfig
from pdserve.api.generation import Generation
from pdserve.api.reply import Reply
from pdserve.api.sample import Sample
from pdserve.common.errors import Refused

logger = logging.getLogger(__name__)

SERVER_SEND = "pdserve.send"  # the scope's key for `send` as the server gave it, under no middleware
INLINE_TOKENS = 2048  # larger bodies are written on a thread
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@types.coroutine
def _resume(coroutine: Coroutine[Any, Any, None], waiting_for: Any) -> Generator[Any, None, None]:
    """Await the rest of a coroutine whose first step ran outside any task."""
    try:
        while True:
            yield waiting_for
            waiting_for = coroutine.send(None)
    except StopIteration:
        return
    finally:
        coroutine.close()


class _EventWriter:
    def __init__(self, reply: Reply, send: Send, limit: int, wake: asyncio.Event) -> None:
        self._token_event = reply.token_event
        self._send: Any = send
        self._limit = limit
        self._wake = wake
        self._backlog: bytearray | None = bytearray()  # None while the client keeps up
        self._blocked: tuple[Coroutine[Any, Any, None], Any] | None = None
        self.overflowed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def write(self, sample: Sample, text: str) -> None:
        data = self._token_event(sample, text)
        if self._backlog is None:
            sending = self._send({"type": "http.response.body", "body": data, "more_body": True})
            try:
                self._blocked = sending, sending.send(None)
            except StopIteration:
                return
            self._backlog = bytearray()
            self._wake.set()
        elif len(self._backlog) <= self._limit:
            self._backlog += data
        elif not self.overflowed.done():
            self.overflowed.set_result(None)

    async def catch_up(self, timeout: float) -> None:
        if self._blocked is not None:
            blocked, self._blocked = self._blocked, None
            async with asyncio.timeout(timeout):
                await _resume(*blocked)
        while self._backlog:
            data, self._backlog = bytes(self._backlog), bytearray()
            async with asyncio.timeout(timeout):
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._backlog = None


class ReplyResponse(Response):
    def __init__(self, reply: Reply, backend: Backend, config: ApiConfig, with_timings: bool) -> None:
        super().__init__()
        self._reply = reply
        self._backend = backend
        self._config = config
        self._with_timings = with_timings
        self._wake = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, writer = self._reply, None
        if reply.streamed:
            writer = _EventWriter(
                reply, scope[SERVER_SEND], self._config.max_stream_backlog_bytes, self._wake
            )
        on_token = writer.write if writer else None
        generation = Generation(self._backend, reply.samples, self._with_timings, on_token, self._wake.set)
        generation.start()
        gone = asyncio.create_task(_disconnection(receive))
        sending = asyncio.create_task(
            self._stream(generation, writer, send) if writer else self._send_whole(generation, send)
        )
        endings = [sending, gone, writer.overflowed] if writer else [sending, gone]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            stalled = sending.done() and isinstance(sending.exception(), TimeoutError)
            if stalled or (writer and writer.overflowed.done()):
                logger.warning(
                    "Request %s: cut off, its client stopped reading", scope["state"]["request_id"]
                )
                generation.cancel()
                sending.cancel()
                if _abort_connection(scope[SERVER_SEND]):
                    await gone
            elif sending.done():
                sending.result()
        finally:
            generation.cancel()
            sending.cancel()
            gone.cancel()

    async def _stream(self, generation: Generation, writer: _EventWriter, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        patience = self._config.stream_stall_timeout
        while True:
            self._wake.clear()
            await writer.catch_up(patience)
            if writer.overflowed.done():
                return  # events were dropped, so this stream must not end as a whole one does
            if generation.is_over:
                break
            await self._wake.wait()
        failed = generation.failed
        last = self._reply.failure_event(*failed) if failed else self._reply.closing_events()
        async with asyncio.timeout(patience):
            await send({"type": "http.response.body", "body": last})

    async def _send_whole(self, generation: Generation, send: Send) -> None:
        await self._wake.wait()
        if generation.failed:
            _, failure = generation.failed
            raise Refused(failure.status, failure.message)
        size = sum(len(s.tokens) + len(s.report.logprobs or ()) for s in self._reply.samples)
        body = self._whole_body() if size <= INLINE_TOKENS else await asyncio.to_thread(self._whole_body)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _whole_body(self) -> bytes:
        return msgspec.json.encode(self._reply.whole())


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _abort_connection(server_send: Send) -> bool:
    """ASGI can only close a connection, which waits for ever to flush. Uvicorn's transport can drop it."""
    transport = getattr(getattr(server_send, "__self__", None), "transport", None)
    if transport is not None:
        transport.abort()
    return transport is not None

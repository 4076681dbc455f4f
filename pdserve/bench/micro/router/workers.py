"""Mock workers: at a fixed interval, every running request gets the next token of a fixed text.

One kind speaks pdserve's control protocol. The other speaks HTTP, as the workers behind sglang-router do.
"""

import asyncio
import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import cast

import httptools
import zmq

from pdserve.common.card import ModelCard
from pdserve.common.messages import (
    AttemptId,
    AttemptOutput,
    Cancel,
    Card,
    Export,
    Frame,
    GetCard,
    LinkState,
    Ping,
    Status,
    Submit,
)
from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import Role, WorkerInfo
from pdserve.common.stats import Counters, PageCounts
from pdserve.worker.sockets import ControlSockets

CAPACITY = 1 << 24  # pages and requests: more than any run needs


@dataclass(frozen=True)
class Script:
    card: ModelCard
    tokens: list[int]  # of every reply, over and over
    pieces: list[str]  # the text that each of them adds
    interval: float


class ControlWorker:
    def __init__(self, script: Script, role: Role, access: AccessConfig) -> None:
        self._script = script
        self.sockets = ControlSockets("127.0.0.1", 0, access)
        name, address = f"{role}-{secrets.token_hex(4)}", f"127.0.0.1:{self.sockets.port}"
        self.info = WorkerInfo(
            name, address, role, os.getpid(), "", {}, script.card.context_length, 64, CAPACITY, CAPACITY
        )
        self._running: dict[AttemptId, tuple[Submit, int]] = {}  # with the tokens generated so far

    def receive(self) -> None:
        for session, message in self.sockets.receive():
            match message:
                case Submit(handoff=Export(key=key)):
                    done = AttemptOutput(message.request, message.attempt, 0, [], None, "handed_off", key)
                    self.sockets.reply(session, Frame([done]))
                case Submit():
                    generated = len(message.tokens) - message.prompt_length
                    self._running[AttemptId(session, message.request, message.attempt)] = message, generated
                case Cancel():
                    self._running.pop(AttemptId(session, message.request, message.attempt), None)
                case GetCard():
                    self.sockets.reply(session, Card(self._script.card))
                case Ping():
                    links = {partner.id: LinkState("none") for partner in message.partners}
                    pages, running = PageCounts(CAPACITY, CAPACITY), len(self._running)
                    self.sockets.reply(session, Status(self.info.id, pages, Counters(), running, 0, 0, links))

    def step(self) -> None:
        frames, tokens = defaultdict(list), self._script.tokens
        for attempt, (submit, count) in list(self._running.items()):
            token = tokens[count % len(tokens)]
            output = AttemptOutput(attempt.request, attempt.attempt, submit.prompt_length + count, [token])
            frames[attempt.session].append(output)
            self._running[attempt] = submit, count + 1
            if count + 1 == submit.sampling.max_tokens:
                output.event = "length"
                del self._running[attempt]
        for session, outputs in frames.items():
            self.sockets.reply(session, Frame(outputs))


def serve_control(script: Script, access: AccessConfig, announce: Callable[[WorkerInfo], object]) -> None:
    """A prefill and a decode worker, until the process is ended."""
    poller = zmq.Poller()
    prefill, decode = ControlWorker(script, "prefill", access), ControlWorker(script, "decode", access)
    for worker in (prefill, decode):
        poller.register(worker.sockets.listener, zmq.POLLIN)
        announce(worker.info)
    due = time.monotonic()
    with closing(prefill.sockets), closing(decode.sockets):
        while True:
            poller.poll(max(0, round((due - time.monotonic()) * 1000)))
            prefill.receive()
            decode.receive()
            if (now := time.monotonic()) >= due:
                due = max(due + script.interval, now)
                prefill.step()
                decode.step()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class _HttpConnection(asyncio.Protocol):
    def __init__(self, script: Script, role: str, streams: dict[asyncio.Transport, int]) -> None:
        self._script = script
        self._role = role
        self._streams = streams
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._streams.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # the router's probe for gRPC
            self._transport.close()

    def on_message_complete(self) -> None:
        if self._parser.get_method() == b"GET":
            name = self._script.card.name
            facts = {"model_path": name, "served_model_name": name, "disaggregation_mode": self._role}
            self._begin(b"application/json", _chunk(json.dumps(facts).encode()) + _chunk(b""))
        elif self._role == "prefill":
            self._begin(b"text/event-stream", _chunk(b"data: [DONE]\n\n") + _chunk(b""))
        else:
            self._begin(b"text/event-stream", b"")
            self._streams[self._transport] = 0

    def _begin(self, kind: bytes, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n" % kind
        self._transport.write(head + body)


def _event(model: str, text: str) -> bytes:
    """The same fields, and so the same size, as pdserve's."""
    choice = {"index": 0, "logprobs": None, "finish_reason": None, "text": text}
    envelope = {"id": "cmpl-" + "0" * 24, "object": "text_completion", "created": int(time.time())}
    body = {**envelope, "model": model, "choices": [choice]}
    return _chunk(b"data: %b\n\n" % json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode())


async def serve_http(script: Script, prefill_port: int, decode_port: int) -> None:
    loop = asyncio.get_running_loop()
    streams: dict[asyncio.Transport, int] = {}
    events = [_event(script.card.name, piece) for piece in script.pieces]
    for role, port in (("prefill", prefill_port), ("decode", decode_port)):
        connection = partial(_HttpConnection, script, role, streams)
        await loop.create_server(connection, "127.0.0.1", port, backlog=4096)
    due = time.monotonic()
    while True:
        for transport, count in streams.items():
            if not transport.is_closing():
                transport.write(events[count % len(events)])
                streams[transport] = count + 1
        due = max(due + script.interval, time.monotonic())
        await asyncio.sleep(due - time.monotonic())

"""How many tokens a router streams for each second of its own CPU time."""

import asyncio
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import cast

import httptools
import psutil
import uvloop
from msgspec import Struct
from msgspec.structs import replace

from pdserve.api.vocabulary import Detokenizer, Vocabulary
from pdserve.bench.micro.router.workers import Script, serve_control, serve_http
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.address import listen
from pdserve.common.net.secret import AccessConfig
from pdserve.common.system.children import stop
from pdserve.models.loading.files import describe_model
from pdserve.registry.calls import CallFailed, call
from pdserve.registry.embedded import announce_over_http

START_SECONDS = 120.0
WARM_SECONDS = 1.0
TEXT = (
    ' The tide came in at four, and the "harbour" filled with small boats, each lower in the water than the '
    "last.\nA naïve count gave 1,204 crates of fish; the café on the quay took twelve. 潮が満ちた。"
)


class Measurement(Struct):
    router: str
    tokens: int
    seconds: float
    user_cpu_s: float
    system_cpu_s: float
    tokens_per_cpu_s: float
    tokens_per_s: float
    events_per_read: float  # above 1, something fell behind, and sending in bulk may have saved CPU


class RouterResult(Struct, kw_only=True):
    format: str = "pdserve.bench.router"
    version: int = 1
    clients: int
    interval_ms: float
    cores: int
    rounds: list[Measurement]


def make_script(model: str, interval: float) -> Script:
    card = describe_model(ModelConfig(model, served_model_name="bench", load_format="dummy")).card
    if card.tokenizer_json is None:
        raise UsageError(
            f"{model} has no tokenizer, and this benchmark detokenises: name another --tokenizer"
        )
    vocabulary = Vocabulary(card)
    tokens, text = vocabulary.encode(TEXT, False, card.context_length), Detokenizer(vocabulary, frozenset())
    pieces = [text.add(token) for token in tokens * 2][len(tokens) :]
    return Script(replace(card, context_length=1 << 24), tokens, pieces, interval)


class _Client(asyncio.Protocol):
    """Counts events without parsing them, so as to leave the cores to the router."""

    def __init__(self, keeps_text: bool) -> None:
        self.events = self.reads = 0
        self.received = bytearray()
        self.is_closed = False
        self._keeps_text = keeps_text

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        body = b'{"model": "bench", "prompt": "Go on.", "max_tokens": 1048576, "stream": true}'
        head = b"POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        cast(asyncio.Transport, transport).write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))

    def data_received(self, data: bytes) -> None:
        if self._keeps_text or not self.events:
            self.received += data
        self.events += data.count(b"\n\n")
        self.reads += 1

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True

    @property
    def has_failed(self) -> bool:
        return self.is_closed or bytes(self.received[9:12]) not in (b"", b"200")


class _Body(bytearray):
    on_body = bytearray.extend


def _check_text(name: str, script: Script, client: _Client) -> None:
    httptools.HttpResponseParser(body := _Body()).feed_data(client.received)
    texts = [json.loads(event[6:])["choices"][0]["text"] for event in body.split(b"\n\n")[:-1]]
    expected = [script.pieces[index % len(script.pieces)] for index in range(len(texts))]
    if "".join(texts).strip() != "".join(expected).strip():
        raise UsageError(f"{name} streamed the wrong text, so its figure would mean nothing")


def _cpu_seconds(pid: int) -> tuple[float, float]:
    root = psutil.Process(pid)
    times = [process.cpu_times() for process in (root, *root.children(recursive=True))]
    return sum(each.user for each in times), sum(each.system for each in times)


async def _load(name: str, script: Script, pid: int, port: int, count: int, seconds: float) -> Measurement:
    loop, clients = asyncio.get_running_loop(), list[_Client]()

    def read_counters() -> tuple[float, ...]:
        if failed := next((client for client in clients if client.has_failed), None):
            raise UsageError(f"{name} refused or dropped a stream: {bytes(failed.received[-300:])!r}")
        events, reads = sum(c.events for c in clients), sum(c.reads for c in clients)
        return time.monotonic(), events, reads, *_cpu_seconds(pid)

    with ExitStack() as stack:
        for index in range(count):
            transport, client = await loop.create_connection(partial(_Client, index == 0), "127.0.0.1", port)
            clients.append(client)
            stack.callback(transport.abort)
        deadline = time.monotonic() + START_SECONDS
        while not all(client.events for client in clients):
            if read_counters()[0] > deadline:
                raise UsageError(f"{name} did not start all {count} streams: try fewer --clients")
            await asyncio.sleep(0.1)
        await asyncio.sleep(WARM_SECONDS)
        before = read_counters()
        await asyncio.sleep(seconds)
        elapsed, events, reads, user, system = (b - a for a, b in zip(before, read_counters(), strict=True))
    _check_text(name, script, clients[0])
    if not (events and user + system):
        raise UsageError(f"{name} did too little to measure: raise --seconds or --clients")
    return Measurement(
        name, int(events), elapsed, user, system, events / (user + system), events / elapsed, events / reads
    )


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(listen("127.0.0.1", 0, "")).getsockname()[1] for _ in range(count)]


@contextmanager
def _workers(serve: Callable[[], None]) -> Iterator[None]:
    process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def _router(name: str, command: list[str], port: int, ready_path: str) -> Iterator[int]:
    """Starts a router, and gives its pid once it is ready."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PDSERVE_")}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(CallFailed):
                    call("GET", f"http://127.0.0.1:{port}", ready_path, {})
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise UsageError(f"{name} did not start: {log.read()[-500:].decode(errors='replace')}")
            yield process.pid
        finally:
            stop([process])


@contextmanager
def pdserve_router(script: Script, processes: int) -> Iterator[tuple[int, int]]:
    """The pid and the port of a router over workers that follow the script."""
    (port,) = _free_ports(1)
    command = [sys.executable, "-m", "pdserve", "router", f"--router-processes={processes}"]

    def serve() -> None:
        logging.disable(logging.WARNING)  # the router is not up yet
        url, access = f"http://127.0.0.1:{port}", AccessConfig()
        serve_control(script, access, lambda info: announce_over_http(url, info, access))

    with _workers(serve), _router("pdserve", command, port, "/health") as pid:
        yield pid, port


def measure_pdserve(script: Script, clients: int, seconds: float, processes: int) -> Measurement:
    with pdserve_router(script, processes) as (pid, port):
        return uvloop.run(_load("pdserve", script, pid, port, clients, seconds))


def sglang_version(python: str) -> str | None:
    """The version of sglang-router that this interpreter has, if any."""
    ask = "from importlib.metadata import version; print(version('sglang-router'))"
    try:
        return subprocess.run([python, "-c", ask], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def measure_sglang(script: Script, clients: int, seconds: float, python: str) -> Measurement:
    port, prefill, decode, metrics = _free_ports(4)
    name = f"sglang-router {sglang_version(python)}"
    command = [python, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--prefill", f"http://127.0.0.1:{prefill}", "--decode", f"http://127.0.0.1:{decode}"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics)]
    with (
        _workers(lambda: uvloop.run(serve_http(script, prefill, decode))),
        _router(name, command, port, "/readiness") as pid,
    ):
        return uvloop.run(_load(name, script, pid, port, clients, seconds))

"""The first rank's side of tensor parallelism: it starts the others, and tells them what to do."""

import dataclasses
import itertools
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pdserve.cache.host_tier import HostTier
from pdserve.common.config import EngineConfig, HostCacheConfig, ModelConfig
from pdserve.common.errors import ERROR_PREFIX
from pdserve.common.layout import Shard
from pdserve.common.peers import Endpoint
from pdserve.common.speculation import SpeculationConfig
from pdserve.engine.blueprint import choose_device
from pdserve.engine.engine import Engine
from pdserve.engine.execution.host_memory import HostPool, host_pages
from pdserve.engine.step import Step
from pdserve.models.files import describe_model
from pdserve.models.group import connect, open_store
from pdserve.models.prepare import prepare_weights
from pdserve.transfer.plan import Span
from pdserve.transfer.probe import Compare, ProbeBuffer, Store
from pdserve.transfer.sharded import (
    Done,
    Joint,
    OwnPort,
    RankPort,
    ShardedGate,
    ShardedNonces,
    ShardedTransport,
    rank_id,
)
from pdserve.transfer.transport import Transport, TransportContext, WriteResult
from pdserve.worker.rank_messages import (
    Answer,
    Channel,
    CloseGate,
    CopyPages,
    Failed,
    Forget,
    Listen,
    OpenGate,
    OpenHostPool,
    ProbeTask,
    Report,
    Send,
    Sent,
    Start,
)

log = logging.getLogger(__name__)


class Follower:
    """Another rank's process. If it dies, so does this one: no step can finish without it."""

    def __init__(self, start: Start) -> None:
        self.rank = start.rank
        self.endpoints: dict[str, Endpoint] = {}
        (control, their_control), (steps, their_steps) = socket.socketpair(), socket.socketpair()
        with their_control, their_steps:
            inherited = [their_control.fileno(), their_steps.fileno()]
            command = [sys.executable, "-m", "pdserve.worker.follower", *map(str, inherited)]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited)
        self._control: Channel[Report] = Channel(control.detach(), Report)
        self.steps: Channel[None] = Channel(steps.detach(), None)
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._writes: dict[int, Done] = {}
        self._numbers = itertools.count()
        self._stopping = False
        self._control.send(start)
        threading.Thread(target=self._read, name=f"rank-{self.rank}", daemon=True).start()

    def listen(self, backend: str, first: TransportContext) -> None:
        shared = {field.name: getattr(first, field.name) for field in dataclasses.fields(first)}
        del shared["regions"], shared["gate"]
        own = {
            "worker_id": rank_id(first.worker_id, self.rank),
            "port": first.port and first.port + self.rank,
        }
        self.endpoints = self._ask(Listen(backend, shared | own)).endpoints

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: list[Span], done: Done) -> None:
        number = next(self._numbers)
        self._writes[number] = done
        self._control.send(Send(number, peer_id, peer, ticket, spans))

    def forget(self, transport: str, peer_id: str) -> None:
        self._control.send(Forget(transport, peer_id))

    def open(self, ticket: int, pages: list[int]) -> None:
        self._ask(OpenGate(ticket, pages))

    def close(self, ticket: int) -> int:
        return self._ask(CloseGate(ticket)).landed

    def probe(self, task: Store | Compare, done: Done) -> None:
        number = next(self._numbers)
        self._writes[number] = done
        self._control.send(ProbeTask(number, task))

    def open_host_pool(self, pages: int) -> None:
        self._ask(OpenHostPool(pages))

    def copy(self, to_host: bool, pairs: list[tuple[int, int]], done: Done) -> None:
        number = next(self._numbers)
        self._writes[number] = done
        self._control.send(CopyPages(number, to_host, pairs))

    def stop(self) -> None:
        self._stopping = True
        self._process.kill()
        self._process.wait()

    def _ask(self, command: Listen | OpenHostPool | OpenGate | CloseGate) -> Answer:
        self._control.send(command)
        return self._answers.get()

    def _read(self) -> None:
        reason = "its process has ended"
        with suppress(EOFError, OSError):
            while not isinstance(report := self._control.receive(), Failed):
                if isinstance(report, Sent):
                    take = self._writes.pop if report.result.settled else self._writes.__getitem__
                    take(report.number)(report.result)
                else:
                    self._answers.put(report)
            reason = " ".join(report.reason.split())
        if not self._stopping:
            print(f"{ERROR_PREFIX}rank {self.rank} has failed: {reason}", file=sys.stderr, flush=True)
            os._exit(1)


class Ranks:
    """An engine on `tp_size` processes, of which this is the first. Make it on the main thread."""

    def __init__(self, model: ModelConfig, config: EngineConfig, speculation: SpeculationConfig) -> None:
        self._followers: list[Follower] = []
        self._copied_at = {True: 0.0, False: 0.0}  # to the host, and from it
        if config.tp_size == 1:
            self.engine = Engine(model, config, None, speculation)
            return
        # Whatever every rank would object to is said once, before any is started.
        on_gpu = choose_device(config).type == "cuda"
        placed = dataclasses.replace(config, device="cuda" if on_gpu else "cpu")
        prepare_weights(model, describe_model(model), [placed], speculation)
        backend = "nccl" if on_gpu and config.gpu_id_step else "gloo"
        threads = config.cpu_threads or max(1, len(os.sched_getaffinity(0)) // config.tp_size)
        config = dataclasses.replace(config, cpu_threads=threads)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = open_store(port, listener.detach())
        self._followers = [
            Follower(Start(rank, port, backend, model, config, speculation))
            for rank in range(1, config.tp_size)
        ]
        try:
            self.engine = Engine(
                model, config, connect(store, Shard(0, config.tp_size), backend), speculation
            )
        except BaseException:
            self.close()
            raise
        self.engine.runner.on_launch = self._share

    def join(
        self, backend: str, context: TransportContext, ours: dict[str, Transport], probes: ProbeBuffer
    ) -> tuple[dict[str, Transport], ShardedGate]:
        """Open the other ranks' transports like `ours`. Returns those that all have, and the gate of all."""
        for follower in self._followers:
            follower.listen(backend, context)
        ports: list[RankPort] = [OwnPort(ours, context.gate, probes), *self._followers]
        names = [name for name in ours if all(name in port.endpoints for port in ports)]
        layouts = self.engine.layouts
        self.nonces = ShardedNonces(ports, layouts)
        return {name: ShardedTransport(name, ports, layouts) for name in names}, ShardedGate(ports, layouts)

    def open_host_tier(self, config: HostCacheConfig) -> None:
        """After `join`. Each rank keeps its own share of a page."""
        engine, scheduler = self.engine, self.engine.scheduler
        pages = host_pages(config, engine.runner.pools, 1 + len(self._followers))
        log.info("host cache of %d tokens", pages * scheduler.config.page_size)
        self._host = engine.launcher.submit(
            HostPool, engine.runner.pools, pages, engine.enter_thread
        ).result()
        for follower in self._followers:
            follower.open_host_pool(pages)
        scheduler.prefix.host = HostTier(pages, scheduler.pool, scheduler.counters)

    def copy(
        self, to_host: bool, pairs: list[tuple[int, int]], done: Callable[[str | None, float], None]
    ) -> None:
        """Between the device and the host tier. On another thread, `done` gets any error, and the seconds."""
        asked = time.monotonic()

        def finished(result: WriteResult) -> None:
            began = max(asked, self._copied_at[to_host])  # copies take turns
            self._copied_at[to_host] = time.monotonic()
            done(result.error, self._copied_at[to_host] - began)

        joint = Joint(1 + len(self._followers), finished)
        self._host.copy(to_host, pairs, lambda error: joint.report(0, WriteResult(error)))
        for follower in self._followers:
            follower.copy(to_host, pairs, partial(joint.report, follower.rank))

    def close(self) -> None:
        for follower in self._followers:
            follower.stop()

    def _share(self, step: Step) -> None:
        theirs = dataclasses.replace(step, starts=[], layer_groups=1)  # the first rank samples and reports
        for follower in self._followers:
            follower.steps.send(theirs)

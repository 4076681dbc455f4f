"""What a leader asks of each of its ranks, itself included. A command is a message that knows how to run."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from msgspec import Struct

from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import Region
from pdserve.common.updates import RankTask, TaskReport
from pdserve.storage.tasks import StorageTask, StorageTasks
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.gate import Gate
from pdserve.transfer.plan import Span
from pdserve.transfer.probe import Compare, ProbeBuffer, Store
from pdserve.transfer.transport import Transport, TransportContext, WriteResult


class RankReply(Struct, omit_defaults=True):
    error: str | None = None
    is_last: bool = True  # if not, another may follow: a write has yet to drain, or pages to be stored
    received_bytes: int = 0  # bytes, from CloseGate
    endpoints: dict[str, Endpoint] = {}  # from Listen
    digest: bytes = b""  # from LoadAdapter
    report: TaskReport | None = None  # from RunTask
    entries: list[bool] = []  # from UseStorage


Done = Callable[[RankReply], None]


class Rank(Protocol):
    def call(self, command: "Command", done: Done) -> None:
        """Start a command. They start in the order of the calls, and `done` may be called on any thread."""


class HostCopier(Protocol):
    def copy(
        self, to_host: bool, pairs: list[tuple[int, int]], done: Callable[[str | None], None]
    ) -> None: ...


class AdapterMemory(Protocol):
    def start_load(self, path: str) -> Future[bytes]: ...

    def start_drop(self, digest: bytes) -> None: ...


class LocalRank:
    """The memory and the transports of the rank in this process."""

    def __init__(
        self,
        pools: Mapping[str, Region],
        host_pool: HostCopier | None,
        own: Mapping[str, Any] | None = None,
        adapters: AdapterMemory | None = None,
        start_task: Callable[[RankTask], Future[TaskReport]] | None = None,
    ) -> None:
        """`own` has this rank's port and addresses, where they are not those that `Listen` gives."""
        self.own_settings = dict(own or {})
        self.adapters, self.start_task = adapters, start_task
        self.host_pool, self.probes = host_pool, ProbeBuffer(pools)
        self.gate = Gate({name: region.page_bytes for name, region in self.probes.regions.items()})
        self.transports: dict[str, Transport] = {}
        self.storage: StorageTasks | None = None

    def call(self, command: "Command", done: Done) -> None:
        command.run(self, done)

    def close(self) -> None:
        transports, self.transports = self.transports, {}
        for transport in reversed(transports.values()):
            transport.close()


class Listen(Struct, tag=True):
    backend: str
    settings: dict[str, Any]  # the fields of a TransportContext, without the rank's memory and gate

    def run(self, rank: LocalRank, done: Done) -> None:
        settings = self.settings | rank.own_settings
        context = TransportContext(regions=rank.probes.regions, gate=rank.gate, **settings)
        rank.transports = open_transports(self.backend, context)
        rank.storage = rank.storage or StorageTasks(context)  # it listens again after a release of memory
        done(RankReply(endpoints={name: transport.endpoint for name, transport in rank.transports.items()}))


class Send(Struct, tag=True):
    peer_id: str
    peer: Endpoint
    ticket: int
    spans: list[Span]

    def run(self, rank: LocalRank, done: Done) -> None:
        def written(result: WriteResult) -> None:
            done(RankReply(result.error, result.drained))

        rank.transports[self.peer.transport].write(self.peer_id, self.peer, self.ticket, self.spans, written)


class Disconnect(Struct, tag=True):
    peer_ids: list[str]

    def run(self, rank: LocalRank, done: Done) -> None:
        for transport in rank.transports.values():
            for peer_id in self.peer_ids:
                transport.forget(peer_id)
        done(RankReply())


class OpenGate(Struct, tag=True):
    ticket: int
    pages: list[int]

    def run(self, rank: LocalRank, done: Done) -> None:
        rank.gate.open(self.ticket, self.pages)
        done(RankReply())


class CloseGate(Struct, tag=True):
    ticket: int

    def run(self, rank: LocalRank, done: Done) -> None:
        def close() -> None:
            done(RankReply(received_bytes=rank.gate.close(self.ticket)))

        if rank.gate.refuse_copies(self.ticket):
            threading.Thread(target=close, name="gate", daemon=True).start()
        else:
            close()


class UseProbeBuffer(Struct, tag=True):
    task: Store | Compare

    def run(self, rank: LocalRank, done: Done) -> None:
        rank.probes.run(self.task, lambda result: done(RankReply(result.error)))


class CopyPages(Struct, tag=True):
    to_host: bool
    pairs: list[tuple[int, int]]

    def run(self, rank: LocalRank, done: Done) -> None:
        assert rank.host_pool
        rank.host_pool.copy(self.to_host, self.pairs, lambda error: done(RankReply(error)))


class LoadAdapter(Struct, tag=True):
    path: str

    def run(self, rank: LocalRank, done: Done) -> None:
        def loaded(result: Future[bytes]) -> None:
            error = result.exception()
            done(RankReply(str(error) or repr(error)) if error else RankReply(digest=result.result()))

        assert rank.adapters
        rank.adapters.start_load(self.path).add_done_callback(loaded)


class DropAdapter(Struct, tag=True):
    digest: bytes

    def run(self, rank: LocalRank, done: Done) -> None:
        assert rank.adapters
        rank.adapters.start_drop(self.digest)
        done(RankReply())


class RunTask(Struct, tag=True):
    task: RankTask

    def run(self, rank: LocalRank, done: Done) -> None:
        assert rank.start_task
        rank.start_task(self.task).add_done_callback(lambda task: done(RankReply(report=task.result())))


class CloseTransports(Struct, tag=True):
    def run(self, rank: LocalRank, done: Done) -> None:
        rank.close()
        done(RankReply())


class UseStorage(Struct, tag=True):
    task: StorageTask

    def run(self, rank: LocalRank, done: Done) -> None:
        assert rank.storage
        rank.storage.run(
            self.task, lambda entries, error, is_last: done(RankReply(error, is_last, entries=entries))
        )


Command = (
    Listen
    | Send
    | Disconnect
    | OpenGate
    | CloseGate
    | UseProbeBuffer
    | CopyPages
    | LoadAdapter
    | DropAdapter
    | RunTask
    | CloseTransports
    | UseStorage
)

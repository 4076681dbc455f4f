"""One transport and one gate that stand for those of every rank.

The hand-off sees unsharded pages. Here each write fans out, so that every rank sends straight
to the ranks that need its heads, and it is done only when every pair of ranks is.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from pdserve.common.layout import KVLayout, Shard
from pdserve.common.peers import Endpoint
from pdserve.handoff.outbox import NonceJob
from pdserve.transfer.gate import Gate
from pdserve.transfer.plan import Span, plan_ranks
from pdserve.transfer.probe import NONCE_BYTES, PROBE_REGION, Compare, ProbeBuffer, Store, derive_nonce
from pdserve.transfer.transport import Transport, WriteResult

Done = Callable[[WriteResult], None]


def rank_id(worker_id: str, rank: int) -> str:
    return f"{worker_id}/{rank}" if rank else worker_id


class RankPort(Protocol):
    """One rank's transports and gate, in this process or in another."""

    endpoints: dict[str, Endpoint]

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: list[Span], done: Done) -> None: ...

    def forget(self, transport: str, peer_id: str) -> None: ...

    def open(self, ticket: int, pages: list[int]) -> None: ...

    def close(self, ticket: int) -> int: ...

    def probe(self, task: Store | Compare, done: Done) -> None: ...


class OwnPort:
    def __init__(self, transports: dict[str, Transport], gate: Gate, probes: ProbeBuffer) -> None:
        self.endpoints = {name: transport.endpoint for name, transport in transports.items()}
        self._transports, self._gate, self._probes = transports, gate, probes

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: list[Span], done: Done) -> None:
        self._transports[peer.transport].write(peer_id, peer, ticket, spans, done)

    def forget(self, transport: str, peer_id: str) -> None:
        self._transports[transport].forget(peer_id)

    def open(self, ticket: int, pages: list[int]) -> None:
        self._gate.open(ticket, pages)

    def close(self, ticket: int) -> int:
        return self._gate.close(ticket)

    def probe(self, task: Store | Compare, done: Done) -> None:
        self._probes.run(task, done)


class ShardedGate:
    def __init__(self, ports: Sequence[RankPort], layouts: Mapping[str, KVLayout]) -> None:
        self._ports = ports
        self._whole = sum(layout.page_bytes for layout in layouts.values())
        self._share = sum(layout.of(Shard(0, len(ports))).page_bytes for layout in layouts.values())

    def open(self, ticket: int, pages: Iterable[int]) -> None:
        pages = list(pages)
        for port in self._ports:
            port.open(ticket, pages)

    def close(self, ticket: int) -> int:
        """The bytes of unsharded pages that have landed: none, unless every rank has as many."""
        landed = {port.close(ticket) for port in self._ports}
        return landed.pop() * self._whole // self._share if len(landed) == 1 else 0


class Joint:
    """Reports once every part has, and again if that was unsettled and every part has since settled."""

    def __init__(self, parts: int, done: Done) -> None:
        self._unreported, self._unsettled = set(range(parts)), set(range(parts))
        self._done = done
        self._error: str | None = None
        self._lock = threading.Lock()

    def report(self, part: int, result: WriteResult) -> None:
        with self._lock:
            was_open = bool(self._unreported)
            self._unreported.discard(part)
            self._error = self._error or result.error
            if result.settled:
                self._unsettled.discard(part)
            if not self._unreported and (was_open or not self._unsettled):
                self._done(WriteResult(self._error, settled=not self._unsettled))


def _exchange_kv(layouts: Mapping[str, KVLayout], sender: Shard, receiver: Shard) -> bool:
    """Only these pairs of ranks are probed: the others may have no path between them, and need none."""
    return any(
        plan_ranks(layout, sender, receiver, [Span(name, 0, 0, layout.page_bytes)])
        for name, layout in layouts.items()
    )


class ShardedNonces:
    def __init__(self, ports: Sequence[RankPort], layouts: Mapping[str, KVLayout]) -> None:
        self._ports, self._layouts = ports, layouts

    def run(self, job: NonceJob, done: Callable[[str | None], None]) -> None:
        """Returns at once. Another thread calls `done` with the first error of any rank."""
        joint = Joint(len(self._ports), lambda result: done(result.error))
        for rank, port in enumerate(self._ports):
            port.probe(self._task(job, Shard(rank, len(self._ports))), partial(joint.report, rank))

    def _task(self, job: NonceJob, ours: Shard) -> Store | Compare:
        if job.sender_ranks is None:
            return Store(job.offset, derive_nonce(job.nonce, ours.rank))
        expected = {
            rank: derive_nonce(job.nonce, rank)
            for rank in range(job.sender_ranks)
            if _exchange_kv(self._layouts, Shard(rank, job.sender_ranks), ours)
        }
        return Compare(job.offset, expected, ours.rank)


class ShardedTransport:
    def __init__(self, name: str, ports: Sequence[RankPort], layouts: Mapping[str, KVLayout]) -> None:
        self._name, self._ports, self._layouts = name, ports, layouts
        each = [port.endpoints[name] for port in ports]
        self.endpoint = replace(each[0], details=msgspec.msgpack.encode(each))
        self._peer_sizes: dict[str, int] = {}

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: Sequence[Span], done: Done) -> None:
        try:
            receivers = msgspec.msgpack.decode(peer.details, type=list[Endpoint])
        except msgspec.DecodeError:
            receivers = []
        self._peer_sizes[peer_id] = len(receivers)
        parts = [
            (port, rank, endpoint, planned)
            for ours, port in enumerate(self._ports)
            for rank, endpoint in enumerate(receivers)
            if (planned := self._plan(Shard(ours, len(self._ports)), Shard(rank, len(receivers)), spans))
        ]
        if not parts:
            return done(WriteResult(f"{peer_id} has no usable {self._name} endpoint"))
        joint = Joint(len(parts), done)
        for number, (port, rank, endpoint, planned) in enumerate(parts):
            port.write(rank_id(peer_id, rank), endpoint, ticket, planned, partial(joint.report, number))

    def _plan(self, sender: Shard, receiver: Shard, spans: Sequence[Span]) -> list[Span]:
        planned: list[Span] = []
        for region, group in itertools.groupby(spans, lambda span: span.region):
            if region != PROBE_REGION:
                planned += plan_ranks(self._layouts[region], sender, receiver, list(group))
            elif _exchange_kv(self._layouts, sender, receiver):
                planned += [span._replace(target=span.target + sender.rank * NONCE_BYTES) for span in group]
        return planned

    def forget(self, peer_id: str) -> None:
        for rank in range(self._peer_sizes.pop(peer_id, 1)):
            for port in self._ports:
                port.forget(self._name, rank_id(peer_id, rank))

    def close(self) -> None:
        """Each rank closes its own."""

"""Moves KV on all ranks of a worker as if they were one.

The hand-off sees unsharded pages. Here each write fans out, so that every rank sends straight to the ranks
that need its layers and heads. It is done only when every pair of ranks is. After `listen`, no call waits.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from pdserve.cache.host_tier import HostCopy
from pdserve.common.layout import PoolLayout, Shard
from pdserve.common.peers import Endpoint, Stages, WorkerRef
from pdserve.handoff.outbox import NonceJob, Write
from pdserve.transfer.plan import Span, have_traffic, plan_ranks
from pdserve.transfer.probe import NONCE_BYTES, Compare, Store, derive_nonce
from pdserve.worker.executor.commands import (
    CloseGate,
    Command,
    CopyPages,
    Disconnect,
    Listen,
    OpenGate,
    Rank,
    RankReply,
    Send,
    UseProbeBuffer,
)


def rank_id(worker_id: str, rank: int) -> str:
    return f"{worker_id}/{rank}" if rank else worker_id


def gather(calls: list[tuple[Rank, Command]], done: Callable[[list[RankReply]], None]) -> None:
    """Call `done` once all have replied, and again when those that were in flight have drained."""
    replies: dict[int, RankReply] = {}
    lock = threading.Lock()

    def collect(index: int, reply: RankReply) -> None:
        with lock:
            is_first, replies[index] = index not in replies, reply
            if len(replies) == len(calls) and (is_first or all(each.is_last for each in replies.values())):
                done([replies[each] for each in range(len(calls))])

    for index, (rank, command) in enumerate(calls):
        rank.call(command, partial(collect, index))


def _first_error(replies: list[RankReply]) -> str | None:
    return next((reply.error for reply in replies if reply.error), None)


class Transfers:
    def __init__(
        self,
        ranks: Sequence[Rank],
        layouts: Mapping[str, PoolLayout],
        post: Callable[..., None],
        stages: int = 1,
    ) -> None:
        """`post(call, *arguments)` has the worker's loop make a call. Every outcome is reported that way."""
        self._ranks, self._layouts, self._post = ranks, layouts, post
        self._shards = Shard.all(len(ranks), stages)
        self._stages = stages
        self._peer_sizes: dict[str, int] = {}
        self._last_copy_ended: dict[str, float] = {}  # by direction

    @property
    def ranks(self) -> Sequence[Rank]:
        return self._ranks

    @property
    def shards(self) -> Sequence[Shard]:
        return self._shards

    def listen(self, backend: str, worker_id: str, port: int, **settings: Any) -> tuple[Endpoint, ...]:
        """Open every rank's transports, and wait. Returns an endpoint for each that all of them have."""
        opened = []
        for number, rank in enumerate(self._ranks):
            own = {"worker_id": rank_id(worker_id, number), "port": port}
            reply = Future[RankReply]()
            rank.call(Listen(backend, settings | own), reply.set_result)
            opened.append(reply.result().endpoints)
        return tuple(
            replace(first, details=msgspec.msgpack.encode((self._stages, [each[name] for each in opened])))
            for name, first in opened[0].items()
            if all(name in each for each in opened)
        )

    def write(self, write: Write) -> None:
        peer_id, peer = write.route.peer.id, write.route.endpoint
        try:
            stages, receivers = msgspec.msgpack.decode(peer.details, type=tuple[Stages, list[Endpoint]])
        except msgspec.DecodeError:
            stages, receivers = 1, []
        self._peer_sizes[peer_id] = len(receivers)
        calls: list[tuple[Rank, Command]] = [
            (rank, Send(rank_id(peer_id, theirs), receivers[theirs], write.ticket, spans))
            for theirs, shard in enumerate(Shard.all(len(receivers), stages))
            for ours, rank in enumerate(self._ranks)
            if (spans := self._plan(ours, shard, write))
        ]
        if not calls:
            return self._post(write.report, f"{peer_id} has no usable {peer.transport} endpoint", True)
        gather(
            calls,
            lambda replies: self._post(write.report, _first_error(replies), all(r.is_last for r in replies)),
        )

    def disconnect(self, peer: WorkerRef) -> None:
        ids = [rank_id(peer.id, rank) for rank in range(self._peer_sizes.pop(peer.id, 1))]
        self._on_all(Disconnect(ids), lambda replies: None)

    def open(self, ticket: int, pages: list[int], done: Callable[[], None]) -> None:
        done = self._on_this_thread(done)
        self._on_all(OpenGate(ticket, pages), lambda replies: done())

    def close(self, ticket: int, done: Callable[[int], None]) -> None:
        done = self._on_this_thread(done)

        def closed(replies: list[RankReply]) -> None:
            size = self._shards[0].size  # over all stages, each tensor-parallel rank's share is equally large
            counts = {sum(reply.received_bytes for reply in replies[rank::size]) for rank in range(size)}
            done(counts.pop() if len(counts) == 1 else 0)

        self._on_all(CloseGate(ticket), closed)

    def run_nonce_job(self, job: NonceJob) -> None:
        tasks = [UseProbeBuffer(self._nonce_task(job, number)) for number in range(len(self._ranks))]
        calls: list[tuple[Rank, Command]] = [*zip(self._ranks, tasks, strict=True)]
        gather(calls, lambda replies: self._post(job.report, _first_error(replies)))

    def copy(self, copy: HostCopy) -> None:
        asked, direction = time.monotonic(), "save" if copy.to_host else "load"

        def copied(error: str | None, ended: float) -> None:
            if error:  # as after a failed step, the device's state is unknown
                raise RuntimeError(f"copying pages of the host cache failed: {error}")
            began = max(asked, self._last_copy_ended.get(direction, 0))  # copies run in order
            self._last_copy_ended[direction] = ended
            copy.report(max(0.0, ended - began))

        command = CopyPages(copy.to_host, copy.pairs)
        self._on_all(command, lambda replies: self._post(copied, _first_error(replies), time.monotonic()))

    def _on_all(self, command: Command, done: Callable[[list[RankReply]], None]) -> None:
        gather([(rank, command) for rank in self._ranks], done)

    def _on_this_thread(self, done: Callable[..., None]) -> Callable[..., None]:
        """A lone rank's gate usually answers within the call, which then saves a turn of the loop."""
        loop = threading.get_ident()
        return lambda *given: done(*given) if threading.get_ident() == loop else self._post(done, *given)

    def _plan(self, number: int, receiver: Shard, write: Write) -> list[Span]:
        sender = self._shards[number]
        spans = [
            span
            for move in write.moves
            for span in plan_ranks(self._layouts[move.region], sender, receiver, move)
        ]
        if write.nonce and self._exchange_kv(sender, receiver):
            spans.append(write.nonce._replace(target=write.nonce.target + number * NONCE_BYTES))
        return spans

    def _nonce_task(self, job: NonceJob, ours: int) -> Store | Compare:
        if job.sender_ranks is None:
            return Store(job.offset, derive_nonce(job.nonce, ours))
        theirs = enumerate(Shard.all(job.sender_ranks, job.sender_stages))
        senders = [number for number, shard in theirs if self._exchange_kv(shard, self._shards[ours])]
        return Compare(job.offset, {rank: derive_nonce(job.nonce, rank) for rank in senders}, ours)

    def _exchange_kv(self, sender: Shard, receiver: Shard) -> bool:
        """Only these pairs of ranks are probed: the others may have no path between them, and need none."""
        return any(have_traffic(layout, sender, receiver) for layout in self._layouts.values())

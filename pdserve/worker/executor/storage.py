"""The storage tier on all ranks of a worker, as if they were one. Each moves its own share of an entry."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future

from pdserve.cache.exchange import HeldEntries
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.errors import UsageError
from pdserve.common.hashing import CacheEntry
from pdserve.common.layout import PoolLayout
from pdserve.storage.format import plan_entries
from pdserve.storage.tasks import FindEntries, OpenStore, ReadEntries, StorageTask, WriteEntries
from pdserve.worker.executor.commands import RankReply, UseStorage
from pdserve.worker.executor.transfers import Transfers, gather


class WorkerStorage:
    batch_pages = 8  # each rank has a buffer and a thread for each

    def __init__(
        self,
        name: str,
        config: HostCacheConfig,
        transfers: Transfers,
        layouts: Mapping[str, PoolLayout],
        post: Callable[..., None],
    ) -> None:
        """Call after `transfers.listen`. It waits until every rank has opened the store."""
        self.name, self._ranks, self._post = name, transfers.ranks, post
        self.capacity = config.storage_capacity
        for rank, plans in zip(self._ranks, plan_entries(layouts, transfers.shards), strict=True):
            opening = Future[RankReply]()
            rank.call(UseStorage(OpenStore(config, name, plans, self.batch_pages)), opening.set_result)
            if error := opening.result().error:
                raise UsageError(error)

    def find(
        self, entries: list[CacheEntry], until_gap: bool, done: Callable[[list[bool], str | None], None]
    ) -> None:
        command = UseStorage(FindEntries(entries, until_gap))
        self._ranks[0].call(command, lambda reply: self._post(done, reply.entries, reply.error))

    def read(self, ticket: int, held: HeldEntries, done: Callable[[int, str | None], None]) -> None:
        def answered(replies: list[RankReply], error: str | None) -> None:
            self._post(done, min([*reply.entries, False].index(False) for reply in replies), error)

        self._on_all(ReadEntries(ticket, held.entries, held.pages), answered)

    def write(
        self, held: HeldEntries, copied: Callable[[], None], done: Callable[[str | None], None]
    ) -> None:
        def answered(replies: list[RankReply], error: str | None) -> None:
            if all(reply.is_last for reply in replies):
                self._post(done, error)
            else:
                self._post(copied)

        self._on_all(WriteEntries(held.entries, held.pages), answered)

    def _on_all(self, task: StorageTask, done: Callable[[list[RankReply], str | None], None]) -> None:
        gather(
            [(rank, UseStorage(task)) for rank in self._ranks],
            lambda replies: done(replies, next((reply.error for reply in replies if reply.error), None)),
        )

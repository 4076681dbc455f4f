"""The prefix cache as peers and storage see it: entries that can be lent out and taken in.

An *entry* is one cache group's page, or one whole snapshot of recurrent state. Its page hash says all that it
contains, so any set of entries is safe to take in, from anywhere and in any order.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pdserve.cache.events import Key, KVEvents
from pdserve.cache.group import CacheGroup
from pdserve.cache.host_tier import HostTier
from pdserve.cache.lookup import PrefixLookup
from pdserve.cache.pool import PagePool
from pdserve.cache.state import StateCache
from pdserve.common.hashing import PAGE_HASH_BYTES, CacheEntry

LENT_SHARE = 0.25  # of the pool: a stalled reader must not take the running requests' room to grow


@dataclass(eq=False)
class HeldEntries:
    """Entries, and the device pages that are pinned for them."""

    entries: list[CacheEntry] = field(default_factory=list)
    pages: list[list[int]] = field(default_factory=list)  # by entry
    pinned: list[int] = field(default_factory=list)  # all of those, after any of their prefix

    @property
    def all_pages(self) -> list[int]:
        return [page for each in self.pages for page in each]


class CacheExchange:
    def __init__(
        self,
        groups: list[CacheGroup],
        states: StateCache | None,
        pool: PagePool,
        host: HostTier,
        lookup: PrefixLookup,
        events: KVEvents,
    ) -> None:
        self.lent = 0  # pages
        self._groups, self._states, self._pool, self._host = groups, states, pool, host
        self._lookup, self._events = lookup, events
        # A prefix needs every page of the full kinds, and of the others only the entries at its end.
        self.full_kinds = [group.number for group in groups if not group.window]
        self.end_kinds = [*(group.number for group in groups if group.window), *([None] if states else [])]

    # What is here

    def is_valid(self, entry: CacheEntry) -> bool:
        return bool(self._states) if entry.group is None else entry.group < len(self._groups)

    def has(self, entry: CacheEntry) -> bool:
        return all(map(self._lookup.is_in_a_tier, self._keys(entry)))

    def size(self, entry: CacheEntry) -> int:
        """In pages."""
        return self._states.pages if self._states and entry.group is None else 1

    def longest(self, hashes: Sequence[bytes], further: Collection[CacheEntry] = ()) -> int:
        """The pages of the longest prefix that need not be computed, if we had `further` entries too."""
        here, more = self._lookup.is_in_a_tier, {key for entry in further for key in self._keys(entry)}
        return self._lookup.resumable(hashes, len(hashes), lambda key: key in more or here(key))

    def needed(self, hashes: Sequence[bytes]) -> list[CacheEntry]:
        """What it takes to continue after these pages, the earliest first."""
        tokens = len(hashes) * self._groups[0].page_size
        firsts = [group.needed(tokens).start for group in self._groups]
        entries = [
            CacheEntry(group, hashes[index])
            for index in range(min(firsts), len(hashes))
            for group, first in enumerate(firsts)
            if index >= first
        ]
        return entries + [CacheEntry(None, last) for last in hashes[-1:] if self._states]

    def lacking(self, hashes: Sequence[bytes], kinds: Sequence[int | None]) -> list[CacheEntry]:
        """Of these pages' entries of these kinds, those that are not here, the earliest first."""
        entries = (CacheEntry(kind, page_hash) for page_hash in hashes for kind in kinds)
        return [entry for entry in entries if not self.has(entry)]

    def most_recent(self) -> Iterator[CacheEntry]:
        """Every entry that no request is using, those on the device first."""
        on_host = (key for key in reversed(self._host.cached) if key not in self._pool.keys)
        for keys in (self._pool.idle_keys(), on_host):
            yield from filter(self.has, _entries(keys))

    # Taking entries in

    def reserve(self, wanted: Sequence[CacheEntry], spare: int) -> HeldEntries | None:
        """Pages for those that we lack, or None if there is no room. Those that we have stay meanwhile."""
        missing = [entry for entry in wanted if not self.has(entry)]
        kept = [page for entry in wanted for key in self._keys(entry) if (page := self._pool.find(key))]
        if (taken := self._pool.take(kept, sum(map(self.size, missing)), spare)) is None:
            return None
        fresh = iter(taken[len(kept) :])
        return HeldEntries(missing, [[next(fresh) for _ in range(self.size(e))] for e in missing], taken)

    def settle(self, held: HeldEntries, arrived: int) -> None:
        """Cache the first `arrived` entries of a reservation, and end it."""
        for entry, pages in zip(held.entries[:arrived], held.pages, strict=False):
            for page, key in zip(pages, keys := self._keys(entry), strict=True):
                self._pool.publish(page, key)
            self._host.save(pages, keys)
        self._pool.release(held.pinned)

    # Lending entries out

    def lend(self, entries: Iterable[CacheEntry], most: int, ready: Callable[[HeldEntries], None]) -> int:
        """Pin the leading entries on the device, in about `most` pages at most. Returns how many.

        If there are any, `ready` gets them: at once, or when those from the host tier have been loaded.
        """
        pool, held, loads = self._pool, HeldEntries(), dict[Key, int]()
        room = min(most, int(LENT_SHARE * pool.total) - self.lent)
        for entry in entries:
            keys = self._keys(entry)
            if not self.has(entry) or (len(held.pinned) + len(keys) > room and (held.pinned or self.lent)):
                break
            found = [pool.find(key) for key in keys]
            shared = list(filter(None, found))
            if (taken := pool.take(shared, len(keys) - len(shared))) is None:
                break
            fresh = iter(taken[len(shared) :])
            pages = [page or next(fresh) for page in found]
            loads |= {key: page for key, page, here in zip(keys, pages, found, strict=True) if not here}
            held.entries.append(entry)
            held.pages.append(pages)
            held.pinned += pages
        self.lent += len(held.pinned)
        if loads:
            self._host.load(list(loads), list(loads.values()), lambda: ready(held))
        elif held.entries:
            ready(held)
        return len(held.entries)

    def take_back(self, held: HeldEntries) -> None:
        self.lent -= len(held.all_pages)
        self._pool.release(held.pinned)

    def touch(self, entries: Sequence[CacheEntry]) -> None:
        """After lending in batches: a prefix must again outlive its continuations."""
        pages = [page for entry in entries for key in self._keys(entry) if (page := self._pool.find(key))]
        self._pool.retain(pages)
        self._pool.release(pages)

    # The storage tier

    @property
    def has_unstored(self) -> bool:
        return bool(self._host.unstored)

    def take_unstored(self, most: int) -> list[CacheEntry]:
        """Entries that have been cached or used since storage last heard of them."""
        unstored = self._host.unstored
        return list(_entries([unstored.popitem(last=False)[0] for _ in range(min(most, len(unstored)))]))

    def retry_storing(self, entries: Iterable[CacheEntry]) -> None:
        self._host.queue_for_storage([self._keys(entry)[-1] for entry in entries])

    def report_stored(self, entries: Iterable[CacheEntry]) -> None:
        for entry in entries:
            if entry.group == 0:
                self._events.record_stored(entry.hash)

    def _keys(self, entry: CacheEntry) -> list[Key]:
        if entry.group is not None:
            return [self._groups[entry.group].key(entry.hash)]
        assert self._states
        return self._states.keys(entry.hash)


def _entries(keys: Iterable[Key]) -> Iterator[CacheEntry]:
    """A snapshot is counted once, by the key of its last page."""
    for key in keys:
        group, name = (0, key) if isinstance(key, bytes) else key
        if len(name) == PAGE_HASH_BYTES:
            yield CacheEntry(group, name)
        elif isinstance(key, bytes):
            yield CacheEntry(None, name[:PAGE_HASH_BYTES])

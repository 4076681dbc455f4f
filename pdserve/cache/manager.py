"""The KV cache manager: all that the scheduler and the hand-off know of pages.

Callers count in tokens. The manager owns what every group of layers shares (the page hashes, the host tier
and the KV events), and asks each group which pages those tokens need. Every model has one group today.

A full page is found by a hash of all tokens up to its end. Samples of one prompt also share its last,
partial page, the *tail*, which each copies because it goes on to write there.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.cache.events import KVEvents
from pdserve.cache.group import FullAttentionGroup, PageTable
from pdserve.cache.host_tier import HostCopy, HostTier
from pdserve.cache.pool import PagePool
from pdserve.common.hashing import extend_page_hashes, hash_tokens
from pdserve.common.stats import Counters, KVEventBatch, PageCounts


@dataclass(frozen=True)
class CacheConfig:
    total_pages: int
    page_size: int
    prefix_cache: bool = True
    hash_seed: bytes = b""
    share_tails: bool = True
    host_pages: int = 0


@dataclass(eq=False, slots=True)
class SequenceCache:
    """One sequence's share of the cache. Only the manager changes it."""

    tokens: list[int]  # the sequence's own list
    prompt_length: int
    has_siblings: bool
    table: PageTable = field(default_factory=PageTable)
    hashes: list[bytes] = field(default_factory=list)
    capacity: int = 0  # the tokens that its pages have room for
    is_installed: bool = False  # the runner knows all of its pages
    undrafted_from: int | None = None  # the first position whose KV the draft model has not computed


class Hit(NamedTuple):
    """A prefix-cache hit on the device, within a sequence's first `limit` tokens."""

    pages: list[int]
    limit: int
    is_import: bool  # a peer sends the rest, so neither the host tier nor a tail is used


class Allocation(NamedTuple):
    cached: int  # tokens that need not be computed
    is_loading: bool  # some of those are still on their way from the host tier


class KVCache:
    def __init__(self, config: CacheConfig, counters: Counters) -> None:
        self.config = config
        self._events = KVEvents()
        self._pool = PagePool(config.total_pages, self._events)
        self._group = FullAttentionGroup(self._pool, config.page_size)
        self._host = HostTier(config.host_pages, self._pool, self._events, counters)

    # Admission

    def match(self, seq: SequenceCache, limit: int, is_import: bool) -> Hit:
        """Look for cached KV of at most `limit` tokens. It takes nothing."""
        if not self.config.prefix_cache:
            return Hit([], 0, is_import)
        self._hash(seq)
        return Hit(self._pool.lookup(seq.hashes[: limit // self.config.page_size]), limit, is_import)

    def is_being_computed(self, seq: SequenceCache, hit: Hit, others: Iterable[SequenceCache]) -> bool:
        """Whether one of `others` is computing the next page that `seq` needs, so waiting saves the work."""
        index = len(hit.pages)
        if hit.is_import:
            return False
        if index < hit.limit // self.config.page_size:
            wanted = seq.hashes[index : index + 1]
            return any(o.table.published <= index and o.hashes[index : index + 1] == wanted for o in others)
        key = self._missing_tail(seq, hit)
        return bool(key and not self._pool.lookup([key]) and any(self._tail_key(o) == key for o in others))

    def growth(self, tokens: int, later: int) -> int:
        """The pages that a sequence needs to grow from `tokens` to `later`, as a `spare` for `allocate`."""
        return max(0, self._group.needed(later) - self._group.needed(tokens))

    def allocate(
        self, seq: SequenceCache, hit: Hit, tokens: int, spare: int, on_loaded: Callable[[], None]
    ) -> Allocation | None:
        """Take pages for `tokens`; or nothing, if fewer than `spare` pages would be left."""
        table, size, first = seq.table, self.config.page_size, len(hit.pages)
        if not self._group.allocate(table, hit.pages, tokens, spare):
            return None
        self._resized(seq)
        if (key := self._missing_tail(seq, hit)) and (tail := self._pool.lookup([key])):
            table.copy_from = self.pin(tail)
            return Allocation(seq.prompt_length - 1, False)
        keys = [] if hit.is_import else seq.hashes[first : hit.limit // size]
        if loading := self._host.match(keys):
            self._host.load(keys[:loading], table.pages[first : first + loading], on_loaded)
        return Allocation((first + loading) * size, loading > 0)

    # While a sequence runs

    def grow(self, seq: SequenceCache, tokens: int, spare: int = 0) -> bool:
        """Make room for `tokens`; or take nothing, if fewer than `spare` pages would be left."""
        self._group.grow(seq.table, tokens, spare)
        self._resized(seq)
        return seq.capacity >= tokens

    def truncate(self, seq: SequenceCache, tokens: int) -> None:
        self._group.truncate(seq.table, tokens)
        self._resized(seq)

    def install(self, seq: SequenceCache) -> tuple[int, list[int], list[tuple[int, int]]]:
        """What the runner lacks: the index of the first new page, the new pages, and pages to copy."""
        table = seq.table
        first, table.installed, seq.is_installed = table.installed, len(table.pages), True
        return first, table.pages[first:], [(page, table.pages[-1]) for page in table.copy_from if not first]

    def commit(self, seq: SequenceCache, computed: int) -> None:
        """The KV of this many tokens is final, so other sequences may use it."""
        table, size = seq.table, self.config.page_size
        if table.copy_from:  # the first step has copied it
            self._pool.release(table.copy_from)
        ends_prompt = computed == seq.prompt_length
        if not (computed // size > table.published or ends_prompt) or not self.config.prefix_cache:
            return
        self._hash(seq)
        complete = computed if seq.undrafted_from is None else seq.undrafted_from
        for page, key in self._group.publish(table, seq.hashes, complete):
            self._host.save(page, key)
        if ends_prompt and (tail_key := self._tail_key(seq)):
            self._pool.publish(table.pages[(computed - 1) // size], tail_key)

    def set_undrafted(self, seq: SequenceCache, position: int | None) -> None:
        """The draft model has no KV from `position` on, so those pages stay out of the prefix cache."""
        shared = seq.table.published * self.config.page_size  # these pages are complete already
        seq.undrafted_from = None if position is None else max(position, shared)

    def free(self, seq: SequenceCache) -> None:
        self._pool.release(seq.table.copy_from)
        self._pool.release(seq.table.pages)
        self._host.touch(seq.hashes)
        seq.capacity, seq.undrafted_from = 0, None

    # The hand-off, which names a sequence's pages by their index

    def pages_to_receive(self, seq: SequenceCache) -> tuple[int, list[int]]:
        """The pages after the cached prefix, and the index of the first."""
        return seq.table.published, seq.table.pages[seq.table.published :]

    def pages_to_send(self, computed: int, length: int) -> int:
        """How many pages of a hand-off of `length` tokens are ready. A partial one goes only as the last."""
        return computed // self.config.page_size if computed < length else self._group.needed(length)

    def pin_range(self, seq: SequenceCache, start: int, end: int) -> list[int]:
        return self.pin(seq.table.pages[start:end])

    def pin(self, pages: list[int]) -> list[int]:
        """Keep pages from being reused until the returned list is given to `unpin`."""
        self._pool.retain(pages)
        return list(pages)

    def quarantine(self, pages: list[int]) -> list[int]:
        """As `pin`, for pages that a peer may still write."""
        self._pool.quarantine(pages)
        return list(pages)

    def unpin(self, pages: list[int]) -> None:
        """Empties the list, so a second call does nothing."""
        self._pool.release(pages)

    # The worker

    @property
    def total_tokens(self) -> int:
        return self.config.total_pages * self.config.page_size

    @property
    def keys(self) -> tuple[Collection[bytes], ...]:
        """The hashes of the cached pages: on the device, and on the host."""
        return self._pool.keys, self._host.cached

    def room_for_each(self, sequences: int) -> int:
        """The tokens by which each of so many sequences can grow without preemption."""
        return self._pool.available // sequences * self.config.page_size

    def counts(self) -> PageCounts:
        return self._pool.counts()

    def host_counts(self) -> tuple[int, int] | None:
        return (len(self._host.cached), self._host.total) if self._host.total else None

    def events_since(self, cursor: int) -> KVEventBatch | None:
        return self._events.since(cursor, self.keys)

    def take_host_copies(self) -> list[HostCopy]:
        return self._host.take_copies()

    def set_prefill_cost(self, seconds_a_token: float) -> None:
        """A prefix is loaded from the host only when that is faster than computing it."""
        self._host.compute_seconds = seconds_a_token * self.config.page_size

    def flush(self) -> None:
        self._events.reset()
        self._pool.flush()
        self._host.flush()

    def check(self) -> None:
        """Assert that no page has leaked."""
        self._pool.check()

    def _resized(self, seq: SequenceCache) -> None:
        seq.capacity = self._group.capacity(seq.table)
        seq.is_installed = seq.table.installed == len(seq.table.pages)

    def _hash(self, seq: SequenceCache) -> None:
        extend_page_hashes(seq.hashes, self.config.hash_seed, seq.tokens, self.config.page_size)

    def _missing_tail(self, seq: SequenceCache, hit: Hit) -> bytes | None:
        """The hash of the tail, if that is all that `hit` lacks of the prompt."""
        wanted = seq.prompt_length - 1  # the last token has to run, to give its logits
        lacks_only_tail = hit.limit == wanted and len(hit.pages) == wanted // self.config.page_size
        return self._tail_key(seq) if lacks_only_tail and not hit.is_import else None

    def _tail_key(self, seq: SequenceCache) -> bytes | None:
        full, rest = divmod(seq.prompt_length - 1, self.config.page_size)
        if not (rest and seq.has_siblings and self.config.share_tails):
            return None
        parent = seq.hashes[full - 1] if full else self.config.hash_seed
        return hash_tokens(parent, seq.tokens[full * self.config.page_size : seq.prompt_length - 1])

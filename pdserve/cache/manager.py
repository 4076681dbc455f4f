"""The KV cache manager: all that the scheduler and the hand-off know of pages.

Callers count in tokens. The manager owns what cache groups share (the pool, the page hashes, the host tier
and the KV events), and asks each group which pages those tokens need. A group of full-attention layers needs
them all. One with a sliding window takes pages as it advances, and gives back those behind the window.
Recurrent layers have no pages for each token, but one state of several pages (`state.py`).
`lookup.py` finds what is cached of a sequence.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pdserve.cache.events import Key, KVEvents
from pdserve.cache.exchange import CacheExchange
from pdserve.cache.group import CacheGroup, PageTable
from pdserve.cache.host_tier import HostCopy, HostTier
from pdserve.cache.lookup import Hit, PrefixLookup
from pdserve.cache.pool import PagePool
from pdserve.cache.resume_points import ResumePoints
from pdserve.cache.sequence import SequenceCache
from pdserve.cache.state import SequenceState, StateCache, StateSnapshot
from pdserve.common.layout import Windows, pool_tokens
from pdserve.common.stats import Counters, KVEventBatch, PageCounts


@dataclass(frozen=True)
class CacheConfig:
    total_pages: int
    page_size: int
    prefix_cache: bool = True
    hash_seed: bytes = b""
    share_tails: bool = True
    host_pages: int = 0
    windows: Windows = (None,)
    resume_tokens: int = 0  # if set, window pages are cached only at resume points, at most this far apart
    state_pages: int = 0  # of one sequence's recurrent state
    turn_ends: frozenset[int] = frozenset()  # tokens that end a chat's messages
    reply_snapshot_tokens: int = 256  # a reply's snapshot is renewed this often, rounded up to pages
    has_storage: bool = False
    eviction: Literal["lru", "lfu"] = "lru"

    @property
    def resume_group(self) -> int | None:
        """With resume points, the group with the shortest window: it caches little but their last pages."""
        windows = [(window, number) for number, window in enumerate(self.windows) if window]
        return min(windows)[1] if windows and self.resume_tokens and not self.state_pages else None


class Installation(NamedTuple):
    """What the runner has not yet been told of a sequence's pages."""

    pages: list[tuple[int, int, int]]  # group, index, page
    to_clear: list[int]
    copies: list[tuple[int, int]]  # source, target


class Allocation(NamedTuple):
    cached: int  # tokens that need not be computed
    is_loading: bool  # some of those are still on their way from the host tier


class KVCache:
    def __init__(self, config: CacheConfig, counters: Counters, chunk_tokens: int) -> None:
        self.config, self._chunk_tokens = config, chunk_tokens
        self._events = KVEvents(config.resume_group)
        self._pool = PagePool(config.total_pages, self._events, config.eviction == "lfu")
        self._groups = [
            CacheGroup(number, config.page_size, each) for number, each in enumerate(config.windows)
        ]
        self._host = HostTier(
            config.host_pages,
            self._pool,
            self._events,
            counters,
            config.eviction == "lfu",
            config.has_storage,
        )
        self._states: StateCache | None = None
        if config.state_pages:
            self._states = StateCache(
                config.state_pages, config.page_size, config.turn_ends, self._pool, self._host
            )
        self.lookup = PrefixLookup(
            self._groups,
            self._states,
            self._pool,
            self._host,
            config.hash_seed,
            config.share_tails,
            bool(config.resume_tokens),
        )
        self.exchange = CacheExchange(
            self._groups, self._states, self._pool, self._host, self.lookup, self._events
        )
        self._reply_interval = -(-config.reply_snapshot_tokens // config.page_size) * config.page_size

    # Admission

    def match(self, seq: SequenceCache, limit: int, incoming: int) -> Hit:
        """Find the longest cached prefix of at most `limit` tokens. It allocates nothing."""
        return self.lookup.match(seq, limit, incoming) if self.config.prefix_cache else Hit(0, 0, incoming)

    def is_being_computed(self, seq: SequenceCache, hit: Hit, others: list[SequenceCache]) -> bool:
        """Whether one of `others` is computing what `seq` needs next, so that waiting saves the work."""
        return self.lookup.is_being_computed(seq, hit, others)

    def growth(self, seq: SequenceCache, horizon: int) -> int:
        """The further pages that a running sequence needs to reach `horizon` tokens."""
        return self._growth(seq, [range(table.first, table.end) for table in seq.tables], horizon)

    def allocate(
        self, seq: SequenceCache, hit: Hit, horizon: int, spare: int | None, on_loaded: Callable[[], None]
    ) -> Allocation | None:
        """Allocate a sequence's first pages, or return None if they do not fit.

        Enough must stay free for it to reach `horizon` tokens, plus `spare` pages for the running sequences.
        With `spare` None, nothing has to stay free.
        """
        size, cached = self.config.page_size, hit.pages * self.config.page_size
        spans, found = zip(*(self._plan(seq, hit, group) for group in self._groups), strict=True)
        shared = [page for each in found for page in each.values() if page]
        wanted = sum(map(len, spans)) - len(shared) + self.config.state_pages
        snapshot = {key: self._pool.find(key) for key in self.lookup.snapshot_keys(seq, hit.pages)}
        shared += filter(None, snapshot.values())
        spare = 0 if spare is None else spare + self._growth(seq, spans, horizon)
        taken = self._pool.take(shared, wanted, spare)
        if taken is None:
            return None
        self._pool.count_hits(shared)
        fresh, loads, seq.tables = iter(taken[len(shared) :]), dict[Key, int](), []
        for group, span, hits in zip(self._groups, spans, found, strict=True):
            pages = [hits.get(index) or next(fresh) for index in span]
            on_host = [index for index, page in hits.items() if not page]
            loads |= {group.key(seq.hashes[index]): pages[index - span.start] for index in on_host}
            published = on_host[0] if on_host else span.start + len(hits)
            seq.tables.append(PageTable(span.start, pages, published, installed=span.start))
        if interval := self.config.resume_tokens:
            prompt, turn_ends = seq.tokens[: seq.prompt_length], self.config.turn_ends
            seq.resume_points = ResumePoints(prompt, self._shared(seq, hit), turn_ends, interval, size)
        if self._states:
            loads |= self._start_state(self._states, seq, hit, list(fresh), snapshot)
        seq.commit_at, seq.from_host = 0, hit.from_host
        self._resized(seq)
        if loads:
            self._host.load(list(loads), list(loads.values()), on_loaded)
        elif (key := self.lookup.missing_tail(seq, hit)) and (tails := self.lookup.find_tails(key)):
            seq.sources, cached = self.pin(tails), seq.tail_end
            own = [table.pages[cached // size - table.first] for table in seq.tables]
            seq.copies = list(zip(tails, own, strict=True))
        return Allocation(seq.tables[0].published * size if hit.incoming else cached, bool(loads))

    # While a sequence runs

    def grow(self, seq: SequenceCache, tokens: int, spare: int = 0) -> bool:
        """Make room for `tokens`, leaving a page for each of `spare` sequences. Returns whether they fit."""
        end = -(-tokens // self.config.page_size)
        missing = [max(0, end - table.end) for table in seq.tables]
        if any(missing) and (pages := self._pool.take((), sum(missing), spare * len(missing))):
            for table, count in zip(seq.tables, missing, strict=True):
                table.pages += pages[:count]
                del pages[:count]
            self._resized(seq)
        return seq.capacity >= tokens

    def truncate(self, seq: SequenceCache, tokens: int) -> None:
        """Give back the pages of rejected drafts."""
        # With recurrent state, a step in flight may still zero these pages. If they were given back, that
        # could erase KV that a peer or the host tier has written to them since.
        if self._states:
            return
        end = -(-tokens // self.config.page_size)
        for table in seq.tables:
            self._pool.release(table.pages[end - table.first :])
            del table.pages[end - table.first :]
            table.installed = min(table.installed, end)
        self._resized(seq)

    def install(self, seq: SequenceCache, computed: int) -> Installation:
        new = [
            (group, index, page)
            for group, table in enumerate(seq.tables)
            for index, page in enumerate(table.between(table.installed, table.end), table.installed)
        ]
        for table in seq.tables:
            table.installed = table.end
        seq.is_installed, copies, seq.copies = True, seq.copies, []
        # Attention reads the unwritten end of a page with weight 0, but old recurrent state may read as NaN.
        empty = (page for _, index, page in new if index * self.config.page_size >= computed)
        return Installation(new, list(empty) if self._states else [], copies)

    def commit(self, seq: SequenceCache, computed: int) -> None:
        """The KV of this many tokens is final: cache its full pages, and free those behind a window."""
        size, ends_prompt = self.config.page_size, computed == seq.prompt_length
        if computed < seq.commit_at and not ends_prompt:
            return
        seq.commit_at = (computed // size + 1) * size
        if not seq.copies:  # the first step has made them
            self._pool.release(seq.sources)
        for group, table in zip(self._groups, seq.tables, strict=True):
            if self.config.prefix_cache:
                self._publish(seq, group, table, computed)
            if (behind := group.needed(computed).start - table.first) > 0:
                for page in table.pages[:behind]:  # the oldest first, which is also how they are evicted
                    self._pool.release([page])
                del table.pages[:behind]
                table.first += behind
                table.installed = max(table.installed, table.first)
        if self._states and seq.state:
            self._states.commit(seq.state, seq.hashes, computed, seq.prompt_length)

    def set_undrafted(self, seq: SequenceCache, position: int | None) -> None:
        """The draft model has no KV from `position` on, so those pages stay out of the prefix cache."""
        if position != seq.undrafted_from:
            shared = seq.tables[0].published * self.config.page_size  # these pages are complete already
            seq.undrafted_from, seq.commit_at = None if position is None else max(position, shared), 0

    def free(self, seq: SequenceCache) -> None:
        self._pool.release(seq.sources)
        if self._states and seq.state:
            self._states.free(seq.state)
        for group, table in zip(self._groups, seq.tables, strict=True):
            self._pool.release(table.pages)
            if self._host.cached or self.config.has_storage:
                self._host.touch([group.key(each) for each in seq.hashes[table.first :]])
        seq.tables, seq.state, seq.copies, seq.capacity, seq.undrafted_from = [], None, [], 0, None

    # Recurrent state

    def state_pages(self, seq: SequenceCache) -> list[int]:
        return seq.state.pages.copy() if seq.state else []

    def fit_chunk(self, seq: SequenceCache, end: int) -> int:
        """Where a chunk that could run to `end` has to end."""
        return self._states.fit_chunk(seq.state, end) if self._states and seq.state else end

    def snapshot_in_chunk(self, seq: SequenceCache, start: int, end: int, spare: int) -> StateSnapshot | None:
        """The snapshot that a chunk should write, leaving a page for each of `spare` sequences."""
        if not (self._states and seq.state and self.config.prefix_cache):
            return None
        return self._states.plan_chunk(seq.state, start, end, spare * len(self._groups))

    def snapshot_in_decode(
        self, seq: SequenceCache, start: int, end: int, spare: int
    ) -> StateSnapshot | None:
        position = end - end % self._reply_interval
        if position <= start or not (self._states and seq.state and self.config.prefix_cache):
            return None
        return self._states.plan_decode(seq.state, position, spare * len(self._groups))

    # The hand-off, which names a sequence's pages by their group and index

    def pages_needed(self, length: int) -> list[range]:
        """By group, the pages that a worker must have to continue after `length` tokens."""
        return [group.needed(length) for group in self._groups]

    def pages_to_receive(self, seq: SequenceCache) -> list[tuple[int, list[int]]]:
        """By group, the index of the first page that was not cached, and the pages from there on."""
        return [(table.published, table.between(table.published, table.end)) for table in seq.tables]

    def pages_to_send(self, computed: int, length: int) -> int:
        """How many pages of a hand-off of `length` tokens are ready. A partial one goes only as the last."""
        return computed // self.config.page_size if computed < length else -(-length // self.config.page_size)

    def pin_range(self, seq: SequenceCache, group: int, start: int, end: int) -> list[int]:
        return self.pin(seq.tables[group].between(start, end))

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
        return pool_tokens(
            self.config.windows, self.config.page_size, self.config.total_pages, self.config.state_pages
        )

    @property
    def keys(self) -> tuple[Collection[Key], Collection[Key]]:
        """The hashes of the cached pages: on the device, and on the host."""
        return self._pool.keys, self._host.cached

    def room_for_each(self, sequences: int) -> int:
        """The tokens by which each of so many sequences can grow without preemption."""
        return self._pool.available // (sequences * len(self._groups)) * self.config.page_size

    def counts(self) -> PageCounts:
        return self._pool.counts()

    def used_by_kind(self, running: Iterable[SequenceCache]) -> dict[str, int]:
        kinds = ["window" if group.window else "full" for group in self._groups]
        pages: dict[str, set[int]] = {kind: set() for kind in ([*kinds, "state"] if self._states else kinds)}
        for seq in running:
            if seq.state:
                pages["state"].update(seq.state.pages)
            for kind, table in zip(kinds, seq.tables, strict=True):
                pages[kind].update(table.pages)
        return {kind: len(each) for kind, each in pages.items()}

    def host_counts(self) -> tuple[int, int] | None:
        return (len(self._host.cached), self._host.total) if self._host.total else None

    @property
    def host_page_seconds(self) -> float:
        return self._host.copy_seconds

    def events_since(self, cursor: int) -> KVEventBatch | None:
        return self._events.since(cursor, self.keys)

    def take_host_copies(self) -> list[HostCopy]:
        return self._host.take_copies()

    def set_prefill_cost(self, seconds_a_token: float) -> None:
        """A prefix is loaded from the host only when that is faster than computing it."""
        self._host.compute_seconds = seconds_a_token * self.config.page_size

    @property
    def hash_seed(self) -> bytes:
        return self.lookup.hash_seed

    def reseed(self, seed: bytes) -> None:
        """For other weights, while no sequence has pages. No key that is made from now on is an old one."""
        self.lookup.hash_seed = seed
        self.flush()

    def flush(self) -> None:
        self._events.reset()
        self._pool.flush()
        self._host.flush()

    def check(self) -> None:
        """Assert that no page has leaked."""
        self._pool.check()

    def _shared(self, seq: SequenceCache, hit: Hit) -> int:
        """The tokens that it has in common with other requests, which may want to resume after them."""
        size = self.config.page_size
        return max(hit.with_kv, seq.shared_prefix // size) * size

    def _start_state(
        self,
        states: StateCache,
        seq: SequenceCache,
        hit: Hit,
        pages: list[int],
        snapshot: dict[Key, int | None],
    ) -> dict[Key, int]:
        """Fill `pages` from the snapshot, if there is one. Returns those that are loaded from the host."""
        start, shared = hit.pages * self.config.page_size, self._shared(seq, hit)
        is_cached = self.config.prefix_cache and not hit.incoming
        wanted = states.positions(seq.tokens[: seq.prompt_length], start, shared) if is_cached else []
        seq.state = SequenceState(pages, start, wanted)
        seq.sources = list(filter(None, snapshot.values()))
        seq.copies = [
            (source, page) for source, page in zip(snapshot.values(), pages, strict=False) if source
        ]
        self._host.touch(list(snapshot))
        return {key: page for (key, source), page in zip(snapshot.items(), pages, strict=False) if not source}

    def _plan(self, seq: SequenceCache, hit: Hit, group: CacheGroup) -> tuple[range, dict[int, int | None]]:
        """A group's first page indices, and the cached page at each. None means cached on the host."""
        size = self.config.page_size
        if hit.incoming:
            span, found = group.needed(hit.incoming), dict[int, int | None]()
            for index in range(span.start, hit.limit // size):
                if not (page := self._pool.find(group.key(seq.hashes[index]))):
                    break
                found[index] = page
            return span, found
        first = group.needed(hit.pages * size).start
        end = hit.pages + 1 if group.window else group.needed(len(seq.tokens)).stop
        return range(first, end), dict(
            enumerate(map(self._pool.find, self.lookup.keys(seq, group, hit.pages)), first)
        )

    def _growth(self, seq: SequenceCache, spans: Iterable[range], horizon: int) -> int:
        return sum(
            group.growth(
                span, horizon, self._chunk_tokens if span.stop * group.page_size < len(seq.tokens) else 0
            )
            for group, span in zip(self._groups, spans, strict=True)
        )

    def _publish(self, seq: SequenceCache, group: CacheGroup, table: PageTable, computed: int) -> None:
        self.lookup.hash(seq)
        full = (computed if seq.undrafted_from is None else seq.undrafted_from) // group.page_size
        for index in range(max(table.published, table.first), full):
            if seq.resume_points and not seq.resume_points.keeps(group, index):
                continue
            page, key = table.pages[index - table.first], group.key(seq.hashes[index])
            self._pool.publish(page, key)
            self._host.save([page], [key])
        if seq.resume_points:
            seq.resume_points.follow_reply(self._pool, group, table, seq.hashes, full)
        table.published = max(table.published, full)
        index = seq.tail_end // group.page_size
        is_final = min(seq.prompt_length, (index + 1) * group.page_size) <= computed <= seq.prompt_length
        if is_final and index >= table.first and (tail := self.lookup.tail_key(seq)):
            self._pool.publish(table.pages[index - table.first], group.key(tail))

    def _resized(self, seq: SequenceCache) -> None:
        seq.capacity = min(table.end for table in seq.tables) * self.config.page_size
        seq.is_installed = all(table.installed == table.end for table in seq.tables)

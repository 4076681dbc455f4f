"""Recurrent state: the pages that a running sequence updates in place, and snapshots of them.

A prefix hit can start only where there is a snapshot. One is as large as the KV of a thousand tokens or more,
so they are taken only at page boundaries from which another request is likely to continue:

- near the end of a prompt, for the same prompt again and for a chat's next turn;
- at the end of a prompt's first message, which is usually a system prompt that others share;
- where a prompt leaves a prefix whose KV was cached without a snapshot, which shows that it is shared;
- now and then in a long prompt, and near the end of a reply.

A snapshot is best effort: it is skipped if its pages would be taken from a running sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.cache.events import Key
from pdserve.cache.host_tier import HostTier
from pdserve.cache.pool import PagePool
from pdserve.common.hashing import snapshot_hash

# A chat's next turn may lack the last few tokens of this one's prompt, such as an opening <think>.
PROMPT_MARGIN = 8
KV_PER_SNAPSHOT = 2  # the periodic snapshots of a long prompt take at most half the memory of its KV


class StateSnapshot(NamedTuple):
    position: int  # the number of tokens that this state has seen
    pages: list[int]


@dataclass(slots=True)
class SequenceState:
    pages: list[int]
    latest: int  # the position of the snapshot that it started from, or last planned
    wanted: list[int]  # positions in the prompt whose snapshots are still to be planned, ascending
    planned: list[StateSnapshot] = field(default_factory=list)  # steps in flight are writing these
    in_reply: bytes | None = None  # the hash at the reply's snapshot, which its next one replaces

    @property
    def upcoming(self) -> list[int]:
        """The positions at which it will soon have a snapshot."""
        return [*self.wanted, *(snapshot.position for snapshot in self.planned)]


class StateCache:
    def __init__(
        self, pages: int, page_size: int, turn_ends: frozenset[int], pool: PagePool, host: HostTier
    ) -> None:
        """A state takes `pages` pages. `turn_ends` are the tokens that end a chat's messages."""
        self.pages, self._page_size, self._turn_ends = pages, page_size, turn_ends
        self._pool, self._host = pool, host

    def keys(self, page_hash: bytes) -> list[Key]:
        """Of a snapshot's pages. Routers follow the last, which is the first to be evicted."""
        named = snapshot_hash(page_hash)
        return [*((index, named) for index in range(self.pages - 1)), named]

    def resumable(self, hashes: Sequence[bytes], pages: int, is_cached: Callable[[Key], bool]) -> int:
        """The longest prefix, up to `pages` pages, at whose end there is a whole snapshot."""
        while pages and not (
            is_cached(snapshot_hash(hashes[pages - 1])) and all(map(is_cached, self.keys(hashes[pages - 1])))
        ):
            pages -= 1
        return pages

    def positions(self, prompt: list[int], start: int, shared: int) -> list[int]:
        """Where a prompt takes snapshots, if it starts after `start` tokens and `shared` have cached KV."""
        size, end = self._page_size, len(prompt) - 1 - PROMPT_MARGIN
        first_turn = min(
            (prompt.index(token, 1) for token in self._turn_ends.intersection(prompt[1:])), default=0
        )
        shared = shared if shared > start + size else 0  # one more page is not worth a snapshot
        wanted: list[int] = []
        for position in sorted(min(each, end) // size * size for each in (first_turn + 1, shared, end)):
            # Of two snapshots in neighbouring pages, the earlier serves both purposes.
            if position > (wanted[-1] + size if wanted else start):
                wanted.append(position)
        return wanted

    def fit_chunk(self, state: SequenceState, end: int) -> int:
        """A chunk writes at most one snapshot, so one that would pass two ends at the first."""
        return state.wanted[0] if len(state.wanted) > 1 and state.wanted[1] <= end else end

    def plan_chunk(self, state: SequenceState, start: int, end: int, spare: int) -> StateSnapshot | None:
        if state.wanted and state.wanted[0] <= end:
            return self._plan(state, state.wanted.pop(0), spare)
        position = end // self._page_size * self._page_size
        is_due = position - state.latest >= KV_PER_SNAPSHOT * self.pages * self._page_size
        return self._plan(state, position, spare) if is_due and position > start else None

    def plan_decode(self, state: SequenceState, position: int, spare: int) -> StateSnapshot | None:
        # The device tracks one snapshot for each sequence. If drafts were rejected, it may not have reached
        # the last one's position yet, and a new one would replace it unwritten.
        return None if state.planned or position <= state.latest else self._plan(state, position, spare)

    def commit(
        self, state: SequenceState, hashes: Sequence[bytes], computed: int, prompt_length: int
    ) -> None:
        """Offer the snapshots that have been written to the prefix cache."""
        while state.planned and state.planned[0].position <= computed:
            position, pages = state.planned.pop(0)
            page_hash = hashes[position // self._page_size - 1]
            for page, key in zip(pages, keys := self.keys(page_hash), strict=True):
                self._pool.publish(page, key)
            if position <= prompt_length:
                self._host.save(pages, keys)
            self._pool.release(pages)
            if position > prompt_length:
                self._pool.forget(self.keys(state.in_reply) if state.in_reply else [])
                state.in_reply = page_hash

    def free(self, state: SequenceState) -> None:
        for pages in (state.pages, *(snapshot.pages for snapshot in state.planned)):
            self._pool.release(pages)
        # Only a reply's last snapshot is worth copying to the host.
        keys = self.keys(state.in_reply) if state.in_reply else []
        if len(cached := list(filter(None, map(self._pool.find, keys)))) == len(keys):
            self._host.save(cached, keys)

    def _plan(self, state: SequenceState, position: int, spare: int) -> StateSnapshot | None:
        if not (pages := self._pool.take((), self.pages, spare)):
            return None
        state.latest = position
        state.planned.append(StateSnapshot(position, pages))
        return StateSnapshot(position, pages.copy())

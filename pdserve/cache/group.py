"""A cache group: layers that share a page table, because they need the same tokens' KV.

All groups, and recurrent state too, take pages of one size from one pool. So memory goes to whichever kind of
layer needs it, and the transports and the host tier need not tell the kinds apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pdserve.cache.events import Key
from pdserve.common.layout import window_pages


@dataclass(slots=True)
class PageTable:
    """One sequence's pages in one group. Page i has the tokens from i * page_size on."""

    first: int = 0  # the pages before this one are behind the window, and have been given back
    pages: list[int] = field(default_factory=list)  # the pool's page numbers, starting with index `first`
    published: int = 0  # the pages before this one have been offered to the prefix cache
    installed: int = 0  # the runner has been told of the pages before this one

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def between(self, start: int, end: int) -> list[int]:
        assert start >= self.first
        return self.pages[start - self.first : end - self.first]


@dataclass(frozen=True)
class CacheGroup:
    number: int
    page_size: int
    window: int | None  # None: its layers attend to every earlier token

    def needed(self, tokens: int) -> range:
        """The indices of the pages that the group needs in order to continue after this many tokens."""
        oldest = max(0, tokens - self.window + 1) if self.window else 0
        return range(oldest // self.page_size, -(-tokens // self.page_size))

    def key(self, page_hash: bytes) -> Key:
        return (self.number, page_hash) if self.number else page_hash

    def resumable(self, hashes: Sequence[bytes], pages: int, is_cached: Callable[[Key], bool]) -> int:
        """The longest prefix, up to `pages` pages, for which all the KV that it needs is cached."""
        if not self.window:
            return next((index for index in range(pages) if not is_cached(self.key(hashes[index]))), pages)
        for index in reversed(range(pages)):
            if index < self.needed(pages * self.page_size).start:
                break
            if not is_cached(self.key(hashes[index])):
                pages = index
        return pages

    def growth(self, pages: range, horizon: int, chunk: int) -> int:
        """The peak number of extra pages needed to reach `horizon` tokens, at `chunk` tokens a step."""
        more = self.needed(horizon).stop - pages.stop
        if self.window:
            more = min(more, window_pages(self.window + chunk, self.page_size) - len(pages))
        return max(0, more)

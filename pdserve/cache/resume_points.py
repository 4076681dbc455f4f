"""Which window pages enter the prefix cache, for a model whose windows outweigh its full-attention pages.

DeepSeek-V4 fills about 30 window pages for each full one, so caching them all would leave room for few
prompts. Like snapshots of recurrent state, windows are therefore kept only at *resume points*: the page
boundaries from which another request is likely to continue. One more point moves with a reply, so that
a chat's next turn, or the request itself after a preemption, goes on from its last full page.
"""

from collections.abc import Collection, Sequence

from pdserve.cache.events import Key
from pdserve.cache.group import CacheGroup, PageTable
from pdserve.cache.pool import PagePool
from pdserve.cache.state import PROMPT_MARGIN


class ResumePoints:
    def __init__(
        self, prompt: list[int], shared: int, turn_ends: Collection[int], interval: int, page_size: int
    ) -> None:
        """`shared` tokens of the prompt have their full pages cached. Every `interval` tokens is a point."""
        first_turn = next((at for at, token in enumerate(prompt) if at and token in turn_ends), 0)
        positions = (shared, first_turn, len(prompt) - 1 - PROMPT_MARGIN, len(prompt) - 1, len(prompt))
        self._points = {position // page_size for position in positions}  # in pages
        self._interval, self._prompt_pages = -(-interval // page_size), len(prompt) // page_size
        self._moving: dict[int, dict[int, Key]] = {}  # by group and index: cached only for the moving point

    def keeps(self, group: CacheGroup, index: int) -> bool:
        """Whether a hit at some resume point needs this page of the group."""
        if not group.window:
            return True
        following = range(index + 1, index + 1 + -(-(group.window - 1) // group.page_size))
        return any(point in self._points or not point % self._interval for point in following)

    def follow_reply(
        self, pool: PagePool, group: CacheGroup, table: PageTable, hashes: Sequence[bytes], full: int
    ) -> None:
        """Move the reply's point to the end of `full` pages, before the table counts them as published."""
        if not group.window or full <= self._prompt_pages:
            return
        first, own = group.needed(full * group.page_size).start, self._moving.setdefault(group.number, {})
        pool.forget([own.pop(index) for index in list(own) if index < first])
        for index in range(max(first, table.published, table.first), full):
            if not self.keeps(group, index) and not pool.find(key := group.key(hashes[index])):
                pool.publish(table.pages[index - table.first], key)
                own[index] = key

"""Which page hashes have come or gone lately, so that routers can follow what this worker has cached."""

import itertools
from collections import deque
from collections.abc import Collection, Sequence

from pdserve.common.messages import MAX_INDEXED_PAGES, CacheNews

KEPT_CHANGES = 1 << 15


class Journal:
    def __init__(self) -> None:
        self._changes: deque[bytes] = deque(maxlen=KEPT_CHANGES)
        self._count = 0

    def note(self, key: bytes) -> None:
        self._changes.append(key)
        self._count += 1

    def forget(self) -> None:
        """Everything has changed: each reader starts afresh."""
        self._changes.clear()
        self._count += 1

    def news(self, since: int, tiers: Sequence[Collection[bytes]]) -> CacheNews | None:
        """What a reader lacks who has had `since` changes. One that is too far behind gets the whole list."""
        missed = self._count - since
        if not missed:
            return None
        if not 0 < missed <= len(self._changes):
            held = dict.fromkeys(itertools.chain(*tiers))
            return CacheNews(None, self._count, list(itertools.islice(held, MAX_INDEXED_PAGES)), [])
        news = CacheNews(since, self._count, [], [])
        for key in dict.fromkeys(itertools.islice(reversed(self._changes), missed)):
            (news.added if any(key in tier for tier in tiers) else news.removed).append(key)
        return news

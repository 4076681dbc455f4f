"""A cache group: the layers that keep the same kind of cache, with their own pool of pages."""

from dataclasses import dataclass, field

from pdserve.cache.pool import PagePool


@dataclass(slots=True)
class PageTable:
    """One sequence's pages in one group."""

    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of them have been offered to the prefix cache
    installed: int = 0  # how many of them the runner has been told of
    copy_from: list[int] = field(default_factory=list)  # another sample's partial page, until it is copied


class FullAttentionGroup:
    """Layers that attend to every earlier token, so a sequence keeps all of its pages."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self.pool, self.page_size = pool, page_size

    def needed(self, tokens: int) -> int:
        """How many pages it takes to continue after this many tokens."""
        return -(-tokens // self.page_size)

    def allocate(self, table: PageTable, shared: list[int], tokens: int, spare: int) -> bool:
        pages = self.pool.take(shared, self.needed(tokens) - len(shared), spare)
        if pages is not None:
            table.pages, table.published, table.installed = pages, len(shared), 0
        return pages is not None

    def grow(self, table: PageTable, tokens: int, spare: int) -> None:
        if (missing := self.needed(tokens) - len(table.pages)) > 0:
            table.pages += self.pool.take((), missing, spare) or []

    def truncate(self, table: PageTable, tokens: int) -> None:
        kept = self.needed(tokens)
        self.pool.release(table.pages[kept:])
        del table.pages[kept:]
        table.installed = min(table.installed, kept)

    def capacity(self, table: PageTable) -> int:
        return len(table.pages) * self.page_size

    def publish(self, table: PageTable, hashes: list[bytes], tokens: int) -> list[tuple[int, bytes]]:
        """Offer the pages that these tokens fill to the prefix cache. Returns the new ones, with hashes."""
        full = tokens // self.page_size
        new = list(zip(table.pages[table.published : full], hashes[table.published : full], strict=True))
        for page, key in new:
            self.pool.publish(page, key)
        table.published = full
        return new

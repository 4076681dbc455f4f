"""The order of bytes in the KV pool: [page, layer, kv_head, k|v, token, dim]."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

MOST_PADDING = 0.2  # unused layers in the last group of windows, as a share of the model's layers

Windows = tuple[int | None, ...]  # of each cache group; None for full attention, which comes first


@dataclass(frozen=True)
class Shard:
    """One rank's place among the tensor-parallel ranks of a model."""

    rank: int = 0
    size: int = 1

    def part(self, total: int) -> range:
        """This rank's contiguous share of `total` items. The last ranks get fewer if it does not divide."""
        each = -(-total // self.size)
        return range(min(self.rank * each, total), min((self.rank + 1) * each, total))

    def copies(self, kv_heads: int) -> int:
        """The replicas of each KV head: more than one when ranks outnumber heads."""
        return max(1, self.size // kv_heads)

    def kv_heads(self, kv_heads: int) -> range:
        copies = self.copies(kv_heads)
        return Shard(self.rank // copies, self.size // copies).part(kv_heads)


@dataclass(frozen=True)
class KVLayout:
    """A page has every layer of one cache group, and is contiguous, so it travels as one range."""

    layers: int
    kv_heads: int
    page_size: int
    head_dim: int
    element_bytes: int
    parts: int = 2  # keys and values; latent attention keeps one vector for both

    @property
    def head_bytes(self) -> int:
        return self.parts * self.page_size * self.head_dim * self.element_bytes

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * self.head_bytes

    def shape(self, pages: int) -> tuple[int, ...]:
        return (pages, self.layers, self.kv_heads, self.parts, self.page_size, self.head_dim)

    def of(self, shard: Shard) -> "KVLayout":
        """The layout of one rank's pool."""
        return replace(self, kv_heads=len(shard.kv_heads(self.kv_heads)))


@dataclass(frozen=True)
class LayerGroups:
    """How a model's layers are divided into cache groups of one size."""

    windows: Windows
    size: int
    places: tuple[tuple[int, int], ...]  # for each layer: its group, and its index in that group's pages

    @staticmethod
    def of(layer_windows: Sequence[int | None]) -> "LayerGroups":
        """Groups are as large as can be with little padding, and none among the full-attention layers."""
        counts = Counter(layer_windows)
        full = counts[None] or len(layer_windows)
        size = max(
            size
            for size in range(1, full + 1)
            if not full % size
            and sum(-count % size for count in counts.values()) <= MOST_PADDING * len(layer_windows)
        )
        windows: list[int | None] = []
        places = {}
        for window in sorted(set(layer_windows), key=lambda window: window or 0):
            layers = [layer for layer, each in enumerate(layer_windows) if each == window]
            for count, layer in enumerate(layers):
                windows += [] if count % size else [window]
                places[layer] = len(windows) - 1, count % size
        return LayerGroups(tuple(windows), size, tuple(place for _, place in sorted(places.items())))


def window_pages(window: int, page_size: int) -> int:
    """The most pages that so many consecutive tokens can touch."""
    return -(-(window - 1) // page_size) + 1


def request_pages(windows: Windows, page_size: int, tokens: int) -> int:
    """The fewest pages in which a request of this length can run."""
    pages = -(-tokens // page_size)
    return sum(min(pages, window_pages(window, page_size)) if window else pages for window in windows)


@lru_cache(64)
def pool_tokens(windows: Windows, page_size: int, pages: int) -> int:
    """A pool's size in tokens: the longest request that it holds, and no more than its pages' tokens."""
    lengths = range(page_size, pages * page_size + 1, page_size)
    return page_size * bisect.bisect_right(lengths, pages, key=partial(request_pages, windows, page_size))

"""The shape of compressed attention, and where its cache lies. It has no tensors, so it needs no torch.

Every layer attends to a sliding window of tokens. Most also attend to *entries*, each of which is a weighted
mean of the values of `ratio` tokens. Entries lie in full-attention pages: each in the page of its last token.
Until an entry is finished, its tokens' values and gates are kept like a window's KV. So a page depends only
on the tokens up to its end, as in any other model, and the cache manager needs to know nothing of this.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pdserve.common.layout import KVLayout, LayerGroups, LayerMap, PoolLayout

LEAST_GATE_BYTES = 2  # gates go through a softmax, so they keep 16 bits in an fp8 cache
ALIGNMENT = 16  # values; the kernels need pages that start at multiples of 16 bytes

Owner = Literal["window", "compressor", "indexer"]


class CachePart(NamedTuple):
    """Rows of `width` values that one layer keeps: one row for every `ratio` tokens."""

    layer: int
    owner: Owner
    series: int | None  # for the values and gates of unfinished entries; None for keys
    width: int
    ratio: int
    window: int | None

    def value_bytes(self, element_bytes: int) -> int:
        return element_bytes if self.series is None else max(element_bytes, LEAST_GATE_BYTES)

    def rows(self, page_size: int) -> int:
        return -(-page_size // self.ratio)

    def elements(self, page_size: int, element_bytes: int) -> int:
        """The room that it takes in a page, in the pool's elements."""
        return self.rows(page_size) * self.width * self.value_bytes(element_bytes) // element_bytes


@dataclass(frozen=True)
class CompressedGroups(LayerGroups):
    """Cache groups whose pages hold parts of layers. A page counts as one layer, so it is sent whole."""

    parts: tuple[tuple[CachePart, ...], ...]  # of each group, in their order in a page
    resume_tokens = 2048  # at this interval, the cached windows are about as large as the full pages

    def layout(self, page_size: int, element_bytes: int) -> PoolLayout:
        sizes = (sum(part.elements(page_size, element_bytes) for part in each) for each in self.parts)
        widths = (-(-size // (page_size * ALIGNMENT)) * ALIGNMENT for size in sizes)
        groups = tuple(KVLayout(1, 1, page_size, each, element_bytes, parts=1) for each in widths)

        def bytes_before(parts: tuple[CachePart, ...], layer: int) -> int:
            return element_bytes * sum(p.elements(page_size, element_bytes) for p in parts if p.layer < layer)

        layers = range(len(self.places))
        kv = tuple(
            (*(bytes_before(parts, layer) for layer in layers), group.head_bytes)
            for parts, group in zip(self.parts, groups, strict=True)
        )
        return PoolLayout(groups, layers=LayerMap((*layers, len(layers)), kv, (0,) * (len(layers) + 1)))

    def from_layer(self, first: int) -> "CompressedGroups":
        """The pages of a pipeline stage, which begin with its first layer's parts."""
        return replace(self, parts=tuple(tuple(p for p in each if p.layer >= first) for each in self.parts))


@dataclass(frozen=True)
class StreamSpec:
    """Hyper-connections (mHC): the residual is `count` streams, which every block mixes anew."""

    count: int
    sinkhorn_iterations: int
    eps: float


@dataclass(frozen=True)
class CompressedSpec:
    heads: int
    head_dim: int  # of the one vector that is both key and value, for all heads
    rope_dim: int  # a head's last dimensions turn, in pairs of neighbours
    window: int
    query_rank: int
    output_groups: int  # each group of heads is projected to `output_rank` by itself
    output_rank: int
    ratios: tuple[int, ...]  # each layer's tokens for one entry, or 0 if it has only the window
    indexed: frozenset[int]  # these layers attend only to the `top_k` entries that their indexer selects
    index_heads: int
    index_dim: int
    top_k: int
    streams: StreamSpec
    hashed: frozenset[int]  # in these layers, a table of token ids chooses the experts

    def compressors(self, layer: int) -> dict[Owner, int]:
        """The width of each kind of entry that the layer makes."""
        if layer in self.indexed:
            return {"compressor": self.head_dim, "indexer": self.index_dim}
        return {"compressor": self.head_dim} if self.ratios[layer] else {}

    def series(self, layer: int) -> int:
        """With two, entries overlap: each also takes a first series of values from the tokens before."""
        return 2 if layer in self.indexed else 1

    def parameters(self, layer: int, hidden: int) -> int:
        """Of the layer's attention and hyper-connections."""
        queries = self.heads * self.head_dim + (layer in self.indexed) * self.index_heads * self.index_dim
        outer = self.query_rank + self.head_dim + self.output_groups * self.output_rank
        return hidden * outer + self.query_rank * queries + self.unquantized_parameters(layer, hidden)

    def unquantized_parameters(self, layer: int, hidden: int) -> int:
        """Those of `parameters` that are always served in 16 bits or more."""
        count = self.streams.count
        outputs = 2 * self.series(layer) * sum(self.compressors(layer).values())
        outputs += (layer in self.indexed) * self.index_heads + 2 * (2 + count) * count**2
        return hidden * outputs + self.heads * self.head_dim * self.output_rank

    def cache_groups(self, frees_windows: bool, element_bytes: int) -> CompressedGroups:
        """The first group has all entries. Window parts fill as few pages of that size as they can."""
        parts = [part for layer in range(len(self.ratios)) for part in self._parts(layer)]
        entries = [part for part in parts if not part.window]
        groups = [entries if entries and frees_windows else parts]

        def size(members: list[CachePart]) -> float:
            return sum(part.width * part.value_bytes(element_bytes) / part.ratio for part in members)

        rest = sorted((part for part in parts if part not in groups[0]), key=lambda part: -size([part]))
        room = max(size(groups[0]), size(rest[:1]))
        for part in rest:
            alike = (each for each in groups[1:] if each[0].window == part.window)
            if roomy := next((each for each in alike if size([*each, part]) <= room), None):
                roomy.append(part)
            else:
                groups.append([part])
        windows = (None, *(each[0].window for each in groups[1:]))
        places = dict.fromkeys(range(len(self.ratios)), (0, 0))
        in_order = tuple(tuple(sorted(each, key=lambda part: part.layer)) for each in groups)
        return CompressedGroups(windows, (1,) * len(groups), places, in_order)

    def _parts(self, layer: int) -> list[CachePart]:
        parts = [CachePart(layer, "window", None, self.head_dim, 1, self.window)]
        ratio, series = self.ratios[layer], self.series(layer)
        for owner, width in self.compressors(layer).items():
            parts.append(CachePart(layer, owner, None, width, ratio, None))
            parts += [CachePart(layer, owner, each, 2 * width, 1, series * ratio) for each in range(series)]
        return parts

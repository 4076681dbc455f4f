"""The order of bytes in the KV pool. A page has one cache group's KV, or a part of one recurrent state."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import ClassVar

MOST_PADDING = 0.2  # unused bytes in the pages of all groups, as a share of the used ones
STATE_BYTES = 4  # recurrent state is counted in float32

Windows = tuple[int | None, ...]  # of each cache group; None for full attention, which comes first


@dataclass(frozen=True)
class Shard:
    """One rank's place among the tensor-parallel ranks of a model and, for KV, in its pipeline."""

    rank: int = 0
    size: int = 1
    stage: int = 0
    stages: int = 1

    @staticmethod
    def all(ranks: int, stages: int) -> list["Shard"]:
        """Of an attention set with so many ranks in all, in their order: the last stage comes first."""
        size = ranks // stages
        return [Shard(rank, size, stage, stages) for stage in reversed(range(stages)) for rank in range(size)]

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
    """A page of one cache group: [layer, kv_head, k|v, token, dim]. It travels as one range."""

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
class StateLayout:
    """One request's recurrent state: a run of floats that is cut into as many pages as it takes.

    First come the matrices, [layer, head, value dim, key dim], in `matrix_dtype`.

    Then come each layer's and head's pending updates, which spare a GPU's decodes most writes of the matrix.
    The true matrix is the stored one after S = decay * S + outer(update, key) for each of them. They are the
    keys [token, key dim], the updates [token, value dim], their number once for each row of the matrix
    (so that rows can advance independently), the decays [token], and padding.

    Last come the latest inputs of the convolutions, [layer, tap, channel], oldest tap first. The channels are
    the queries, the keys and then the values.
    """

    layers: int
    heads: int
    key_heads: int  # each serves heads / key_heads consecutive heads, with a query and a key
    key_dim: int
    value_dim: int
    taps: int  # one fewer than the convolution's width
    matrix_dtype: str = "float32"
    pending_tokens: int = (
        3  # the next token has the matrix rewritten; more cost more arithmetic than they save
    )

    @property
    def matrix_floats(self) -> int:
        """Of one layer."""
        return self.heads * self.value_dim * self.key_dim // (1 if self.matrix_dtype == "float32" else 2)

    @property
    def pending_floats(self) -> int:
        """Of one head. A multiple of the key's length, so that no key lies across two pages."""
        floats = self.pending_tokens * (self.key_dim + self.value_dim + 1)
        return floats and -(-(floats + self.value_dim) // self.key_dim) * self.key_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def total_bytes(self) -> int:
        return self.conv_inputs(self.layers).start * STATE_BYTES

    def matrices(self, layer: int) -> range:
        return range(layer * self.matrix_floats, (layer + 1) * self.matrix_floats)

    def pending(self, layer: int) -> range:
        first, each = self.matrices(self.layers).start, self.heads * self.pending_floats
        return range(first + layer * each, first + (layer + 1) * each)

    def conv_inputs(self, layer: int) -> range:
        first, each = self.pending(self.layers).start, self.channels * self.taps
        return range(first + layer * each, first + (layer + 1) * each)

    def segments(self) -> list[tuple[int, int]]:
        """The layer and bytes of each consecutive part that tensor parallelism divides evenly."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        kinds = [self.matrix_floats], [self.heads * self.pending_floats], [keys, keys, values] * self.taps
        layers = range(self.layers)
        return [(layer, count * STATE_BYTES) for floats in kinds for layer in layers for count in floats]

    def of(self, shard: Shard) -> "StateLayout":
        return replace(self, heads=self.heads // shard.size, key_heads=self.key_heads // shard.size)


@lru_cache(64)
def stage_layers(cuts: tuple[int, ...], stages: int) -> list[range]:
    """Each stage's layers, as even as `cuts` allows: the layers at which a stage may begin, then their count.

    The last stage also runs the LM head, so it is never the one with a layer more.
    """
    chosen = [0]
    for stage in range(1, stages):
        even = -(-cuts[-1] * stage // stages)
        allowed = range(chosen[-1] + 1, len(cuts) - (stages - stage))
        chosen.append(min((abs(cuts[index] - even), index) for index in allowed)[1])
    return [range(cuts[first], cuts[last]) for first, last in pairwise([*chosen, -1])]


@dataclass(frozen=True)
class LayerMap:
    """Where a model's layers lie in its pages and its state, so that pipeline stages can divide them."""

    cuts: tuple[int, ...]  # as in `stage_layers`
    # Both are indexed by layer, with one more entry for the end.
    kv_before: tuple[tuple[int, ...], ...]  # for each cache group: the bytes of one head in earlier layers
    states_before: tuple[int, ...]  # the earlier recurrent layers

    def share(self, before: Sequence[int], shard: Shard) -> range:
        layers = stage_layers(self.cuts, shard.stages)[shard.stage]
        return range(before[layers.start], before[layers.stop])


@dataclass(frozen=True)
class PoolLayout:
    """What the pages of one region may hold. All are of one size, so any page can serve any purpose."""

    groups: tuple[KVLayout, ...]  # a drafter's regions have only the first
    state: StateLayout | None = None
    layers: LayerMap | None = None  # without it, as for a drafter, the last stage has everything
    state_room: int = 0  # the bytes of the largest stage's state, since all stages use the same pages

    @staticmethod
    def opaque(page_bytes: int, groups: int = 1) -> "PoolLayout":
        """For pages whose contents are simulated."""
        return PoolLayout((KVLayout(page_bytes, 1, 1, 1, 1, parts=1),) * groups)

    @property
    def page_bytes(self) -> int:
        return max(group.page_bytes for group in self.groups)

    @property
    def state_pages(self) -> int:
        """It differs between tensor-parallel sizes where KV heads are replicated, since state never is."""
        return -(-max(self.state.total_bytes, self.state_room) // self.page_bytes) if self.state else 0

    def handoff_bytes(self, pages: Sequence[int]) -> int:
        """Of a hand-off with so many pages in each group."""
        kv = sum(count * group.page_bytes for count, group in zip(pages, self.groups, strict=False))
        return kv + (self.state.total_bytes if self.state else 0)

    def of(self, shard: Shard) -> "PoolLayout":
        """The layout of one rank's pool. Its pages are equally large in every stage."""
        groups, state = tuple(group.of(shard) for group in self.groups), self.state and self.state.of(shard)
        if shard.stages == 1 or not self.layers:
            return PoolLayout(groups, state)
        stages = [replace(shard, stage=stage) for stage in range(shard.stages)]
        most = [max(len(self.kv_share(group, each)) for each in stages) for group in range(len(groups))]
        groups = tuple(replace(kv, layers=-(-n // kv.head_bytes)) for kv, n in zip(groups, most, strict=True))
        if not state:
            return PoolLayout(groups)
        states = [replace(state, layers=len(self.state_share(each))) for each in stages]
        return PoolLayout(groups, states[shard.stage], state_room=max(each.total_bytes for each in states))

    def kv_share(self, group: int, shard: Shard) -> range:
        """A stage's part of a page of this group, in bytes of one head."""
        if self.layers:
            return self.layers.share(self.layers.kv_before[group], shard)
        kv = self.groups[group]
        return range(kv.layers * kv.head_bytes if shard.stage == shard.stages - 1 else 0)

    def state_share(self, shard: Shard) -> range:
        """A stage's recurrent layers, counted among those alone."""
        if self.layers:
            return self.layers.share(self.layers.states_before, shard)
        return range(self.state.layers if self.state and shard.stage == shard.stages - 1 else 0)


@dataclass(frozen=True)
class LayerGroups:
    """How a model's attention layers are divided into cache groups, whose pages are about equally large."""

    windows: Windows
    sizes: tuple[int, ...]  # the layers for which each group's pages have room
    places: dict[int, tuple[int, int]]  # by layer: its group, and its index in that group's pages
    resume_tokens: ClassVar[int] = 0  # if set, windows are cached only at resume points, this far apart

    @staticmethod
    def of(
        windows: Mapping[int, int | None], widths: Mapping[int | None, int] | None = None
    ) -> "LayerGroups":
        """From each layer's window and, if they differ, the size of a token's KV in a layer of each window.

        Groups are as large as can be with little padding. Those of full attention have none, because their
        pages are the ones that add up in a long context.
        """
        counts = Counter(windows.values())
        kinds = sorted(counts, key=lambda window: window or 0)
        width = widths or dict.fromkeys(kinds, 1)
        used = sum(counts[kind] * width[kind] for kind in kinds)

        def fitting(page: int, kind: int | None) -> int:
            return min(max(1, page // width[kind]), counts[kind])

        def padding(page: int) -> float:
            return max(MOST_PADDING, sum(-(-counts[k] // fitting(page, k)) for k in kinds) * page / used - 1)

        first = counts[kinds[0]]
        pages = [size * width[kinds[0]] for size in range(first, 0, -1) if not first % size]
        page = min([each for each in pages if each >= max(width.values())] or pages[:1], key=padding)
        groups: list[int | None] = []
        places = {}
        for kind in kinds:
            # Layers go to the groups in turn, so that each pipeline stage has a like part of every group.
            among = -(-counts[kind] // fitting(page, kind))
            for count, layer in enumerate(layer for layer, window in windows.items() if window == kind):
                places[layer] = len(groups) + count % among, count // among
            groups += [kind] * among
        return LayerGroups(tuple(groups), tuple(fitting(page, kind) for kind in groups), places)

    def before(self, group: int, layer: int) -> int:
        """How many of the group's layers come before this one."""
        return sum(each < layer and place[0] == group for each, place in self.places.items())


def window_pages(window: int, page_size: int) -> int:
    """The most pages that so many consecutive tokens can touch."""
    return -(-(window - 1) // page_size) + 1


def request_pages(windows: Windows, page_size: int, tokens: int, state_pages: int = 0) -> int:
    """The fewest pages in which a request of this length can run, with room for one snapshot of its state."""
    pages = -(-tokens // page_size)
    kv = sum(min(pages, window_pages(window, page_size)) if window else pages for window in windows)
    return kv + 2 * state_pages


@lru_cache(64)
def pool_tokens(windows: Windows, page_size: int, pages: int, state_pages: int = 0) -> int:
    """A pool's size in tokens: the longest request that it holds, and no more than its pages' tokens."""
    lengths = range(page_size, pages * page_size + 1, page_size)
    needs = partial(request_pages, windows, page_size, state_pages=state_pages)
    return page_size * bisect.bisect_right(lengths, pages, key=needs)

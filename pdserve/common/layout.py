"""The order of bytes in the KV pool: [page, layer, kv_head, k|v, token, dim]."""

from dataclasses import dataclass, replace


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
    """A page contains every layer and is contiguous, so it travels as one range."""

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

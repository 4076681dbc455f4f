"""The order of bytes in the KV pool: [page, layer, kv_head, k|v, token, dim]."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVLayout:
    """A page holds every layer and is contiguous, so it travels as one range."""

    layers: int
    kv_heads: int
    page_size: int
    head_dim: int
    element_bytes: int

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.page_size * self.head_dim * self.element_bytes

    def shape(self, pages: int) -> tuple[int, ...]:
        return (pages, self.layers, self.kv_heads, 2, self.page_size, self.head_dim)

"""A model as the planner sees it: its config, and the precision that it is served in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from pdserve.common.layout import LayerGroups, PoolLayout, Shard, stage_layers
from pdserve.models.formats.sizing import layer_bytes
from pdserve.models.spec import ModelSpec
from pdserve.sim.config import Parallel
from pdserve.sim.profile import CacheShape, ModelShape


@dataclass(frozen=True)
class PlannedModel:
    spec: ModelSpec
    quantization: str | None = None  # the flag
    has_fp8_kv: bool = False
    value_bytes: int = 2

    @property
    def kv_value_bytes(self) -> int:
        return 1 if self.has_fp8_kv else self.value_bytes

    @cached_property
    def groups(self) -> LayerGroups:
        return self.spec.cache_groups(element_bytes=self.kv_value_bytes)

    @cached_property
    def _cuts(self) -> tuple[int, ...]:
        return self.spec.cuts

    @cached_property
    def layout(self) -> Callable[[int], PoolLayout]:
        """By page size. A search asks for it thousands of times."""
        return cache(lambda size: self.spec.pool_layout(self.groups, size, self.kv_value_bytes))

    def cache(self, parallel: Parallel, page_size: int, pages: int) -> CacheShape:
        layout = self.layout(page_size)
        share = layout.of(Shard(0, parallel.attn_tp)).page_bytes / layout.page_bytes
        resume = self.groups.resume_tokens
        return CacheShape(layout, self.groups.windows, pages, share * self.stage_share(parallel), resume)

    def stage_share(self, parallel: Parallel) -> float:
        """Of the layers, in the longest pipeline stage."""
        return max(map(len, stage_layers(self._cuts, parallel.pp_size))) / self.spec.layers

    @property
    def kv_bytes_per_token(self) -> int:
        """Of a token that is still within every window."""
        return sum(group.page_bytes for group in self.layout(64).groups) // 64

    @property
    def attention_bound(self) -> int | None:
        """The context beyond which its window or sparse layers attend to no more keys."""
        if (compressed := self.spec.compressed) and compressed.indexed:
            return compressed.top_k * compressed.ratios[min(compressed.indexed)]
        return self.spec.indexer.top_k if self.spec.indexer else self.spec.window

    @property
    def shape(self) -> ModelShape:
        spec, wide = self.spec, self.value_bytes
        traits = {
            "layers with different head sizes or KV heads": len(spec.head_shapes) > 1,
            "sparse attention": spec.indexer,
            "compressed attention": spec.compressed,
            "recurrent layers": spec.recurrent,
            "a mix of sliding-window and full attention": len(set(self.groups.windows)) > 1,
        }
        return ModelShape(
            spec.layers,
            spec.heads,
            spec.kv_heads,
            spec.hidden * wide,
            layer_bytes(spec, self.quantization, wide) + spec.embedding_parameters * wide,
            spec.window,
            spec.experts is not None,
            [trait for trait, has in traits.items() if has],
        )

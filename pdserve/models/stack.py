"""A model's stack of layers: which blocks each one has, and where its cache lies in a page."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import Tensor

from pdserve.common.layout import LayerGroups
from pdserve.kernels.interface import Batch
from pdserve.models.blocks import BuildContext, GroupedQueryBlock, LatentBlock, MlpBlock
from pdserve.models.experts.block import ExpertBlock
from pdserve.models.gemma4 import Gemma4FeedForward, SharedKvBlock
from pdserve.models.pipeline import Stage
from pdserve.models.recurrent import BLOCKS
from pdserve.models.sparse import SparseLatentBlock
from pdserve.models.spec import GroupedQuerySpec, LatentSpec, RecurrentSpec

Mixer = Callable[[Tensor, Tensor, Batch], None]  # of the hidden states, the layer's cache and the batch
FeedForward = Callable[[Tensor], None]
Layer = tuple[Mixer | None, FeedForward | None]
CacheKind = tuple[int, int | None]  # a cache group, and a window


class Stack(Protocol):
    kinds: dict[int, CacheKind]  # of each layer that reads a single page table

    def renamed(self, context: BuildContext) -> BuildContext:
        """A context that finds the checkpoint's tensors under the names that Transformers gives them."""

    def layer(self, context: BuildContext, index: int, earlier: Sequence[Layer]) -> Layer: ...

    def caches(self, pool: Tensor, page_size: int) -> list[Tensor]:
        """Each layer's view of the pool, whose first axis is the page."""

    def begin(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The residual stream, from the tokens' embeddings. Layers change it in place."""

    def end(self, hidden: Tensor) -> None:
        """Leave the last hidden states in `hidden`."""


class PlainStack:
    """Layers that add to one residual stream."""

    def __init__(self, context: BuildContext, groups: LayerGroups, stage: Stage) -> None:
        self._spec, self._groups, self._stage = context.spec, groups, stage
        self._shard = stage.kv_shard(context.group.shard)
        sources = {layer: context.spec.kv_source(layer) for layer in stage.layers}
        self._kv_sources = {layer: source for layer, source in sources.items() if source is not None}
        self.kinds = {
            layer: (groups.places[layer][0], window)
            for layer, window in context.spec.layer_windows.items()
            if layer in stage.layers
        }
        self.kinds |= {layer: self.kinds[source] for layer, source in self._kv_sources.items()}

    def renamed(self, context: BuildContext) -> BuildContext:
        return context

    def layer(self, context: BuildContext, index: int, earlier: Sequence[Layer]) -> Layer:
        name, layer = f"model.layers.{index}", self._spec.layer(index)
        mixer: Mixer | None = None
        match layer.mixer:
            case GroupedQuerySpec() if (source := self._kv_sources.get(index)) is not None:
                mixer = SharedKvBlock(context, name, cast(GroupedQueryBlock, earlier[source][0]))
            case GroupedQuerySpec():
                mixer = GroupedQueryBlock(context, name, layer.mixer)
            case LatentSpec() if layer.mixer.indexer:
                mixer = SparseLatentBlock(context, name, layer.mixer, index)
            case LatentSpec():
                mixer = LatentBlock(context, name, layer.mixer)
            case RecurrentSpec():
                own = replace(layer.mixer, layers=layer.mixer.layers.intersection(self._stage.layers))
                mixer = BLOCKS[own.rule](context, name, own, sorted(own.layers).index(index))
        if not layer.has_mlp:
            return mixer, None
        if self._spec.layer_scalars:
            return mixer, Gemma4FeedForward(context, name, index)
        if layer.experts:  # trainers send all experts last
            return mixer, context.loader.units.part(ExpertBlock, context, name, layer.experts)
        return mixer, MlpBlock(context, name)

    def caches(self, pool: Tensor, page_size: int) -> list[Tensor]:
        own, flat = self._stage.layers, pool.flatten(1)
        if self._spec.indexer:
            columns = self._spec.latent_columns()
            starts = {layer: (columns[layer].start - columns[own.start].start) * page_size for layer in own}
            parts = {n: flat[:, at : at + len(columns[n]) * page_size] for n, at in starts.items()}
            views = {layer: part.view(len(pool), 1, 1, page_size, -1) for layer, part in parts.items()}
            return [views.get(layer, flat) for layer in range(self._spec.layers)]
        layout = self._spec.pool_layout(self._groups, page_size, pool.itemsize).of(self._shard)
        groups = [
            flat[:, : each.page_bytes // pool.itemsize].view(each.shape(len(pool))) for each in layout.groups
        ]
        views = {
            layer: groups[group][:, index - self._groups.before(group, own.start)]
            for layer, (group, index) in self._groups.places.items()
            if layer in own
        }
        views |= {layer: views[source] for layer, source in self._kv_sources.items()}
        if recurrent := self._spec.recurrent:
            views |= {layer: flat.view(torch.float32) for layer in recurrent.layers.intersection(own)}
        return [views.get(layer, flat) for layer in range(self._spec.layers)]

    def begin(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        return hidden

    def end(self, hidden: Tensor) -> None:
        pass

"""The decoder-only transformer: the embedding, a pass through its stack of layers, and the LM head."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pdserve.common.layout import LayerGroups
from pdserve.kernels.interface import Attention, Batch, Linear, Norm
from pdserve.models.blocks import BuildContext, GroupedQueryBlock, LatentBlock
from pdserve.models.compressed.spec import CompressedGroups
from pdserve.models.compressed.stack import StreamStack
from pdserve.models.experts.overlap import TwoBatchOverlap
from pdserve.models.gemma4 import PerLayerEmbedding
from pdserve.models.interface import LayerCallback
from pdserve.models.loading.even_routing import dummy_embedding_scale
from pdserve.models.pipeline import Stage
from pdserve.models.recurrent import RecurrentBlock
from pdserve.models.stack import Layer, PlainStack, Stack
from pdserve.models.vision.inputs import ImageInputs


def _run_layer(layer: Layer, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
    attend, feed_forward = layer
    if attend:
        attend(hidden, cache, batch)
    if feed_forward:
        feed_forward(hidden)


def _embedding(context: BuildContext) -> Tensor:
    spec = context.spec
    rows = context.vocab_shard(f"model.{spec.names.embedding}.weight", spec.vocab_size)
    return rows.mul_(dummy_embedding_scale(spec)) if context.loader.is_dummy else rows


class Decoder:
    def __init__(
        self,
        context: BuildContext,
        groups: LayerGroups | None = None,
        stage: Stage | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        """Without `groups`, a page has every layer, and none is given back."""
        self.spec = spec = context.spec
        self.groups = groups = groups or spec.cache_groups(frees_windows=False)
        self.kernels, self.group = context.kernels, context.group
        self.stage = stage = stage or Stage(range(spec.layers))
        self._stack: Stack = (
            StreamStack(context, groups, stage)
            if isinstance(groups, CompressedGroups)
            else PlainStack(context, groups, stage)
        )
        context = self._stack.renamed(context)
        copies = replace(context, loader=stage.for_copies(context.loader))
        self._vocabulary = self.group.shard.part(spec.vocab_size)
        unit = context.loader.units.part  # an update of the weights replaces one unit at a time
        self.embedding = unit(_embedding, copies)
        self._per_layer_embedding = PerLayerEmbedding(copies) if spec.per_layer_input else None
        self._carried, self.dispatch = context.carried, context.dispatch
        self._overlap = None
        if context.dispatch and context.dispatch.overlaps:
            self._overlap = TwoBatchOverlap(context, lambda batch: self.on_batch(batch))
        self.layers: list[Layer] = []
        for index in range(spec.layers):
            is_ours = index in stage.layers
            self.layers.append(
                unit(self._stack.layer, context, index, self.layers) if is_ours else (None, None)
            )
        self.final_norm = copies.norm(f"model.{spec.names.final_norm}", spec.hidden)
        tied = spec.tied_embeddings or (
            spec.head_is_optional and not context.loader.source.has("lm_head.weight")
        )
        self._head = Linear(
            self.embedding
            if tied or not stage.is_last
            else unit(context.vocab_shard, "lm_head.weight", spec.vocab_size)
        )
        # Rounded to the activations' dtype, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale or 1, dtype=self.embedding.dtype))
        # Layers of one cache group and one window share a batch, with its page table and its attention plan.
        self._kinds = self._stack.kinds
        mixers = [mixer for mixer, _ in self.layers]
        self._attentions = {
            self._kinds[layer]: mixer.attention
            for layer, mixer in enumerate(mixers)
            if isinstance(mixer, GroupedQueryBlock | LatentBlock)
        }
        self._recurrences = {
            layer: mixer.core for layer, mixer in enumerate(mixers) if isinstance(mixer, RecurrentBlock)
        }
        # Dispatch has agreed on its sizes with other ranks, and per-layer inputs have a row for every token.
        is_prunable = stage.is_last and not (self.dispatch or spec.per_layer_input)
        is_prunable &= type(mixers[-1]) in (GroupedQueryBlock, LatentBlock)
        self._pruned_layer = spec.layers - 1 if is_prunable else None
        # Hooks on the residual stream, by the index of the layer that it is about to enter.
        # Where there are several streams, a hook gets them all: [tokens, stream, hidden].
        self.taps: dict[int, Callable[[Tensor], None]] = stage.taps
        self.on_batch: Callable[[Batch], None] = lambda batch: None  # adapters group its tokens
        self.images = images

    def forward(
        self,
        tokens: Tensor,
        hidden: Tensor,
        batch: Batch,
        caches: list[Tensor],
        on_layer: LayerCallback | None = None,
    ) -> None:
        """Fill `hidden` with the last hidden states of the tokens, or at least of `batch.output_rows`."""
        if self._overlap:
            return self._overlap.run(self._forward, tokens, hidden, batch, caches, on_layer, self.taps)
        self._forward(tokens, hidden, batch, caches, on_layer)

    def _forward(
        self,
        tokens: Tensor,
        hidden: Tensor,
        batch: Batch,
        caches: list[Tensor],
        on_layer: LayerCallback | None,
    ) -> None:
        self.on_batch(batch)
        if self.dispatch:
            self.dispatch.begin(batch)
        self.embed(tokens, hidden)
        if self.spec.embedding_scale:
            hidden *= self._embedding_scale
        if self.images:
            tokens, batch = self.images.begin(tokens, hidden, batch)
        if self._per_layer_embedding:
            self._per_layer_embedding(tokens, hidden)
        residual = self._stack.begin(tokens, hidden)
        self.stage.receive(residual, self.taps)
        tables, batches = (batch.page_table, *batch.window_tables), {}
        for kind, attention in self._attentions.items():
            batches[kind] = replace(batch, page_table=tables[kind[0]], plan=None)
            if self.images:
                batches[kind].lookahead = self.images.lookahead(batch, has_window=kind[1] is not None)
            if isinstance(attention, Attention):
                self.kernels.prepare(batches[kind], attention)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if (tap := self.taps.get(index)) and index in self.stage.layers:
                tap(residual)
            own = batches[self._kinds[index]] if index in self._kinds else batch
            if index == self._pruned_layer and batch.output_rows is not None:
                self._run_pruned(layer, hidden, cache, own, batch.output_rows)
            else:
                _run_layer(layer, hidden, cache, own)
            if self.images and index in self.stage.layers:
                self.images.after_layer(index, hidden, batch)
            if on_layer:  # after the layer's last collective, so every rank has stored its KV
                on_layer(index + 1)
        self.stage.send(residual)
        if self.stage.is_last and (tap := self.taps.get(len(self.layers))):
            tap(residual)
        self._stack.end(hidden)
        self._carried.clear()

    def _run_pruned(self, layer: Layer, hidden: Tensor, cache: Tensor, batch: Batch, rows: Tensor) -> None:
        """Store every token's KV, and run the rest of the last layer only for the rows that will be read."""
        mixer = cast(GroupedQueryBlock | LatentBlock, layer[0])
        # The cache cannot hold a NaN, so the token's hidden state has to show it.
        faults = 0 * mixer.store(hidden, cache, batch).sum(1, dtype=torch.float32)
        if len(rows):
            kept, decodes = hidden.index_select(0, rows), batch.as_decodes(rows)
            self.on_batch(decodes)
            if isinstance(mixer.attention, Attention):
                self.kernels.prepare(decodes, mixer.attention)
            _run_layer(layer, kept, cache, decodes)
            hidden.index_copy_(0, rows.long(), kept)
        hidden[:, 0].add_(self.group.all_reduce(faults))

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        """A multi-token head shares the LM head, and brings its own final norm."""
        ours = self.kernels.norm_linear(hidden, norm or self.final_norm, self._head)
        if cap := self.spec.logit_soft_cap:
            ours.div_(cap).tanh_().mul_(cap)
        return self.group.all_gather(ours)[:, : self.spec.vocab_size].contiguous()

    def final_states(self, hidden: Tensor) -> Tensor:
        return self.kernels.normalize(hidden, self.final_norm)

    def reserve_rounds(self, tokens: int) -> None:
        """Prepare for tentative batches of up to so many tokens."""
        for recurrence in self._recurrences.values():
            recurrence.reserve(tokens)

    def accept(self, batch: Batch, caches: list[Tensor]) -> None:
        """Advance recurrent state over the last tentative batch, its chunks cut to what was accepted."""
        for layer, recurrence in self._recurrences.items():
            recurrence.accept(caches[layer], batch)

    def warm_up(self, caches: list[Tensor]) -> None:
        if self.spec.indexer:  # every step runs the same kernels, so the runner's warm-up misses none
            return
        by_window = {window or 0: layer for layer, (_, window) in self._kinds.items()}
        for _, layer in sorted(by_window.items()):  # full attention first: it decides whether cuDNN is used
            self.kernels.warm_up(self._attentions[self._kinds[layer]], caches[layer], self.embedding.dtype)

    def caches(self, pool: Tensor, page_size: int) -> list[Tensor]:
        return self._stack.caches(pool, page_size)

    def embed(self, tokens: Tensor, hidden: Tensor) -> None:
        if self.group.shard.size == 1:
            torch.index_select(self.embedding, 0, tokens, out=hidden)
            return
        rows = tokens - self._vocabulary.start
        clamped = rows.clamp(0, len(self.embedding) - 1)
        self.group.all_reduce(torch.mul(self.embedding[clamped], (rows == clamped)[:, None], out=hidden))

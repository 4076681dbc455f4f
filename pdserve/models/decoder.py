"""The decoder-only transformer. Architectures differ only in their `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.common.layout import LayerGroups
from pdserve.kernels.interface import Attention, Batch, Linear
from pdserve.models.blocks import BuildContext, ExpertBlock, GroupedQueryBlock, LatentBlock, MlpBlock

LayerCallback = Callable[[int], None]  # called with the number of layers queued so far


class Decoder:
    def __init__(self, context: BuildContext, groups: LayerGroups | None = None) -> None:
        """Without `groups`, a page has every layer, and none is given back."""
        self.spec = spec = context.spec
        self.groups = groups or LayerGroups.of([None] * spec.layers)
        self.kernels, self.group = context.kernels, context.group
        self._vocabulary = self.group.shard.part(spec.vocab_size)
        self.embedding = context.vocab_shard("model.embed_tokens.weight", spec.vocab_size)
        self.layers = [self._layer(context, index) for index in range(spec.layers)]
        self._final_norm = context.norm("model.norm", spec.hidden)
        self._head = Linear(
            self.embedding if spec.tied_embeddings else context.vocab_shard("lm_head.weight", spec.vocab_size)
        )
        # Layers of one cache group and one window share a batch, with its page table and its attention plan.
        self._kinds = [
            (group, window) for (group, _), window in zip(self.groups.places, spec.layer_windows, strict=True)
        ]
        self._attentions = {
            kind: block.attention for kind, (block, _) in zip(self._kinds, self.layers, strict=True)
        }
        # Hooks on the residual stream, by the index of the layer that it is about to enter.
        self.taps: dict[int, Callable[[Tensor], None]] = {}

    def forward(
        self,
        tokens: Tensor,
        hidden: Tensor,
        batch: Batch,
        caches: list[Tensor],
        on_layer: LayerCallback | None = None,
    ) -> None:
        """Fill `hidden` with the tokens' last hidden states."""
        self.embed(tokens, hidden)
        tables, batches = (batch.page_table, *batch.window_tables), {}
        for kind, attention in self._attentions.items():
            batches[kind] = replace(batch, page_table=tables[kind[0]], plan=None)
            if isinstance(attention, Attention):
                self.kernels.prepare(batches[kind], attention)
        for index, ((attend, feed_forward), cache) in enumerate(zip(self.layers, caches, strict=True)):
            if tap := self.taps.get(index):
                tap(hidden)
            attend(hidden, cache, batches[self._kinds[index]])
            feed_forward(hidden)
            if on_layer:  # after the layer's last collective, so every rank has stored its KV
                on_layer(index + 1)
        if tap := self.taps.get(len(self.layers)):
            tap(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        ours = self.kernels.norm_linear(hidden, self._final_norm, self._head)
        return self.group.all_gather(ours)[:, : self.spec.vocab_size].contiguous()

    def warm_up(self, cache: Tensor) -> None:
        for attention in {window: each for (_, window), each in self._attentions.items()}.values():
            self.kernels.warm_up(attention, cache, self.embedding.dtype)

    def caches(self, pool: Tensor) -> list[Tensor]:
        """Each layer's view of the KV pool."""
        return [pool[:, index] for _, index in self.groups.places]

    def embed(self, tokens: Tensor, hidden: Tensor) -> None:
        if self.group.shard.size == 1:
            torch.index_select(self.embedding, 0, tokens, out=hidden)
            return
        rows = tokens - self._vocabulary.start
        clamped = rows.clamp(0, len(self.embedding) - 1)
        self.group.all_reduce(torch.mul(self.embedding[clamped], (rows == clamped)[:, None], out=hidden))

    def _layer(
        self, context: BuildContext, index: int
    ) -> tuple[GroupedQueryBlock | LatentBlock, MlpBlock | ExpertBlock]:
        name, latent, experts = f"model.layers.{index}", self.spec.latent, self.spec.experts
        return (
            LatentBlock(context, name, latent)
            if latent
            else GroupedQueryBlock(context, name, window=self.spec.layer_windows[index]),
            ExpertBlock(context, name, experts)
            if experts and index in experts.layers
            else MlpBlock(context, name),
        )

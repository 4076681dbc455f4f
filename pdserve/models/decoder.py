"""The decoder-only transformer. Architectures differ only in their `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.common.layout import LayerGroups
from pdserve.kernels.interface import Attention, Batch, Linear
from pdserve.models.blocks import BuildContext, ExpertBlock, GroupedQueryBlock, LatentBlock, MlpBlock
from pdserve.models.spec import GroupedQuerySpec, LatentSpec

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
        tied = spec.tied_embeddings or (
            spec.head_is_optional and not context.loader.source.has("lm_head.weight")
        )
        self._head = Linear(
            self.embedding if tied else context.vocab_shard("lm_head.weight", spec.vocab_size)
        )
        # Rounded to the activations' dtype, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale or 1, dtype=self.embedding.dtype))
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
        if self.spec.embedding_scale:
            hidden *= self._embedding_scale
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
        if cap := self.spec.logit_soft_cap:
            ours.div_(cap).tanh_().mul_(cap)
        return self.group.all_gather(ours)[:, : self.spec.vocab_size].contiguous()

    def warm_up(self, cache: Tensor) -> None:
        by_window = {window or 0: each for (_, window), each in self._attentions.items()}
        for window in sorted(by_window):  # full attention first, because it decides whether cuDNN is used
            self.kernels.warm_up(by_window[window], cache, self.embedding.dtype)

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
        name, layer = f"model.layers.{index}", self.spec.layer(index)
        mixer: GroupedQueryBlock | LatentBlock
        match layer.mixer:
            case GroupedQuerySpec():
                mixer = GroupedQueryBlock(context, name, layer.mixer)
            case LatentSpec():
                mixer = LatentBlock(context, name, layer.mixer)
        return mixer, ExpertBlock(context, name, layer.experts) if layer.experts else MlpBlock(context, name)

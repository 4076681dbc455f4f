"""Sparse latent attention (DeepSeek's DSA): a small indexer selects the tokens that each token attends to."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.interface import Batch, Indexer, Linear
from pdserve.models.blocks import BuildContext, LatentBlock
from pdserve.models.spec import IndexerSpec, LatentSpec

KEY_NORM_EPS = 1e-6  # whatever the config says of the other norms


class Selector:
    """A layer's indexer. Every rank has all of it, so all select the same tokens with no collective."""

    def __init__(self, context: BuildContext, name: str, spec: IndexerSpec, query_rank: int) -> None:
        loader, hidden, dim, rotated = (
            context.loader,
            context.spec.hidden,
            spec.head_dim,
            context.spec.head_dim,
        )
        order = torch.arange(dim, device=loader.device)
        if spec.interleaved:  # so that rope pairs halves and not neighbours
            order = torch.cat([order[:rotated:2], order[1:rotated:2], order[rotated:]])
        queries = loader.linear(f"{name}.wq_b", spec.heads * dim, query_rank, loader.replicated)
        self.queries = queries.rows(
            (dim * torch.arange(spec.heads, device=loader.device)[:, None] + order).flatten()
        )
        # Checkpoints quantise the first and not the second. Both are small, so one 16-bit matmul does them.
        key = loader.tensor(f"{name}.wk.weight", dim, hidden)[order]
        weights = loader.tensor(f"{name}.weights_proj.weight", spec.heads, hidden)
        self.key_weights = Linear(torch.cat([key, weights]))
        gain, bias = (
            loader.tensor(f"{name}.k_norm.{part}", dim, dtype=torch.float32)[order]
            for part in ("weight", "bias")
        )
        cos_sin = context.cos_sin(context.spec.rope, rotated)
        self.indexer = Indexer(spec.heads, spec.top_k, gain, bias, KEY_NORM_EPS, cos_sin)


class SparseLatentBlock(LatentBlock):
    """Its part of a page has all the tokens' latents and then, if it has an indexer, all their index keys."""

    def __init__(self, context: BuildContext, layer: str, latent: LatentSpec, index: int) -> None:
        super().__init__(context, layer, latent)
        assert latent.indexer and latent.query_rank
        self._carried, self._latent_width = context.carried, latent.rank + context.spec.head_dim
        self._backend, self._selector = context.kernels, None
        if index not in latent.indexer.shared:
            name = f"{layer}.self_attn.indexer"
            self._selector = Selector(context, name, latent.indexer, latent.query_rank)

    def attend(
        self, hidden: Tensor, query_latent: Tensor, q: Tensor, compressed: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        kernels, (latents, keys) = self._backend, self._divide(cache)
        if selector := self._selector:
            assert self.query_up
            queries = kernels.norm_linear(query_latent, self.query_up[0], selector.queries)
            key_weights = kernels.norm_linear(hidden, self.norm, selector.key_weights)
            indexer = replace(selector.indexer, first_position=self.attention.first_position)
            self._carried[Selector] = kernels.select_tokens(
                queries, key_weights, indexer, keys, batch, compressed
            )
        return kernels.attend_selected(q, compressed, self.attention, latents, batch, self._carried[Selector])

    def store(self, hidden: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        latents, keys = self._divide(cache)
        compressed = super().store(hidden, latents, batch)
        if selector := self._selector:
            key_weights = self._backend.norm_linear(hidden, self.norm, selector.key_weights)
            self._backend.store_index_keys(key_weights, selector.indexer, keys, batch)
        return compressed

    def _divide(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        pages, page_size, width = len(cache), *cache.shape[3:]
        latents, keys = cache.view(pages, -1).tensor_split([page_size * self._latent_width], 1)
        return (
            latents.view(pages, 1, 1, page_size, self._latent_width),
            keys.view(pages, page_size, width - self._latent_width),
        )

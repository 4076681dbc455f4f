"""The indexer's selection of tokens, and latent attention over a selection."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.interface import Batch, Indexer, LatentAttention
from pdserve.kernels.reference.linear import rms_norm

BLOCK_VALUES = 1 << 24  # tokens are taken in blocks whose scores, or gathered latents, are at most so many


def _rotate(x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    """Rope on the first dimensions of [token, head, dim], in float32."""
    cos, sin = cos_sin[positions][:, None].chunk(2, -1)
    low, high, rest = x.float().tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def _store(values: Tensor, cache: Tensor, batch: Batch) -> None:
    """Into [page, token, dim], finite values only."""
    page_size, largest = cache.shape[1], torch.finfo(cache.dtype).max
    pages = batch.page_table[batch.slots, batch.positions // page_size]
    cache[pages, batch.positions % page_size] = values.nan_to_num().clamp(-largest, largest).to(cache.dtype)


def store_index_keys(key: Tensor, indexer: Indexer, cache: Tensor, batch: Batch) -> None:
    key = F.layer_norm(key.float(), [indexer.head_dim], indexer.key_gain, indexer.key_bias, indexer.eps)
    _store(_rotate(key[:, None], indexer.cos_sin, batch.positions)[:, 0], cache, batch)


def select_tokens(
    q: Tensor, key_weights: Tensor, indexer: Indexer, cache: Tensor, batch: Batch, marked: Tensor
) -> Tensor:
    page_size, (key, weights) = cache.shape[1], key_weights.tensor_split([indexer.head_dim], 1)
    store_index_keys(key, indexer, cache, batch)
    marked[:, 0] += (0 * q).sum(1) + (0 * key_weights).sum(1)
    q = _rotate(q.unflatten(1, (indexer.heads, -1)), indexer.cos_sin, batch.positions).to(q.dtype)
    selection = batch.positions.new_full((len(q), indexer.top_k), -1)
    for slot in batch.slots.unique():
        own = (batch.slots == slot).nonzero()[:, 0]
        context = torch.arange(int(batch.positions[own].max()) + 1, device=q.device)
        pages, offsets = batch.page_table[slot, context // page_size], context % page_size
        keys, places = cache[pages, offsets].float(), (pages * page_size + offsets).int()
        for rows in own.split(max(1, BLOCK_VALUES // (indexer.heads * len(context)))):
            scores = (weights[rows, None].float() @ (q[rows].float() @ keys.T).relu_())[:, 0].nan_to_num_()
            positions = batch.positions[rows, None]
            is_hidden = (context > positions) | (context < positions.clamp(max=indexer.first_position))
            best = scores.masked_fill_(is_hidden, -torch.inf).argsort(descending=True, stable=True)
            best = best[:, : indexer.top_k]
            selection[rows, : best.shape[1]] = places[best].masked_fill(is_hidden.gather(1, best), -1)
    return selection


def attend_selected(
    q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch, selection: Tensor
) -> Tensor:
    (_, key_dim, rank), cache, page_size = attention.key_up.shape, cache[:, 0, 0], cache.shape[3]
    rope_key = _rotate(compressed[:, None, rank:], attention.cos_sin, batch.positions)[:, 0]
    own = torch.cat([rms_norm(compressed[:, :rank], attention.norm), rope_key], 1)
    _store(own, cache, batch)
    absorbed = torch.einsum("thk,hkr->thr", q[..., :key_dim], attention.key_up)
    queries = torch.cat([absorbed, _rotate(q[..., key_dim:], attention.cos_sin, batch.positions)], -1)
    selection, out = selection[:, : int(batch.positions.max()) + 1], torch.empty_like(absorbed)
    block = max(1, BLOCK_VALUES // (selection.shape[1] * cache.shape[2]))
    for rows in torch.arange(len(q), device=q.device).split(block):
        is_unused = selection[rows] < 0
        places = torch.where(is_unused, selection[rows, :1], selection[rows])  # any other might hold a NaN
        stored = cache[places // page_size, places % page_size].float()
        scores = (queries[rows] @ stored.mT * attention.scale).masked_fill_(is_unused[:, None], -torch.inf)
        out[rows] = (scores.softmax(-1) @ stored[..., :rank]).to(out.dtype)
    faults = (0 * own).sum(1, keepdim=True).to(out.dtype)
    return torch.einsum("thr,hrv->thv", out, attention.value_up).flatten(1) + faults

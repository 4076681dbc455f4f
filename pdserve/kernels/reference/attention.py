"""RoPE, the KV write and causal attention over a paged cache."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.system.memory import SCRATCH_PAGE
from pdserve.kernels.interface import Attention, Batch, Chunk, LatentAttention
from pdserve.kernels.reference.linear import rms_norm
from pdserve.kernels.token_ops import TokenOps

GATHER_TOKENS = 16384  # decodes are padded to one length in groups that gather at most this much KV
QUERY_BLOCK = 512  # bounds the size of a chunk's mask


class Queries(NamedTuple):
    """Sequences batched into one attention call. All have the same number of queries."""

    rows: Tensor  # [sequence, query]: indices into the batch, ascending in each sequence
    kept: slice = slice(None)  # the other queries are padding


@dataclass
class SequenceGroup:
    rows: Tensor  # this and `kept` are as in `Queries`
    kept: slice
    pages: Tensor  # [sequence, page]
    mask: Tensor  # [sequence, 1, query, key]


@dataclass
class AttentionPlan:
    cos: Tensor
    sin: Tensor
    pages: Tensor  # where each token's KV goes
    offsets: Tensor
    groups: list[SequenceGroup]


def _group(batch: Batch, queries: Queries, page_size: int, window: int | None, first: int) -> SequenceGroup:
    rows = queries.rows
    positions = batch.positions[rows]
    last_seen = positions if batch.lookahead is None else positions + batch.lookahead[rows]
    page_count = int(last_seen.max()) // page_size + 1
    pages = batch.page_table[batch.slots[rows[:, 0]], :page_count]
    # Beyond a sequence's end and behind its window the table is stale. It may name recurrent state, which can
    # read as NaN.
    index = torch.arange(page_count, device=rows.device)
    stale = index > last_seen[:, -1:] // page_size
    if window:
        stale |= index < (positions[:, :1] + 1 - window) // page_size
    pages = pages.masked_fill(stale, SCRATCH_PAGE)
    distance = positions[:, None, :, None] - torch.arange(page_count * page_size, device=rows.device)
    mask = distance >= (positions - last_seen)[:, None, :, None]
    if window:
        mask &= distance < window
    if first:
        mask[..., :first] = distance[..., :first] == 0
    return SequenceGroup(*queries, pages.long(), mask)


def group_queries(batch: Batch) -> list[Queries]:
    lengths, order = (batch.positions[: int(batch.num_decodes)] + 1).sort(descending=True)
    blocks, start = [], 0
    while start < len(order):
        count = max(1, GATHER_TOKENS // int(lengths[start]))
        blocks.append(order[start : start + count, None])
        start += count
    for chunk in map(Chunk._make, batch.chunks.tolist()):
        rows = torch.arange(chunk.offset, chunk.offset + chunk.length, device=order.device)
        blocks += [block[None] for block in rows.split(QUERY_BLOCK) if len(block)]
    return [Queries(rows) for rows in blocks]


def make_plan(
    batch: Batch,
    queries: list[Queries],
    attention: Attention | LatentAttention,
    window: int | None,
    page_size: int,
) -> AttentionPlan:
    groups = [_group(batch, each, page_size, window, attention.first_position) for each in queries]
    return _place(batch, attention.cos_sin, page_size, groups)


def _place(batch: Batch, cos_sin: Tensor, page_size: int, groups: list[SequenceGroup]) -> AttentionPlan:
    cos, sin = (cos_sin[batch.positions] if batch.cos_sin is None else batch.cos_sin)[:, None].chunk(2, -1)
    return AttentionPlan(
        torch.cat([cos, cos], -1),
        torch.cat([-sin, sin], -1),
        batch.page_table[batch.slots, batch.positions // page_size].long(),
        (batch.positions % page_size).long(),
        groups,
    )


def _rotate(x: Tensor, plan: AttentionPlan) -> Tensor:
    return (x * plan.cos + x.roll(x.shape[-1] // 2, -1) * plan.sin).to(x.dtype)


def _values(v: Tensor, attention: Attention) -> Tensor:
    eps = attention.v_norm_eps
    return v if eps is None else F.rms_norm(v.float(), v.shape[-1:], eps=eps).to(v.dtype)


def _store(cache: Tensor, parts: list[Tensor], plan: AttentionPlan) -> Tensor:
    """Stores finite values only. Returns [token, 1]: NaN if the token's KV was not finite, else 0."""
    largest, values = torch.finfo(cache.dtype).max, torch.stack(parts, 2)
    faults = (0 * values).flatten(1).sum(1, keepdim=True)
    cache[plan.pages, :, :, plan.offsets] = values.nan_to_num_().clamp_(-largest, largest).to(cache.dtype)
    return faults


def _attend_explicitly(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, attention: Attention) -> Tensor:
    """With sinks or a soft cap, which torch's attention lacks. `q` is [sequence, query, head, dim]."""
    scores = torch.einsum("sqhgd,shkd->shgqk", q.unflatten(2, (k.shape[1], -1)), k) * attention.softmax_scale
    if cap := attention.soft_cap:
        scores = cap * torch.tanh(scores / cap) + 0 * scores  # an infinite score must not become finite
    scores.masked_fill_(~mask[:, None], -torch.inf)
    weights = scores.softmax(-1)
    if attention.sinks is not None:
        weights *= torch.sigmoid(scores.logsumexp(-1, True) - attention.sinks.view(k.shape[1], -1, 1, 1))
    return torch.einsum("shgqk,shkd->sqhgd", weights, v).flatten(2, 3)


def _attend_group(q: Tensor, attention: Attention, cache: Tensor, group: SequenceGroup) -> Tensor:
    sequences, queries = group.rows.shape
    kv_heads, dim = cache.shape[1], cache.shape[-1]
    # Gathering along the page axis of this view leaves each head's tokens contiguous, with no second copy.
    gathered = cache.permute(2, 1, 0, 3, 4).index_select(2, group.pages.flatten()).float()
    k, v = gathered.view(2, kv_heads, sequences, -1, dim).transpose(1, 2)
    if attention.sinks is not None or attention.soft_cap:
        return _attend_explicitly(q[group.rows], k, v, group.mask, attention)
    attend = partial(F.scaled_dot_product_attention, attn_mask=group.mask, scale=attention.scale)
    if queries == 1:  # the query heads of one KV head act as its queries, so its KV is read once
        grouped = q[group.rows].view(sequences, kv_heads, -1, dim)
        return attend(grouped, k, v).reshape(sequences, 1, -1, dim)
    return attend(q[group.rows].transpose(1, 2), k, v, enable_gqa=True).transpose(1, 2)


def _put(out: Tensor, group: SequenceGroup, results: Tensor) -> None:
    out[group.rows[:, group.kept]] = results[:, group.kept].to(out.dtype)


def attend(qkv: Tensor, attention: Attention, cache: Tensor, plan: AttentionPlan) -> Tensor:
    heads = [attention.heads, attention.kv_heads, attention.kv_heads]
    q, k, v = qkv.view(len(qkv), -1, attention.head_dim).split(heads, 1)
    if attention.q_norm and attention.k_norm:
        q, k = rms_norm(q, attention.q_norm), rms_norm(k, attention.k_norm)
    q = _rotate(q, plan)
    faults = _store(cache, [_rotate(k, plan), _values(v, attention)], plan)
    out, q = torch.zeros_like(q), q.float()
    for group in plan.groups:
        _put(out, group, _attend_group(q, attention, cache, group))
    return out.flatten(1) + faults


def store(kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
    plan = _place(batch, attention.cos_sin, cache.shape[3], [])
    k, v = kv.view(len(kv), -1, attention.head_dim)[:, -2 * attention.kv_heads :].chunk(2, 1)
    k = rms_norm(k, attention.k_norm) if attention.k_norm else k
    _store(cache, [_rotate(k, plan), _values(v, attention)], plan)


def _store_latent(
    compressed: Tensor, attention: LatentAttention, cache: Tensor, plan: AttentionPlan
) -> Tensor:
    rank = attention.key_up.shape[2]
    parts = [rms_norm(compressed[:, None, :rank], attention.norm), _rotate(compressed[:, None, rank:], plan)]
    return _store(cache, [torch.cat(parts, -1)], plan)


def store_latent(compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch) -> None:
    _store_latent(compressed, attention, cache, _place(batch, attention.cos_sin, cache.shape[3], []))


def attend_latent(
    q: Tensor,
    compressed: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    plan: AttentionPlan,
    ops: TokenOps,
) -> Tensor:
    _, key_dim, rank = attention.key_up.shape
    faults = _store_latent(compressed, attention, cache, plan)
    # Absorbing the key up-projection into the query avoids expanding the cached latents.
    absorbed = ops.apply(lambda x: torch.einsum("thk,hkr->thr", x, attention.key_up), q[..., :key_dim])
    queries = torch.cat([absorbed, _rotate(q[..., key_dim:], plan)], -1).float()
    out = torch.zeros_like(absorbed)
    for group in plan.groups:
        stored = cache[group.pages].flatten(1, -2).float()
        scores = torch.einsum("sqhd,skd->shqk", queries[group.rows], stored) * attention.scale
        weights = scores.masked_fill_(~group.mask, -torch.inf).softmax(-1)
        _put(out, group, torch.einsum("shqk,skr->sqhr", weights, stored[..., :rank]))
    return ops.apply(lambda x: torch.einsum("thr,hrv->thv", x, attention.value_up), out).flatten(1) + faults

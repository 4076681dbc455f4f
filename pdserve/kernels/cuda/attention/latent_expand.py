"""Turns latent attention into ordinary attention, for long prefill chunks.

On the cached latents, each pair of a query and a key costs over three times the arithmetic. A long chunk
repays the cost of projecting its context up to a key and a value for each head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.attention.paged import load_rotated
from pdserve.kernels.cuda.launch import ceil_div, power_of_two
from pdserve.kernels.interface import LatentAttention

_TILE = 16  # tokens, or heads, in one program; no page is shorter


@triton.jit
def _queries_kernel(
    q, q_stride, out, cos_sin,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, ROPE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    source, target = q + token * q_stride + head * (KEY + ROPE), out + (token * HEADS + head) * (KEY + ROPE)
    dim = tl.arange(0, KEY_BLOCK)[None, :]
    inside = (head < HEADS) & (dim < KEY)
    tl.store(target + dim, tl.load(source + dim, mask=inside), mask=inside)
    rotated = load_rotated(source + KEY, head < HEADS, None, 0.0, cos_sin + token * ROPE, ROPE)
    tl.store(target + KEY + tl.arange(0, ROPE)[None, :], rotated, mask=head < HEADS)


@triton.jit(do_not_specialize=["pages", "start", "end"])
def _gather_kernel(
    cache, pages, latents, keys, start, end,
    HEADS: tl.constexpr, KEY: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Copies the latents out of their pages, and their RoPE part into every head's key. Zeros after `end`."""
    first = tl.program_id(0) * TILE
    row = first + tl.arange(0, TILE)[:, None]
    inside = start + row < end
    page = tl.load(pages + (start + first) // PAGE, mask=start + first < end, other=0).to(tl.int64)
    source = cache + page * PAGE_STRIDE + (start + row) % PAGE * (RANK + ROPE)
    dim, rope_dim = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
    dtype = keys.dtype.element_ty
    tl.store(latents + row * RANK + dim, tl.load(source + dim, mask=inside, other=0.0).to(dtype))
    rotated = tl.load(source + RANK + rope_dim, mask=inside, other=0.0).to(dtype)
    for head in range(HEADS):
        tl.store(keys + (row.to(tl.int64) * HEADS + head) * (KEY + ROPE) + KEY + rope_dim, rotated)


def rotate_latent_queries(q: Tensor, attention: LatentAttention, position: int, out: Tensor) -> None:
    """For the queries [token, head, dim] of consecutive tokens from `position` on."""
    (tokens, heads, width), key_dim = q.shape, attention.key_up.shape[1]
    _queries_kernel[(tokens, ceil_div(heads, _TILE))](
        q, q.stride(0), out, attention.cos_sin[position:],
        heads, key_dim, power_of_two(key_dim), width - key_dim, _TILE,
    )  # fmt: skip


def expand(
    attention: LatentAttention, cache: Tensor, pages: Tensor, start: int, end: int, size: int
) -> tuple[Tensor, Tensor]:
    """Keys and values [token, head, dim] of `size` positions from `start`, with zeros from `end` on."""
    (heads, key_dim, rank), empty = attention.key_up.shape, attention.key_up.new_empty
    rope = cache.shape[4] - rank
    latents, keys = empty(size, rank), empty(size, heads, key_dim + rope)
    values = empty(size, heads, attention.value_up.shape[2])
    _gather_kernel[(size // _TILE,)](
        cache, pages, latents, keys, start, end,
        heads, key_dim, rank, rope, cache.shape[3], cache.stride(0), _TILE,
    )  # fmt: skip
    for_each_head = latents.expand(heads, size, rank)
    torch.bmm(for_each_head, attention.key_up.mT, out=keys[..., :key_dim].transpose(0, 1))
    torch.bmm(for_each_head, attention.value_up, out=values.transpose(0, 1))
    return keys, values

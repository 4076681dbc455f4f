"""Head norm, rope and the KV write for the tokens of chunks. Decode attention does its own."""

import triton
import triton.language as tl
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu, await_inputs, power_of_two
from pdserve.kernels.cuda.paged import geometry, head_norms, key_address, load_rotated, storable
from pdserve.kernels.interface import Attention, Batch


@triton.jit(do_not_specialize=["positions", "slots", "num_decodes", "page_table", "table_stride"])
def _rope_kernel(
    qkv, cache, queries, positions, slots, num_decodes, page_table, table_stride, cos_sin,
    q_gain, q_eps, k_gain, k_eps, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    position, slot, decodes = tl.load(positions + token), tl.load(slots + token), tl.load(num_decodes)
    await_inputs(OVERLAP)
    if token < decodes:
        return
    source = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM)
    angles = cos_sin + position.to(tl.int64) * DIM
    head, kv_head = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, KV_BLOCK)[:, None]
    dim = tl.arange(0, DIM)[None, :]
    pages = page_table + slot.to(tl.int64) * table_stride
    target = key_address(cache, pages, kv_head, position, DIM, PAGE, PAGE_STRIDE) + dim
    v = tl.load(source + (HEADS + KV_HEADS + kv_head) * DIM + dim, mask=kv_head < KV_HEADS, other=0.0)
    q = load_rotated(source + head * DIM, head < HEADS, q_gain, q_eps, angles, DIM)
    k = load_rotated(source + (HEADS + kv_head) * DIM, kv_head < KV_HEADS, k_gain, k_eps, angles, DIM)
    tl.store(queries + (token * HEADS + head) * DIM + dim, q, mask=head < HEADS)
    tl.store(target, storable(k, cache.dtype.element_ty), mask=kv_head < KV_HEADS)
    tl.store(target + PAGE * DIM, storable(v.to(tl.float32), cache.dtype.element_ty), mask=kv_head < KV_HEADS)


def rotate_and_store(
    gpu: Gpu, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, queries: Tensor
) -> None:
    """Writes rotated queries to `queries`, and keys and values to the pool."""
    _rope_kernel[(qkv.shape[0],)](
        qkv, cache, queries, batch.positions, batch.slots, batch.num_decodes,
        batch.page_table, batch.page_table.stride(0), attention.cos_sin, *head_norms(attention),
        attention.heads, power_of_two(attention.heads), power_of_two(attention.kv_heads),
        **geometry(attention, cache), **gpu.overlap,
    )  # fmt: skip

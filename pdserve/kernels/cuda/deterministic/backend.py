"""The `Kernels` interface for deterministic inference on a GPU.

A decode is run as a chunk of one token, by the kernel that runs prompts, and its keys are never split among
programs. Tiles of keys start at fixed positions, and a masked key adds exactly zero. So a token's attention
is the same sum, in the same order, wherever its chunk begins and ends.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.cuda.attention import prefill_hopper
from pdserve.kernels.cuda.attention.latent import attend_absorbed, store_latent
from pdserve.kernels.cuda.attention.prefill import attend_chunks, plan_unsplit
from pdserve.kernels.cuda.attention.rope import store_kv
from pdserve.kernels.cuda.backend import CudaKernels, check_cache
from pdserve.kernels.cuda.deterministic.layers import DeterministicExperts, DeterministicLinears
from pdserve.kernels.cuda.deterministic.product import ANY_BATCH, mean_square, product
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.linear import rowwise
from pdserve.kernels.cuda.recurrent.layer import recur
from pdserve.kernels.cuda.recurrent.tiles import ANY_LENGTH, choose_tiles
from pdserve.kernels.interface import (
    Attention,
    Batch,
    KernelLimits,
    LatentAttention,
    Linear,
    Norm,
    Recurrence,
    SamplingTable,
)
from pdserve.kernels.routing import Activation
from pdserve.kernels.token_ops import TokenOps

MOST_ITEMS = 65535  # in one launch: CUDA's limit on a grid's second axis. A long step may have more


class _OrderedOps(TokenOps):
    def __init__(self, linears: DeterministicLinears) -> None:
        self._linears = linears

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._linears.project(x, None, Linear(weight))

    def mean_square(self, x: Tensor) -> Tensor:
        return mean_square(x)


class DeterministicCudaKernels:
    """The operations that it leaves to `CudaKernels` have one program for each token, or are refused."""

    def __init__(self, limits: KernelLimits, device: torch.device) -> None:
        self._base, self._gpu = CudaKernels(limits, device), Gpu.of(device)
        self._has_lookahead = limits.has_lookahead
        self._linears = DeterministicLinears(self._gpu)
        experts = DeterministicExperts(self._gpu, device, self._linears)
        self.experts_add, self.expert_tally = experts.add, experts.tally
        self.token_ops = _OrderedOps(self._linears)
        self._zero = torch.zeros(1, dtype=torch.int32, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def norm_linear(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        return self._linears.project(x, norm, linear)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: Linear,
        activation: Activation = "silu",
        down: Linear | None = None,
    ) -> Tensor:
        if activation == "relu2":
            return rowwise.squared_relu(self._gpu, self._linears.project(x, norm, gate_up))
        return self._linears.project(x, norm, gate_up, activation)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._linears.run(x, None, linear, residual, None, add=True)

    def prepare(self, batch: Batch, attention: Attention) -> None:
        batch.plan = None  # built in `attend`, because it needs the cache's dtype

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        gpu, qkv, attention = self._gpu, qkv.contiguous(), attention.in_batch(batch)
        on_hopper = self._takes_hopper_prefill(attention, cache)
        if batch.plan is None:
            chunked = self._as_chunks(batch)
            if on_hopper:
                plans: list[Any] = [prefill_hopper.plan(chunked.chunks, len(qkv), attention)]
            else:
                whole = plan_unsplit(gpu, chunked.chunks, len(qkv), attention, cache.dtype)
                plans = [whole._replace(items=part) for part in whole.items.split(MOST_ITEMS)]
            batch.plan = chunked, plans
        chunked, plans = batch.plan
        out = qkv.new_empty((len(qkv), attention.heads * attention.head_dim))
        store_kv(gpu, qkv, attention, cache, chunked)
        for plan in plans:
            if on_hopper:
                prefill_hopper.attend(gpu, qkv, attention, cache, batch.page_table, plan, out)
            else:
                attend_chunks(gpu, qkv, attention, cache, batch.page_table, plan, out, batch.lookahead)
        return out

    def attend_latent(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> Tensor:
        batch.plan = batch.plan or self._as_chunks(batch)
        store_latent(compressed, q, attention, cache, batch)
        absorbed = self._by_head(q, attention.key_up)
        results = attend_absorbed(self._gpu, absorbed, q, attention, cache, batch.plan, None)
        return self._by_head(results, attention.value_up).flatten(1)

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, pool: Tensor, batch: Batch) -> Tensor:
        tiles = choose_tiles(self._gpu, qkv.dtype, recurrence.layout.value_dim)._replace(short=ANY_LENGTH)
        return recur(self._gpu, tiles, qkv, gates, recurrence, pool, batch)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
        """In float32, which all rows would get anyway as soon as one of them had a penalty."""
        return self._base.sample(logits.float(), slots, positions, table)

    def warm_up(self, attention: Attention | LatentAttention, cache: Tensor, dtype: torch.dtype) -> None:
        """Every step runs the same attention kernels, so the runner's warm-up misses none."""
        check_cache(self._gpu, cache)

    def _takes_hopper_prefill(self, attention: Attention, cache: Tensor) -> bool:
        """The two kernels round differently, so the choice never depends on the step.

        In a window, the Hopper kernel's tiles would start where the chunk does. And unless one of its blocks
        holds all of a KV head's query heads, a decode would read its keys more than once.
        """
        if prefill_hopper.packed_heads(attention) * attention.kv_heads < attention.heads:
            return False
        if self._has_lookahead or attention.window is not None or cache.itemsize != 2:
            return False
        return prefill_hopper.reads(self._gpu, cache) and prefill_hopper.serves(attention, cache.dtype)

    def _as_chunks(self, batch: Batch) -> Batch:
        """With a chunk for each decode, and an empty one for each row that pads the decodes."""
        count = min(batch.max_decodes, len(batch.slots))
        rows = torch.arange(count, dtype=torch.int32, device=batch.slots.device)
        decodes = rows, (rows < batch.num_decodes).int(), batch.slots[:count], batch.positions[:count]
        chunks = torch.cat([torch.stack(decodes, 1), batch.chunks])
        return replace(batch, num_decodes=self._zero, max_decodes=0, chunks=chunks, host_chunks=None)

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[token, head, input] times [head, input, output]. Any further inputs of `x` are ignored."""
        out = x.new_empty((*x.shape[:2], matrices.shape[2]))
        return product(self._gpu, x, None, Linear(matrices.mT), out, ANY_BATCH)

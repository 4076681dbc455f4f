"""The `Kernels` interface in batched torch. It runs on any device, though not inside a CUDA graph."""

from functools import partial

import torch
from torch import Tensor

from pdserve.kernels.interface import (
    Attention,
    Batch,
    Experts,
    GatedNorm,
    Indexer,
    LatentAttention,
    Linear,
    Norm,
    Recurrence,
    SamplingTable,
)
from pdserve.kernels.reference import attention as paged
from pdserve.kernels.reference import sparse
from pdserve.kernels.reference.compressed import ReferenceCompressed
from pdserve.kernels.reference.dispatch import ReferenceDispatch
from pdserve.kernels.reference.experts import experts_add
from pdserve.kernels.reference.linear import activate, gated_norm, project, rms_norm, stack
from pdserve.kernels.reference.recurrence import recur
from pdserve.kernels.reference.sampling import sample
from pdserve.kernels.routing import Activation
from pdserve.kernels.token_ops import TokenOps


class ReferenceKernels:
    _tally = 0, 0
    compressed = ReferenceCompressed()
    token_ops = TokenOps()

    @property
    def dispatch(self) -> ReferenceDispatch:
        return ReferenceDispatch(self.project)

    def project(self, x: Tensor, linear: Linear) -> Tensor:
        return project(x, linear)

    def group_queries(self, batch: Batch, page_size: int) -> list[paged.Queries]:
        return paged.group_queries(batch)

    def norm_linear(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        return self.project(rms_norm(x, norm) if norm else x, linear)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: Linear,
        activation: Activation = "silu",
        down: Linear | None = None,
    ) -> Tensor:
        projected = self.norm_linear(x, norm, gate_up)
        if activation == "relu2":
            return projected.relu().square()
        gate, up = projected.chunk(2, -1)
        return self.token_ops.apply(partial(activate, activation=activation), gate) * up

    def join_gate_up(self, gate: Linear | None, up: Linear) -> Linear:
        return stack(gate, up) if gate else up

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        residual += self.project(x, linear)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        return self.token_ops.apply(partial(gated_norm, norm=norm), x, gate)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x * self.token_ops.apply(torch.sigmoid, gate.float())).to(x.dtype)

    def experts_add(
        self, x: Tensor, experts: Experts, residual: Tensor, router_input: Tensor | None = None
    ) -> None:
        touched = experts_add(x, experts, residual, self.project, router_input, self.token_ops)
        self._tally = self._tally[0] + touched, self._tally[1] + 1

    @property
    def expert_tally(self) -> Tensor:
        return torch.tensor(self._tally)

    def attend_latent(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> Tensor:
        plan = self._plan(batch, attention, None, cache)
        return paged.attend_latent(q, compressed, attention, cache, plan, self.token_ops)

    def store_latent(
        self, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> None:
        paged.store_latent(compressed, attention, cache, batch)

    def select_tokens(
        self,
        q: Tensor,
        key_weights: Tensor,
        indexer: Indexer,
        cache: Tensor,
        batch: Batch,
        marked: Tensor,
    ) -> Tensor:
        return sparse.select_tokens(q, key_weights, indexer, cache, batch, marked)

    def store_index_keys(self, key_weights: Tensor, indexer: Indexer, cache: Tensor, batch: Batch) -> None:
        sparse.store_index_keys(key_weights[:, : indexer.head_dim], indexer, cache, batch)

    def attend_selected(
        self,
        q: Tensor,
        compressed: Tensor,
        attention: LatentAttention,
        cache: Tensor,
        batch: Batch,
        selection: Tensor,
    ) -> Tensor:
        return sparse.attend_selected(q, compressed, attention, cache, batch, selection)

    def prepare(self, batch: Batch, attention: Attention) -> None:
        batch.plan = None  # built in `attend`, because it needs the cache's page size

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        return paged.attend(qkv, attention, cache, self._plan(batch, attention, attention.window, cache))

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        paged.store(kv, attention, cache, batch)

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, pool: Tensor, batch: Batch) -> Tensor:
        return recur(qkv, gates, recurrence, pool, batch)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
        return sample(logits, slots, positions, table)

    def warm_up(self, attention: Attention | LatentAttention, cache: Tensor, dtype: torch.dtype) -> None:
        """Nothing is compiled."""

    def _plan(
        self, batch: Batch, attention: Attention | LatentAttention, window: int | None, cache: Tensor
    ) -> paged.AttentionPlan:
        page_size = cache.shape[3]
        plan: paged.AttentionPlan = batch.plan or paged.make_plan(
            batch, self.group_queries(batch, page_size), attention, window, page_size
        )
        batch.plan = plan
        return plan

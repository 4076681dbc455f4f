"""The `Kernels` interface on a GPU: which kernel runs when."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.cuda import sampling
from pdserve.kernels.cuda.attention import cudnn_prefill, prefill_hopper
from pdserve.kernels.cuda.attention.cudnn_prefill import AnyAttention
from pdserve.kernels.cuda.attention.decode import DecodePlan, attend_decodes, max_group_size, plan_decodes
from pdserve.kernels.cuda.attention.indexer import select_tokens, store_index_keys
from pdserve.kernels.cuda.attention.latent import attend_latent, plan_latent, store_latent
from pdserve.kernels.cuda.attention.latent_sparse import attend_selected
from pdserve.kernels.cuda.attention.prefill import PrefillPlan, attend_chunks, plan_chunks
from pdserve.kernels.cuda.attention.rope import store_kv
from pdserve.kernels.cuda.compressed.backend import CudaCompressed
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.linear import output_gates, rowwise
from pdserve.kernels.cuda.linear.projections import Projections
from pdserve.kernels.cuda.moe.dispatch import CudaDispatch
from pdserve.kernels.cuda.moe.experts import ExpertLayers
from pdserve.kernels.cuda.recurrent.layer import recur
from pdserve.kernels.cuda.recurrent.tiles import choose_tiles
from pdserve.kernels.interface import (
    Attention,
    Batch,
    Chunk,
    Experts,
    GatedNorm,
    Indexer,
    KernelLimits,
    LatentAttention,
    Linear,
    Norm,
    Recurrence,
    SamplingTable,
)
from pdserve.kernels.routing import Activation
from pdserve.kernels.token_ops import TokenOps

_POWERS_OF_TWO = (16, 32, 64, 128, 256)


@dataclass
class _AttentionPlan:
    decodes: DecodePlan | None = None
    chunks: PrefillPlan | None = None
    blocks: Tensor | None = None  # in place of `chunks`, for `prefill_hopper`
    long: list[Chunk] = field(default_factory=list)  # for cuDNN


@dataclass
class _LatentPlan:
    decodes: DecodePlan | None
    long: list[Chunk]  # for cuDNN
    rest: Batch  # without those chunks
    rows: int  # that reach to the end of its last chunk


def _interleave(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, 1).flatten(0, 1)


def check_cache(gpu: Gpu, cache: Tensor) -> None:
    if cache.dtype == torch.float8_e4m3fn and not gpu.has_fp8:
        raise UsageError(
            "an fp8 KV cache needs a GPU of compute capability 8.9 or newer; leave out --kv-cache-dtype"
        )


class CudaKernels:
    def __init__(self, limits: KernelLimits, device: torch.device) -> None:
        self._limits = limits
        self._gpu = Gpu.of(device)
        self._cudnn_threshold: cudnn_prefill.Threshold | None = None  # set once warm_up has planned cuDNN
        self._projections = Projections(self._gpu)
        self._experts = ExpertLayers(self._gpu, device)
        self.expert_tally = self._experts.tally
        self.compressed = CudaCompressed(self._gpu)
        self.dispatch = CudaDispatch(self._gpu, self._experts)
        self.token_ops = TokenOps()
        self._cache_dtype = torch.bfloat16  # until warm_up; it only guides how work is divided
        self._has_hopper_prefill = False  # until warm_up has seen the cache
        self._zero = torch.zeros(1, dtype=torch.int32, device=device)

    @staticmethod
    def check_supported(head_dim: int, page_size: int) -> None:
        if head_dim not in range(16, 513, 8):
            raise UsageError(
                "the GPU kernels take head sizes that are multiples of 8 from 16 to 512, "
                f"and this model's is {head_dim}; use --device cpu"
            )
        if page_size < 16 or page_size & (page_size - 1):
            raise UsageError(f"on a GPU --page-size must be a power of two from 16, not {page_size}; try 64")

    @staticmethod
    def check_latent(rank: int, rope_dim: int) -> None:
        if rope_dim not in _POWERS_OF_TWO:
            raise UsageError(
                f"the GPU kernels take a qk_rope_head_dim that is a power of two from 16 to 256, "
                f"not {rope_dim}; use --device cpu"
            )
        if rank not in (*_POWERS_OF_TWO, 512):
            raise UsageError(
                f"the GPU kernels take a kv_lora_rank that is a power of two from 16 to 512, "
                f"not {rank}; use --device cpu"
            )

    @staticmethod
    def check_indexer(heads: int, head_dim: int, rope_dim: int) -> None:
        if heads > 64 or head_dim not in (16, 32, 64, 128):
            raise UsageError(
                "the GPU kernels take an indexer of up to 64 heads whose size is a power of two from 16 to "
                f"128, not {heads} of {head_dim}; use --device cpu"
            )
        if rope_dim > 64:
            raise UsageError(
                f"the GPU kernels take sparse attention with a qk_rope_head_dim of up to 64, not {rope_dim}; "
                "use --device cpu"
            )

    def norm_linear(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        return self._projections.norm_linear(x.contiguous(), norm, linear, None)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: Linear,
        activation: Activation = "silu",
        down: Linear | None = None,
    ) -> Tensor:
        if activation == "relu2":
            return rowwise.squared_relu(self._gpu, self.norm_linear(x, norm, gate_up))
        return self._projections.norm_linear(x.contiguous(), norm, gate_up, activation, down)

    def join_gate_up(self, gate: Linear | None, up: Linear) -> Linear:
        """Rows alternate, so that an output tile holds each gate together with its up."""
        return Linear.join([gate, up], _interleave) if gate else up

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._projections.linear_add(x.contiguous(), linear, residual)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(self._gpu, x.contiguous(), norm)

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        return output_gates.gated_norm(self._gpu, x.contiguous(), gate, norm)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return output_gates.sigmoid_gate(self._gpu, x.contiguous(), gate)

    def experts_add(
        self, x: Tensor, experts: Experts, residual: Tensor, router_input: Tensor | None = None
    ) -> None:
        self._experts.add(x, experts, residual, router_input)

    def attend_latent(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> Tensor:
        check_cache(self._gpu, cache)
        gpu, plan = self._gpu, batch.plan
        if plan is None:
            long, chunks, short = self._divide_chunks(batch, attention)
            rows = max((c.offset + c.length for c in short), default=batch.max_decodes) if long else len(q)
            decodes = plan_latent(gpu, batch, attention, cache) if batch.max_decodes else None
            plan = batch.plan = _LatentPlan(decodes, long, replace(batch, chunks=chunks), rows)
        out = attend_latent(gpu, q, compressed, attention, cache, plan.rest, plan.decodes, plan.rows)
        return self._attend_long(q, attention, cache, batch, plan.long, out)

    def store_latent(
        self, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> None:
        store_latent(compressed, compressed, attention, cache, batch)  # there are no queries to mark

    def select_tokens(
        self,
        q: Tensor,
        key_weights: Tensor,
        indexer: Indexer,
        cache: Tensor,
        batch: Batch,
        marked: Tensor,
    ) -> Tensor:
        check_cache(self._gpu, cache)
        inputs = q.contiguous(), key_weights.contiguous()
        return select_tokens(self._gpu, *inputs, indexer, cache, batch, marked)

    def store_index_keys(self, key_weights: Tensor, indexer: Indexer, cache: Tensor, batch: Batch) -> None:
        store_index_keys(None, key_weights.contiguous(), indexer, cache, batch, key_weights)

    def attend_selected(
        self,
        q: Tensor,
        compressed: Tensor,
        attention: LatentAttention,
        cache: Tensor,
        batch: Batch,
        selection: Tensor,
    ) -> Tensor:
        return attend_selected(self._gpu, q, compressed, attention, cache, batch, selection)

    def prepare(self, batch: Batch, attention: Attention) -> None:
        plan = batch.plan = _AttentionPlan()
        if batch.max_decodes:
            plan.decodes = plan_decodes(self._gpu, batch, attention, self._cache_dtype)
        plan.long, chunks, short = self._divide_chunks(batch, attention)
        if chunks.shape[0]:
            tokens = sum(chunk.length for chunk in short) if plan.long else batch.positions.shape[0]
            is_large = prefill_hopper.fills(
                self._gpu, attention, tokens - (0 if plan.long else batch.max_decodes)
            )
            if is_large and batch.lookahead is None and self._takes_hopper_prefill(attention):
                plan.blocks = prefill_hopper.plan(chunks.contiguous(), tokens, attention)
            else:
                plan.chunks = plan_chunks(
                    self._gpu, chunks.contiguous(), tokens, attention, self._cache_dtype
                )

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        gpu, plan, tokens = self._gpu, batch.plan, qkv.shape[0]
        qkv, attention = qkv.contiguous(), attention.in_batch(batch)
        out = qkv.new_empty((tokens, attention.heads, attention.head_dim))
        if plan.decodes is not None:
            attend_decodes(gpu, qkv, attention, cache, batch.page_table, plan.decodes, out)
        if plan.chunks is not None or plan.blocks is not None or plan.long:
            store_kv(gpu, qkv, attention, cache, batch)
        if plan.blocks is not None:
            prefill_hopper.attend(gpu, qkv, attention, cache, batch.page_table, plan.blocks, out)
        if plan.chunks is not None:
            attend_chunks(gpu, qkv, attention, cache, batch.page_table, plan.chunks, out, batch.lookahead)
        return self._attend_long(qkv, attention, cache, batch, plan.long, out)

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        as_chunks = replace(batch, num_decodes=self._zero)  # or the kernel would skip the decodes
        heads = kv.shape[1] // attention.head_dim - 2 * attention.kv_heads
        attention = replace(attention.in_batch(batch), heads=heads)
        store_kv(self._gpu, kv.contiguous(), attention, cache, as_chunks)

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, pool: Tensor, batch: Batch) -> Tensor:
        tiles = choose_tiles(self._gpu, qkv.dtype, recurrence.layout.value_dim)
        return recur(self._gpu, tiles, qkv, gates, recurrence, pool, batch)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
        return sampling.sample(self._gpu, logits, slots, positions, table)

    def warm_up(self, attention: AnyAttention, cache: Tensor, dtype: torch.dtype) -> None:
        check_cache(self._gpu, cache)
        self._cache_dtype = cache.dtype
        choice = self._limits.prefill_attention
        # With an fp8 cache the Hopper kernel rounds queries to fp8, so only the default backend takes it.
        may_round = choice == "auto" and dtype != torch.float32
        self._has_hopper_prefill = prefill_hopper.reads(self._gpu, cache) and (
            cache.itemsize > 1 or may_round
        )
        inputs = self._attend_once(attention, cache, dtype)
        unsupported = self._cudnn_unsupported(attention, dtype)
        if unsupported and isinstance(attention, LatentAttention):
            return
        if unsupported and self._cudnn_threshold is not None:  # it serves only the full-attention layers
            return
        if choice == "cudnn" and unsupported:
            raise UsageError(f"cuDNN attention {unsupported}; use --prefill-attention-backend triton")
        takes_any = choice == "cudnn" or isinstance(attention, LatentAttention)
        threshold = (
            cudnn_prefill.ANY_CHUNK if takes_any else cudnn_prefill.threshold_for(attention, cache.dtype)
        )
        # cuDNN is faster only with the instructions that Hopper introduced.
        faster = cudnn_prefill.is_ever_faster(self._limits, attention, threshold)
        faster &= self._gpu.capability >= (9, 0)
        faster &= not (attention.head_dim == 128 and self._takes_hopper_prefill(attention))
        if choice == "cudnn" or (choice == "auto" and faster and not unsupported):
            cudnn_prefill.warm_up(self._gpu, self._limits, attention, cache, inputs)
            self._cudnn_threshold = threshold

    def _divide_chunks(
        self, batch: Batch, attention: AnyAttention
    ) -> tuple[list[Chunk], Tensor, list[Chunk]]:
        """The chunks for cuDNN, and the others: on the device and, if any go to cuDNN, on the host."""
        threshold = self._cudnn_threshold if batch.lookahead is None else None  # cuDNN's mask is causal
        if batch.host_chunks and threshold is not None and not self._beyond_cudnn(attention):
            long, short = cudnn_prefill.assign_chunks(batch.host_chunks, attention, threshold)
            if long:
                host = torch.tensor(short, dtype=torch.int32, pin_memory=batch.chunks.is_cuda)
                return long, host.to(batch.chunks.device, non_blocking=True), short
        return [], batch.chunks, []

    def _attend_long(
        self,
        qkv: Tensor,
        attention: AnyAttention,
        cache: Tensor,
        batch: Batch,
        long: list[Chunk],
        out: Tensor,
    ) -> Tensor:
        for chunk in long:
            queries = cudnn_prefill.padded_queries(self._gpu, qkv, attention, chunk)
            arguments = (self._gpu, queries, attention, cache, batch.page_table[chunk.slot], chunk)
            if chunk.length == len(qkv):  # the chunk is the whole batch, so skip the copy into `out`
                return cudnn_prefill.attend_long(*arguments, None).flatten(1)
            cudnn_prefill.attend_long(*arguments, out[chunk.offset : chunk.offset + chunk.length])
        return out.flatten(1)

    def _check_group_size(self, attention: Attention, dtype: torch.dtype) -> None:
        group = attention.heads // attention.kv_heads
        limit = max_group_size(self._gpu, attention.head_dim, dtype)
        if group > limit:
            raise UsageError(
                f"the decode kernel on this GPU fits {limit} query heads per KV head at head size "
                f"{attention.head_dim} in {dtype}, and this model has {group}; "
                "use a larger --tp-size, or --device cpu"
            )

    def _attend_once(self, attention: AnyAttention, cache: Tensor, dtype: torch.dtype) -> Tensor:
        """Compiles the paged kernels by running one decode and one chunk. Returns their input."""
        pages = cache.new_empty_strided((2, *cache.shape[1:]), cache.stride())
        rows = torch.tensor([[0, 0], [0, 1], [1, 0]], dtype=torch.int32, device=cache.device)
        positions, slots, counts = rows
        chunks = rows.new_tensor([Chunk(offset=1, length=1, slot=1, position=0)])
        batch = Batch(positions, slots, slots[:, None], counts[:1], 1, chunks, None)
        if isinstance(attention, LatentAttention):
            q = cache.new_zeros((2, attention.heads, attention.head_dim), dtype=dtype)
            self.attend_latent(q, q.new_zeros(2, cache.shape[4]), attention, pages, batch)
            return q
        self._check_group_size(attention, dtype)
        qkv = cache.new_zeros(
            (2, (attention.heads + 2 * attention.kv_heads) * attention.head_dim), dtype=dtype
        )
        self.prepare(batch, attention)
        self.attend(qkv, attention, pages, batch)
        if self._gpu.is_hopper:  # a large batch of decodes may have another tile
            many = replace(batch, max_decodes=self._limits.max_sequences)
            batch.plan = _AttentionPlan(plan_decodes(self._gpu, many, attention, cache.dtype))
            self.attend(qkv, attention, pages, batch)
        if self._takes_hopper_prefill(attention):
            batch.plan = _AttentionPlan(blocks=prefill_hopper.plan(chunks, 1, attention))
            self.attend(qkv, attention, pages, batch)
        return qkv

    def _takes_hopper_prefill(self, attention: AnyAttention) -> bool:
        if not self._has_hopper_prefill or not isinstance(attention, Attention):
            return False
        return prefill_hopper.serves(attention, self._cache_dtype)

    def _has_window(self, attention: AnyAttention) -> bool:
        window = attention.window if isinstance(attention, Attention) else None
        return window is not None and window < self._limits.context_length

    def _cudnn_unsupported(self, attention: AnyAttention, dtype: torch.dtype) -> str | None:
        if dtype == torch.float32:
            return "needs a 16-bit --dtype"
        if reason := self._beyond_cudnn(attention):
            return reason
        if self._gpu.capability < (8, 0) or not torch.backends.cudnn.is_available():
            return "is not available on this GPU or in this build of torch"
        return None

    def _beyond_cudnn(self, attention: AnyAttention) -> str | None:
        """It is asked of each layer, because a model's layers and its drafter's may differ."""
        if isinstance(attention, LatentAttention):
            if (attention.head_dim, attention.value_up.shape[2]) != (192, 128):
                return "takes latent attention with keys of 192 and values of 128"
        elif self._has_window(attention):
            return "has no sliding window"
        elif attention.soft_cap:
            return "has no soft cap on its scores"
        elif attention.head_dim not in (_POWERS_OF_TWO if self._gpu.is_hopper else _POWERS_OF_TWO[:-1]):
            return "takes head sizes that are powers of two up to 128, and 256 on Hopper"
        return None

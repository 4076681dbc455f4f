"""The `Kernels` interface on a GPU: which kernel runs when."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.cuda import long_prefill, rowwise, sampling
from pdserve.kernels.cuda.decode_attention import DecodePlan, attend_decodes, plan_decodes
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.matvec import matvec
from pdserve.kernels.cuda.prefill_attention import attend_blocks, plan_blocks
from pdserve.kernels.cuda.rope import rotate_and_store
from pdserve.kernels.cuda.rowwise import Quantized
from pdserve.kernels.interface import Attention, Batch, Chunk, KernelLimits, Linear, Norm, SamplingTable

_HEAD_DIMS = (16, 32, 64, 128, 256)


@dataclass
class _Plan:
    decodes: DecodePlan | None = None
    blocks: Tensor | None = None  # for the paged prefill kernel
    long: list[Chunk] = field(default_factory=list)  # for cuDNN


def _interleave(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b], 1).flatten(0, 1)


def _scaled_product(x: Quantized, linear: Linear, dtype: torch.dtype) -> Tensor:
    assert linear.scale is not None
    # Scales for each row and column are offered only with a bfloat16 result.
    fused_bias = linear.bias if dtype == torch.bfloat16 else None
    out = torch._scaled_mm(
        x.values, linear.weight.t(), x.scale, linear.scale[None], fused_bias,
        out_dtype=torch.bfloat16, use_fast_accum=True,
    ).to(dtype)  # fmt: skip
    return out if linear.bias is fused_bias else out + linear.bias


class CudaKernels:
    def __init__(self, limits: KernelLimits, device: torch.device) -> None:
        self._limits = limits
        self._gpu = Gpu.of(device)
        self._cudnn_attentions: set[tuple[int, int, int]] = set()  # the head shapes that warm_up has planned
        # The last gated activation with its fp8 form, which came from the same pass.
        self._activation: tuple[Tensor, Quantized] | None = None

    @staticmethod
    def check_supported(head_dim: int, page_size: int) -> None:
        if head_dim not in _HEAD_DIMS:
            raise UsageError(
                f"the GPU kernels take head sizes {', '.join(map(str, _HEAD_DIMS))}, "
                f"and this model's is {head_dim}; use --device cpu"
            )
        if page_size < 16 or page_size & (page_size - 1):
            raise UsageError(f"on a GPU --page-size must be a power of two from 16, not {page_size}; try 64")

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        x = x.contiguous()
        if x.shape[0] == 1:
            return matvec(self._gpu, x, norm, linear, x.new_empty((1, linear.weight.shape[0])))
        if linear.scale is not None:
            return _scaled_product(rowwise.quantize(self._gpu, x, norm), linear, x.dtype)
        return F.linear(rowwise.normalize(self._gpu, x, norm), linear.weight, linear.bias)

    def norm_gated_linear(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        if x.shape[0] == 1:
            out = x.new_empty((1, gate_up.weight.shape[0] // 2))
            return matvec(self._gpu, x.contiguous(), norm, gate_up, out, gated=True)
        pairs = self.norm_linear(x, norm, gate_up)
        if gate_up.scale is None:
            return rowwise.activate(self._gpu, pairs)
        self._activation = rowwise.activate_and_quantize(self._gpu, pairs)
        return self._activation[0]

    def join_gate_up(self, gate: Linear, up: Linear) -> Linear:
        """Rows alternate, so that any block of outputs holds whole pairs."""
        joined = Linear(_interleave(gate.weight, up.weight))
        if gate.bias is not None and up.bias is not None:
            joined.bias = _interleave(gate.bias, up.bias)
        if gate.scale is not None and up.scale is not None:
            self._require_fp8("fp8 weights need", "serve a 16-bit checkpoint without --quantization")
            joined.scale = _interleave(gate.scale, up.scale)
        return joined

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        activation, self._activation = self._activation, None
        if x.shape[0] == 1:
            matvec(self._gpu, x.contiguous(), None, linear, residual, add=True)
        elif linear.scale is not None:
            known = activation[1] if activation and activation[0] is x else None
            residual += _scaled_product(known or rowwise.quantize(self._gpu, x.contiguous()), linear, x.dtype)
        else:
            residual.addmm_(x, linear.weight.t())
            if linear.bias is not None:
                residual += linear.bias

    def prepare(self, batch: Batch, attention: Attention) -> None:
        plan = batch.plan = _Plan()
        if batch.max_decodes:
            plan.decodes = plan_decodes(self._gpu, batch, attention)
        chunks, tokens = batch.chunks, batch.positions.shape[0]
        if batch.host_chunks and self._uses_cudnn(attention):
            always = self._limits.prefill_attention == "cudnn"
            plan.long, rest = long_prefill.divide(batch.host_chunks, always)
            if plan.long:
                host = torch.tensor(rest, dtype=torch.int32, pin_memory=chunks.is_cuda)
                chunks, tokens = host.to(chunks.device, non_blocking=True), sum(c.length for c in rest)
        if chunks.shape[0]:
            plan.blocks = plan_blocks(chunks.contiguous(), tokens)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        gpu, plan, tokens = self._gpu, batch.plan, qkv.shape[0]
        qkv, heads = qkv.contiguous(), (attention.heads, attention.head_dim)
        out = qkv.new_empty((tokens, *heads))
        if plan.decodes is not None:
            attend_decodes(gpu, qkv, attention, cache, batch.page_table, plan.decodes, out)
        if plan.blocks is None and not plan.long:
            return out.flatten(1)
        margin = long_prefill.MARGIN if plan.long else 0
        queries = qkv.new_empty((tokens + 2 * margin, *heads))
        rotate_and_store(gpu, qkv, attention, cache, batch, queries[margin:])
        if plan.blocks is not None:
            attend_blocks(gpu, queries[margin:], attention, cache, batch.page_table, plan.blocks, out)
        for chunk in plan.long:
            pages = batch.page_table[chunk.slot]
            if chunk.length == tokens:
                return long_prefill.attend_long(gpu, queries, attention, cache, pages, chunk, None).flatten(1)
            rows = out[chunk.offset : chunk.offset + chunk.length]
            long_prefill.attend_long(gpu, queries, attention, cache, pages, chunk, rows)
        return out.flatten(1)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
        return sampling.sample(self._gpu, logits, slots, positions, table)

    def warm_up(self, attention: Attention, cache: Tensor, dtype: torch.dtype) -> None:
        if cache.dtype == torch.float8_e4m3fn:
            self._require_fp8("an fp8 KV cache needs", "leave out --kv-cache-dtype")
        self._attend_once(attention, cache, dtype)
        choice = self._limits.prefill_attention
        obstacle = self._cudnn_obstacle(attention, dtype)
        if choice == "cudnn" and obstacle:
            raise UsageError(f"cuDNN attention {obstacle}; use --prefill-attention-backend triton")
        # Before Hopper, cuDNN has no lead over the paged kernel that would pay for gathering.
        if choice == "cudnn" or (choice == "auto" and not obstacle and self._gpu.has_descriptors):
            long_prefill.warm_up(self._gpu, self._limits, attention, cache, dtype)
            self._cudnn_attentions.add((attention.heads, attention.kv_heads, attention.head_dim))

    def _attend_once(self, attention: Attention, cache: Tensor, dtype: torch.dtype) -> None:
        """Compiles the paged kernels with one decode and one chunk, on pages that are not the pool's."""
        pages = cache.new_empty_strided((2, *cache.shape[1:]), cache.stride())
        rows = torch.tensor([[0, 0], [0, 1], [1, 0]], dtype=torch.int32, device=cache.device)
        positions, slots, counts = rows
        chunks = rows.new_tensor([Chunk(offset=1, length=1, slot=1, position=0)])
        batch = Batch(positions, slots, slots[:, None], counts[:1], 1, chunks, None)
        width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
        self.prepare(batch, attention)
        self.attend(cache.new_zeros((2, width), dtype=dtype), attention, pages, batch)

    def _uses_cudnn(self, attention: Attention) -> bool:
        planned = (attention.heads, attention.kv_heads, attention.head_dim) in self._cudnn_attentions
        return planned and not self._window_binds(attention)

    def _window_binds(self, attention: Attention) -> bool:
        return attention.window is not None and attention.window < self._limits.context_length

    def _cudnn_obstacle(self, attention: Attention, dtype: torch.dtype) -> str | None:
        if dtype == torch.float32:
            return "needs a 16-bit --dtype"
        if self._window_binds(attention):
            return "has no sliding window"
        if attention.head_dim > 128:
            return "takes head sizes up to 128"
        if self._gpu.capability < (8, 0) or not torch.backends.cudnn.is_available():
            return "is not available on this GPU or in this build of torch"
        return None

    def _require_fp8(self, subject: str, remedy: str) -> None:
        if not self._gpu.has_fp8:
            raise UsageError(f"{subject} a GPU of compute capability 8.9 or newer; {remedy}")

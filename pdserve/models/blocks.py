"""A layer's attention and MLP blocks. Each loads its rank's shard, and adds its output to the residual."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.kernels.interface import Attention, Batch, Experts, Kernels, LatentAttention, Linear, Norm
from pdserve.kernels.reference.linear import stack
from pdserve.models.group import Group
from pdserve.models.loading.weights import Loader, TensorSlice
from pdserve.models.spec import ExpertSpec, LatentSpec, ModelSpec

LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


def _same_precision(name: str, *linears: Linear) -> tuple[Linear, ...]:
    """Check that projections which are about to be fused have the same precision."""
    if len({linear.scale is None for linear in linears}) > 1:
        raise UsageError(
            f"{name} stores some projections in fp8 and others not, but they are computed together: add "
            "--quantization fp8, or use the 16-bit checkpoint"
        )
    return linears


@dataclass(frozen=True)
class BuildContext:
    """What every block is built from."""

    spec: ModelSpec
    loader: Loader
    kernels: Kernels
    group: Group
    cos_sin: Tensor
    ep_size: int

    def checksum(self) -> str:
        """Of the weights that all ranks have loaded so far."""
        return f"{int(self.group.all_gather(self.loader.checksum.value[None]).sum()) % 2**64:016x}"

    def norm(self, name: str, size: int, eps: float | None = None) -> Norm:
        return Norm(self.loader.tensor(f"{name}.weight", size), eps or self.spec.norm_eps)

    def vocab_shard(self, name: str, size: int) -> Tensor:
        """This rank's rows of an embedding or an LM head, padded to the same length on every rank."""
        shard = self.group.shard
        rows = self.loader.tensor(name, size, self.spec.hidden, part=TensorSlice(shard.part(size)))
        missing = -(-size // shard.size) - len(rows)
        return F.pad(rows, (0, 0, 0, missing)) if missing else rows

    def feed_forward(
        self, names: list[str], width: int, shard: Shard, bias: bool = False
    ) -> tuple[Linear, Linear]:
        """The fused gate and up projections, and the down projection."""
        hidden, share = self.spec.hidden, shard.part(width)
        gate, up = (self.loader.linear(name, width, hidden, TensorSlice(share), bias) for name in names[:2])
        down = self.loader.linear(names[2], hidden, width, TensorSlice(columns=share), bias)
        return self.kernels.join_gate_up(*_same_precision(names[0].rpartition(".")[0], gate, up)), down


class Block:
    def __init__(self, context: BuildContext, norm: str) -> None:
        self._kernels, self._group = context.kernels, context.group
        self.norm = context.norm(norm, context.spec.hidden)

    def add_projection(self, x: Tensor, linear: Linear, hidden: Tensor) -> None:
        """Add a row-parallel projection of `x` to the residual `hidden`, and all-reduce it."""
        self._group.prepare_all_reduce(hidden)
        self._kernels.linear_add(x, linear, hidden)
        self._group.all_reduce(hidden)


class GroupedQueryBlock(Block):
    def __init__(
        self, context: BuildContext, layer: str, inputs: int | None = None, window: int | None = None
    ) -> None:
        super().__init__(context, f"{layer}.input_layernorm")
        spec, loader, shard, name = context.spec, context.loader, context.group.shard, f"{layer}.self_attn"
        dim, kv_heads, inputs = spec.head_dim, shard.kv_heads(spec.kv_heads), inputs or spec.hidden
        queries = shard.part(spec.heads * dim)
        is_first_replica = shard.rank % shard.copies(spec.kv_heads) == 0
        keys = TensorSlice(range(kv_heads.start * dim, kv_heads.stop * dim), in_checksum=is_first_replica)
        projections = (
            loader.linear(f"{name}.q_proj", spec.heads * dim, inputs, TensorSlice(queries), spec.qkv_bias),
            loader.linear(f"{name}.k_proj", spec.kv_heads * dim, inputs, keys, spec.qkv_bias),
            loader.linear(f"{name}.v_proj", spec.kv_heads * dim, inputs, keys, spec.qkv_bias),
        )
        self.qkv = stack(*_same_precision(name, *projections))
        self.output = loader.linear(
            f"{name}.o_proj", spec.hidden, spec.heads * dim, TensorSlice(columns=queries), spec.output_bias
        )
        q_norm, k_norm = (context.norm(f"{name}.{x}_norm", dim) if spec.qk_norm else None for x in "qk")
        self.attention = Attention(
            len(queries) // dim, len(kv_heads), dim, context.cos_sin, q_norm, k_norm, window
        )

    def __call__(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        qkv = self._kernels.norm_linear(hidden, self.norm, self.qkv)
        self.add_projection(self._kernels.attend(qkv, self.attention, cache, batch), self.output, hidden)


def _pair_halves(linear: Linear, width: int, rotated: int) -> Linear:
    """Reorder the last `rotated` of every `width` outputs, so that rope pairs halves and not neighbours."""
    order = torch.arange(len(linear.weight), device=linear.weight.device).view(-1, width)
    rows = torch.cat([order[:, :-rotated], order[:, -rotated::2], order[:, 1 - rotated :: 2]], 1).flatten()
    return Linear(linear.weight[rows], None, None if linear.scale is None else linear.scale[rows])


class LatentBlock(Block):
    """Multi-head latent attention. Heads are split among ranks, and the compressed KV is replicated."""

    def __init__(self, context: BuildContext, layer: str, latent: LatentSpec) -> None:
        super().__init__(context, f"{layer}.input_layernorm")
        spec, loader, shard, name = context.spec, context.loader, context.group.shard, f"{layer}.self_attn"
        self._head_width, self._cached = latent.key_dim + spec.head_dim, latent.rank + spec.head_dim
        width, inputs = spec.heads * self._head_width, latent.query_rank or spec.hidden
        q_proj = "q_b_proj" if latent.query_rank else "q_proj"
        query = loader.linear(f"{name}.{q_proj}", width, inputs, TensorSlice(shard.part(width)))
        compress = loader.linear(f"{name}.kv_a_proj_with_mqa", self._cached, spec.hidden, loader.replicated)
        if latent.interleaved:
            query = _pair_halves(query, self._head_width, spec.head_dim)
            compress = _pair_halves(compress, self._cached, spec.head_dim)
        self._query_up: tuple[Norm, Linear] | None = None
        if latent.query_rank:
            self._query_up = context.norm(f"{name}.q_a_layernorm", inputs, LATENT_NORM_EPS), query
            query = loader.linear(f"{name}.q_a_proj", inputs, spec.hidden, loader.replicated)
        self._down = stack(*_same_precision(name, compress, query))
        width = spec.heads * (latent.key_dim + latent.value_dim)
        up = loader.tensor(
            f"{name}.kv_b_proj.weight", width, latent.rank, part=TensorSlice(shard.part(width))
        )
        key_up, value_up = up.view(spec.heads // shard.size, -1, latent.rank).split(
            [latent.key_dim, latent.value_dim], 1
        )
        norm = context.norm(f"{name}.kv_a_layernorm", latent.rank, LATENT_NORM_EPS)
        self.attention = LatentAttention(
            key_up.contiguous(), value_up.mT.contiguous(), norm, context.cos_sin, latent.scale
        )
        width = spec.heads * latent.value_dim
        self._output = loader.linear(
            f"{name}.o_proj", spec.hidden, width, TensorSlice(columns=shard.part(width))
        )

    def __call__(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        down = self._kernels.norm_linear(hidden, self.norm, self._down)
        compressed, q = down[:, : self._cached], down[:, self._cached :]
        if self._query_up:
            q = self._kernels.norm_linear(q, *self._query_up)
        q = q.unflatten(1, (-1, self._head_width))
        attended = self._kernels.attend_latent(q, compressed, self.attention, cache, batch)
        self.add_projection(attended, self._output, hidden)


class MlpBlock(Block):
    def __init__(self, context: BuildContext, layer: str) -> None:
        super().__init__(context, f"{layer}.post_attention_layernorm")
        names = [f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
        spec = context.spec
        self._gate_up, self._down = context.feed_forward(
            names, spec.intermediate, context.group.shard, spec.mlp_bias
        )

    def __call__(self, hidden: Tensor) -> None:
        gated = self._kernels.norm_gated_linear(hidden, self.norm, self._gate_up)
        self.add_projection(gated, self._down, hidden)


def _by_expert(linears: tuple[Linear, ...]) -> Linear:
    joined = stack(*linears)
    scale = None if joined.scale is None else joined.scale.view(len(linears), -1)
    return replace(joined, weight=joined.weight.unflatten(0, (len(linears), -1)), scale=scale)


class ExpertBlock(Block):
    """The experts are divided among `ep_size` groups of ranks, and split by tensor parallelism in a group."""

    def __init__(self, context: BuildContext, layer: str, spec: ExpertSpec) -> None:
        super().__init__(context, f"{layer}.post_attention_layernorm")
        loader, shard = context.loader, context.group.shard
        name, count = f"{layer}.{spec.block}", spec.routing.experts
        ranks_per_group = shard.size // context.ep_size
        local = Shard(shard.rank // ranks_per_group, context.ep_size).part(count)
        within = Shard(shard.rank % ranks_per_group, ranks_per_group)
        each = [
            context.feed_forward(
                [f"{name}.experts.{e}.{p}" for p in spec.projections], spec.intermediate, within
            )
            for e in local
        ]
        gate_up, down = (_by_expert(_same_precision(name, *same)) for same in zip(*each, strict=True))
        bias = None
        if spec.routing.biased:
            bias = loader.tensor(f"{name}.gate.e_score_correction_bias", count, dtype=torch.float32)
        router = loader.tensor(f"{name}.gate.weight", count, context.spec.hidden)
        self.experts = Experts(spec.routing, router, bias, local, gate_up, down)
        names = [f"{name}.shared_experts.{projection}" for projection in spec.projections]
        self._shared = (
            context.feed_forward(names, spec.shared_intermediate, shard) if spec.shared_intermediate else None
        )

    def __call__(self, hidden: Tensor) -> None:
        kernels, shared = self._kernels, None
        x = kernels.normalize(hidden, self.norm)
        if self._shared:
            shared = kernels.norm_gated_linear(hidden, self.norm, self._shared[0]), self._shared[1]
        self._group.prepare_all_reduce(hidden)
        if shared:
            kernels.linear_add(*shared, hidden)
        kernels.experts_add(x, self.experts, hidden)
        self._group.all_reduce(hidden)

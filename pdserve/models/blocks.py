"""A layer's attention and MLP blocks. Each loads its rank's shard, and adds its output to the residual."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.kernels.interface import Attention, Batch, Kernels, LatentAttention, Linear, Norm
from pdserve.kernels.reference.linear import select_outputs, stack
from pdserve.kernels.reference.packed import dequantize
from pdserve.models.experts.dispatch import ExpertDispatch
from pdserve.models.formats.kv_scales import KVScales, scale_rope_key
from pdserve.models.group import Group
from pdserve.models.loading.sources import TensorSlice
from pdserve.models.loading.weights import Loader
from pdserve.models.rope import cos_sin_table, describe_rope, partial_rope_order, query_scale_table
from pdserve.models.spec import GroupedQuerySpec, LatentSpec, ModelSpec

LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


def same_precision(name: str, *linears: Linear) -> tuple[Linear, ...]:
    """Projections that are about to be fused. If the checkpoint has some in 16 bits, all become so."""
    if plain := next((each for each in linears if not each.is_quantized), None):
        dtype = plain.weight.dtype
        return tuple(
            Linear(dequantize(each).to(dtype), each.bias, origins=each.origins) if each.is_quantized else each
            for each in linears
        )
    if len({linear.precision for linear in linears}) > 1:
        raise UsageError(
            f"{name} stores projections in different formats, but they are computed together: add "
            "--quantization none, or use the 16-bit checkpoint"
        )
    return linears


@dataclass(frozen=True)
class BuildContext:
    """What every block is built from."""

    spec: ModelSpec
    loader: Loader
    kernels: Kernels
    group: Group
    context_length: int
    ep_size: int
    dispatch: ExpertDispatch | None = None  # without it, the ranks of `group` have all experts between them
    expert_checksums: dict[str, Tensor] = field(default_factory=dict)  # with it: of this rank's, by layer
    # What one block leaves for later ones, until the forward pass ends.
    carried: dict[object, Tensor] = field(default_factory=dict)
    _rope_tables: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def cos_sin(self, rope: dict[str, Any], head_dim: int) -> Tensor:
        """Layers with the same rope share one table."""
        if (key := (describe_rope(rope), head_dim)) not in self._rope_tables:
            table = cos_sin_table(rope, head_dim, self.context_length, self.spec.rotary_dim)
            self._rope_tables[key] = table.to(self.loader.device)
        return self._rope_tables[key]

    def checksum(self) -> str:
        """Of the weights that all ranks have loaded so far."""
        total = int(self.group.all_gather(self.loader.checksum.value[None]).sum())
        if self.dispatch and self.expert_checksums:  # unlike other weights, they are not in every set
            total += int(self.dispatch.group.all_gather(torch.stack([*self.expert_checksums.values()])).sum())
        return f"{total % 2**64:016x}"

    def norm(self, name: str, size: int, eps: float | None = None, part: TensorSlice | None = None) -> Norm:
        offset = self.spec.norm_offset
        # In 16 bits, adding the offset would round away the weight's low bits.
        weight = self.loader.tensor(
            f"{name}.weight", size, part=part, dtype=torch.float32 if offset else None
        )
        return Norm(weight + offset if offset else weight, eps or self.spec.norm_eps)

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
        up = self.loader.linear(names[1], width, hidden, TensorSlice(share), bias)
        down = self.loader.linear(names[2], hidden, width, TensorSlice(columns=share), bias)
        if self.spec.activation == "relu2":
            return self.kernels.join_gate_up(None, up), down
        gate = self.loader.linear(names[0], width, hidden, TensorSlice(share), bias)
        return self.kernels.join_gate_up(*same_precision(names[0].rpartition(".")[0], gate, up)), down


class Block:
    def __init__(self, context: BuildContext, norm: str, post_norm: str | None = None) -> None:
        self._kernels, self._group = context.kernels, context.group
        self.norm = context.norm(norm, context.spec.hidden)
        self._post_norm = context.norm(post_norm, context.spec.hidden) if post_norm else None

    def add_projection(self, x: Tensor, linear: Linear, hidden: Tensor) -> None:
        """Add a row-parallel projection of `x` to the residual `hidden`, and all-reduce it."""
        if self._post_norm:  # the norm needs the sum over the ranks, without the residual
            out = torch.zeros_like(hidden)
            self._kernels.linear_add(x, linear, out)
            hidden += self._kernels.normalize(self._group.all_reduce(out), self._post_norm)
            return
        self._group.prepare_all_reduce(hidden)
        self._kernels.linear_add(x, linear, hidden)
        self._group.all_reduce(hidden)


def _reorder(values: Tensor, order: Tensor) -> Tensor:
    """Put each head's rows in this order."""
    return values.unflatten(0, (-1, len(order)))[:, order.to(values.device)].flatten(0, 1)


def _reorder_outputs(linear: Linear, order: Tensor) -> Linear:
    return linear.map(lambda values: _reorder(values, order))


class GroupedQueryBlock(Block):
    def __init__(
        self, context: BuildContext, layer: str, mixer: GroupedQuerySpec, inputs: int | None = None
    ) -> None:
        spec, loader, shard = context.spec, context.loader, context.group.shard
        name = f"{layer}.{spec.names.attention}"
        post_norm = f"{layer}.post_attention_layernorm" if spec.post_norms else None
        super().__init__(context, f"{layer}.{spec.names.mixer_norm}", post_norm)
        dim, kv_heads, inputs = mixer.head_dim, shard.kv_heads(mixer.kv_heads), inputs or spec.hidden
        heads, q_width, kv_width = shard.part(mixer.heads), mixer.heads * dim, mixer.kv_heads * dim
        queries = TensorSlice(shard.part(q_width))
        is_first_replica = shard.rank % shard.copies(mixer.kv_heads) == 0
        keys = TensorSlice(range(kv_heads.start * dim, kv_heads.stop * dim), in_checksum=is_first_replica)
        stored, self._is_gated, gates = q_width * (1 + spec.attention_gate), spec.attention_gate, []
        q = loader.linear(f"{name}.q_proj", stored, inputs, TensorSlice(shard.part(stored)), spec.qkv_bias)
        if self._is_gated:  # each head's query is followed by its gate
            rows = torch.arange(2 * len(heads) * dim).view(-1, 2, dim)
            q, gates = select_outputs(q, rows[:, 0]), [select_outputs(q, rows[:, 1])]
        k = v = loader.linear(f"{name}.k_proj", kv_width, inputs, keys, spec.qkv_bias)
        if not mixer.keys_as_values:
            v = loader.linear(f"{name}.v_proj", kv_width, inputs, keys, spec.qkv_bias)
        self.output = loader.linear(
            f"{name}.o_proj", spec.hidden, q_width, TensorSlice(columns=queries.rows), spec.output_bias
        )
        q_norm, k_norm = (context.norm(f"{name}.{x}_norm", dim) if spec.qk_norm else None for x in "qk")
        self._norms_across_heads: list[Norm] = []
        if spec.qk_norm_across_heads:
            self._norms_across_heads = [
                context.norm(f"{name}.q_norm", q_width, part=queries),
                context.norm(f"{name}.k_norm", kv_width, part=keys),
            ]
        if spec.rotary_dim:
            order = partial_rope_order(dim, spec.rotary_dim)
            q, k = _reorder_outputs(q, order), _reorder_outputs(k, order)
            for norm in filter(None, (q_norm, k_norm, *self._norms_across_heads)):
                norm.weight = _reorder(norm.weight, order)
        self.qkv = stack(*same_precision(name, q, k, v, *gates))
        sinks = None
        if spec.sinks:
            sinks = loader.tensor(f"{name}.sinks", mixer.heads, part=TensorSlice(heads), dtype=torch.float32)
        scales = query_scale_table(mixer.rope, context.context_length)
        self._query_scales = None if scales is None else scales.to(loader.device, self.norm.weight.dtype)
        self.attention = Attention(
            len(heads),
            len(kv_heads),
            dim,
            context.cos_sin(mixer.rope, dim),
            q_norm,
            k_norm,
            mixer.window,
            scale=spec.attention_scale,
            soft_cap=spec.attention_soft_cap,
            sinks=sinks,
            v_norm_eps=spec.norm_eps if spec.v_norm else None,
        )
        self._kv_scales = KVScales.load(loader, name, self.attention)
        self.shares_kv, self._carried = False, context.carried  # set by a later layer that reads this KV

    def __call__(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        qkv, gate = self._project(hidden, batch)
        if self.shares_kv:
            self._carried[self] = qkv[:, self.attention.heads * self.attention.head_dim :]
        attended = self._kernels.attend(qkv, self.attention, cache, batch)
        if self._kv_scales:
            self._kv_scales.scale_output(attended)
        if gate is not None:
            attended = self._kernels.sigmoid_gate(attended, gate)
        self.add_projection(attended, self.output, hidden)

    def store(self, hidden: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Only write the tokens' KV. Returns the projections that it is made from."""
        qkv, _ = self._project(hidden, batch)
        self._kernels.store(qkv, self.attention, cache, batch)
        return qkv[:, self.attention.heads * self.attention.head_dim :]

    def _project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The queries, keys and values, and any output gates."""
        qkv = self._kernels.norm_linear(hidden, self.norm, self.qkv)
        gate = None
        if self._is_gated:
            qkv, gate = qkv.tensor_split([-self.attention.heads * self.attention.head_dim], 1)
        if self._norms_across_heads:
            self._normalize_across_heads(qkv)
        if self._query_scales is not None:
            queries = qkv[:, : self.attention.heads * self.attention.head_dim]
            queries *= self._query_scales.index_select(0, batch.positions)
        if self._kv_scales:
            self._kv_scales.scale_inputs(qkv)
        return qkv, gate

    def _normalize_across_heads(self, qkv: Tensor) -> None:
        """RMS norms of q and of k, in place. Each rank has only its own heads, so the ranks average."""
        q_norm, k_norm = self._norms_across_heads
        q, k, _ = qkv.split([len(q_norm.weight), len(k_norm.weight), len(k_norm.weight)], 1)
        squares = torch.stack([self._kernels.token_ops.mean_square(x) for x in (q, k)])
        inverses = torch.rsqrt(self._group.all_reduce(squares) / self._group.shard.size + q_norm.eps)
        torch.mul(q * inverses[0], q_norm.weight, out=q)
        torch.mul(k * inverses[1], k_norm.weight, out=k)


def _pair_halves(linear: Linear, width: int, rotated: int) -> Linear:
    """Reorder the last `rotated` of every `width` outputs, so that rope pairs halves and not neighbours."""
    order = torch.arange(len(linear.weight), device=linear.weight.device).view(-1, width)
    rows = torch.cat([order[:, :-rotated], order[:, -rotated::2], order[:, 1 - rotated :: 2]], 1).flatten()
    return linear.rows(rows)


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
        query, compress = scale_rope_key(loader, name, query, compress, self._head_width, spec.head_dim)
        if latent.interleaved:
            query = _pair_halves(query, self._head_width, spec.head_dim)
            compress = _pair_halves(compress, self._cached, spec.head_dim)
        self.query_up: tuple[Norm, Linear] | None = None
        if latent.query_rank:
            self.query_up = context.norm(f"{name}.q_a_layernorm", inputs, LATENT_NORM_EPS), query
            query = loader.linear(f"{name}.q_a_proj", inputs, spec.hidden, loader.replicated)
        self._down = stack(*same_precision(name, compress, query))
        width = spec.heads * (latent.key_dim + latent.value_dim)
        up = loader.tensor(
            f"{name}.kv_b_proj.weight", width, latent.rank, part=TensorSlice(shard.part(width))
        )
        key_up, value_up = up.view(spec.heads // shard.size, -1, latent.rank).split(
            [latent.key_dim, latent.value_dim], 1
        )
        norm = context.norm(f"{name}.kv_a_layernorm", latent.rank, LATENT_NORM_EPS)
        cos_sin = context.cos_sin(spec.rope, spec.head_dim)
        self.attention = LatentAttention(
            key_up.contiguous(), value_up.mT.contiguous(), norm, cos_sin, latent.scale
        )
        width = spec.heads * latent.value_dim
        self._output = loader.linear(
            f"{name}.o_proj", spec.hidden, width, TensorSlice(columns=shard.part(width))
        )

    def __call__(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        down = self._kernels.norm_linear(hidden, self.norm, self._down)
        compressed, query_latent = down[:, : self._cached], down[:, self._cached :]
        q = self._kernels.norm_linear(query_latent, *self.query_up) if self.query_up else query_latent
        q = q.unflatten(1, (-1, self._head_width))
        attended = self.attend(hidden, query_latent, q, compressed, cache, batch)
        self.add_projection(attended, self._output, hidden)

    def attend(
        self, hidden: Tensor, query_latent: Tensor, q: Tensor, compressed: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """The first two arguments are for sparse attention, whose indexer reads them."""
        return self._kernels.attend_latent(q, compressed, self.attention, cache, batch)

    def store(self, hidden: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Only write the tokens' KV. Returns the projections that it is made from."""
        compressed = self._kernels.norm_linear(hidden, self.norm, self._down)[:, : self._cached]
        self._kernels.store_latent(compressed, self.attention, cache, batch)
        return compressed


class MlpBlock(Block):
    def __init__(self, context: BuildContext, layer: str) -> None:
        spec = context.spec
        if spec.post_norms:
            super().__init__(
                context, f"{layer}.pre_feedforward_layernorm", f"{layer}.post_feedforward_layernorm"
            )
        else:
            super().__init__(context, f"{layer}.{spec.names.mlp_norm}")
        names = [f"{layer}.{spec.names.mlp}.{name}_proj" for name in ("gate", "up", "down")]
        self._activation = spec.activation
        self._gate_up, self._down = context.feed_forward(
            names, spec.intermediate, context.group.shard, spec.mlp_bias
        )

    def __call__(self, hidden: Tensor) -> None:
        gated = self._kernels.norm_gated_linear(
            hidden, self.norm, self._gate_up, self._activation, self._down
        )
        self.add_projection(gated, self._down, hidden)

"""Gemma 4's own blocks: experts beside the MLP, and the small members' shared KV and per-layer embeddings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.interface import Batch, Norm
from pdserve.models.blocks import Block, BuildContext, GroupedQueryBlock, MlpBlock
from pdserve.models.experts.block import RoutedExperts
from pdserve.models.loading.sources import TensorSlice
from pdserve.models.spec import ExpertSpec

PER_LAYER_INPUTS = "per-layer inputs"  # their key in `BuildContext.carried`


class SharedKvBlock(Block):
    """Attention with its own queries, over an earlier layer's KV.

    The kernels store a token's KV as they attend. So this layer gives them the earlier layer's keys and
    values again, and they write the same bytes a second time.
    """

    def __init__(self, context: BuildContext, layer: str, source: GroupedQueryBlock) -> None:
        super().__init__(context, f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        spec, loader, name = context.spec, context.loader, f"{layer}.self_attn"
        width = spec.heads * source.attention.head_dim
        share = context.group.shard.part(width)
        self._query = loader.linear(f"{name}.q_proj", width, spec.hidden, TensorSlice(share), spec.qkv_bias)
        self._output = loader.linear(
            f"{name}.o_proj", spec.hidden, width, TensorSlice(columns=share), spec.output_bias
        )
        q_norm = context.norm(f"{name}.q_norm", source.attention.head_dim)
        self.attention = replace(source.attention, q_norm=q_norm)
        self._source, self._context = source, context
        source.shares_kv = True

    def __call__(self, hidden: Tensor, cache: Tensor, batch: Batch) -> None:
        kernels, kv = self._context.kernels, self._context.carried[self._source]
        qkv = torch.cat([kernels.norm_linear(hidden, self.norm, self._query), kv], 1)
        self.add_projection(kernels.attend(qkv, self.attention, cache, batch), self._output, hidden)


class MlpAndExpertsBlock:
    """A plain MLP and the experts read the same input. Each output has a norm, and so has their sum."""

    def __init__(self, context: BuildContext, layer: str, spec: ExpertSpec) -> None:
        self._kernels, self._group, self._activation = context.kernels, context.group, context.spec.activation
        loader, hidden = context.loader, context.spec.hidden
        self._mlp_norm, self._experts_norm = (
            context.norm(f"{layer}.pre_feedforward_layernorm{suffix}", hidden) for suffix in ("", "_2")
        )
        self._mlp_post_norm, self._experts_post_norm, self._post_norm = (
            context.norm(f"{layer}.post_feedforward_layernorm{suffix}", hidden) for suffix in ("_1", "_2", "")
        )
        names = [f"{layer}.mlp.{projection}" for projection in spec.projections]
        self._gate_up, self._down = context.feed_forward(
            names, context.spec.intermediate, context.group.shard
        )
        scale = loader.tensor(f"{layer}.router.scale", hidden, dtype=torch.float32)
        self._router_norm = Norm(scale * hidden**-0.5, context.spec.norm_eps)
        self._routed = RoutedExperts(context, layer, spec)
        self._routed.experts.output_scales = loader.tensor(
            f"{layer}.router.per_expert_scale", spec.routing.experts, dtype=torch.float32
        )

    def __call__(self, hidden: Tensor) -> None:
        kernels, normalize = self._kernels, self._kernels.normalize
        outputs = hidden.new_zeros(2, *hidden.shape)  # one tensor, so that one all-reduce serves both
        gated = kernels.norm_gated_linear(hidden, self._mlp_norm, self._gate_up, self._activation, self._down)
        kernels.linear_add(gated, self._down, outputs[0])
        x, router_input = normalize(hidden, self._experts_norm), normalize(hidden, self._router_norm)
        self._routed.start(x, router_input)(outputs[1])
        mlp, experts = self._group.all_reduce(outputs)
        total = normalize(mlp, self._mlp_post_norm) + normalize(experts, self._experts_post_norm)
        hidden += normalize(total, self._post_norm)


class PerLayerEmbedding:
    """A small input for each layer: a second embedding of the token, plus a projection of the first."""

    def __init__(self, context: BuildContext) -> None:
        self._kernels, self._group, self._carried = context.kernels, context.group, context.carried
        spec, loader = context.spec, context.loader
        self._size, width = spec.per_layer_input, spec.layers * spec.per_layer_input
        columns = TensorSlice(columns=context.group.shard.part(width))
        self._table = loader.tensor(
            "model.embed_tokens_per_layer.weight", spec.vocab_size, width, part=columns
        )
        self._projection = loader.tensor("model.per_layer_model_projection.weight", width, spec.hidden)
        self._norm = context.norm("model.per_layer_projection_norm", self._size)

    def __call__(self, tokens: Tensor, embedded: Tensor) -> None:
        ops = self._kernels.token_ops
        projected = ops.linear(embedded, self._projection).mul_(embedded.shape[1] ** -0.5)
        inputs = self._kernels.normalize(projected.view(-1, self._size), self._norm).view_as(projected)
        looked_up = self._group.all_gather(self._table.index_select(0, tokens))
        inputs = ops.apply(partial(Tensor.add_, alpha=self._size**0.5), inputs, looked_up).mul_(0.5**0.5)
        self._carried[PER_LAYER_INPUTS] = inputs.view(len(tokens), -1, self._size)


class PerLayerInputBlock:
    """Adds a layer's own input to the residual, through a gate. It is small, so every rank computes it."""

    def __init__(self, context: BuildContext, layer: str, index: int) -> None:
        self._kernels, self._carried, self._index = context.kernels, context.carried, index
        loader, hidden, size = context.loader, context.spec.hidden, context.spec.per_layer_input
        self._gate = loader.tensor(f"{layer}.per_layer_input_gate.weight", size, hidden)
        self._projection = loader.tensor(f"{layer}.per_layer_projection.weight", hidden, size)
        self._norm = context.norm(f"{layer}.post_per_layer_input_norm", hidden)

    def __call__(self, hidden: Tensor) -> None:
        ops = self._kernels.token_ops
        gated = ops.apply(partial(F.gelu, approximate="tanh"), ops.linear(hidden, self._gate))
        gated *= self._carried[PER_LAYER_INPUTS][:, self._index]
        hidden += self._kernels.normalize(ops.linear(gated, self._projection), self._norm)


class Gemma4FeedForward:
    """All that follows a layer's attention. At the end, a scalar multiplies the whole residual."""

    def __init__(self, context: BuildContext, layer: str, index: int) -> None:
        spec = context.spec
        context = replace(context, spec=replace(spec, intermediate=spec.mlp_width(index)))
        self._blocks: list[Callable[[Tensor], None]] = [
            MlpAndExpertsBlock(context, layer, spec.experts) if spec.experts else MlpBlock(context, layer)
        ]
        if spec.per_layer_input:
            self._blocks.append(PerLayerInputBlock(context, layer, index))
        self._scalar = float(context.loader.tensor(f"{layer}.layer_scalar", 1))

    def __call__(self, hidden: Tensor) -> None:
        for block in self._blocks:
            block(hidden)
        hidden *= self._scalar

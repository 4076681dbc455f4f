"""A layer's mixture of experts. It loads its rank's experts, and adds their output to the residual."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.common.layout import Shard
from pdserve.kernels.interface import Experts, Linear
from pdserve.models.blocks import BuildContext, same_precision
from pdserve.models.experts.dispatch import Finish
from pdserve.models.loading.fingerprint import Checksum
from pdserve.models.loading.fused_experts import FusedExperts
from pdserve.models.loading.weights import Loader
from pdserve.models.spec import ExpertSpec


def _load_slots(
    context: BuildContext, name: str, spec: ExpertSpec
) -> tuple[range, list[tuple[Linear, Linear]]]:
    """The numbers of this rank's slots, and the projections of the expert in each."""
    loader, dispatch, groups = context.loader, context.dispatch, context.ep_size
    shard = (dispatch.group if dispatch else context.group).shard
    group, part = divmod(shard.rank, shard.size // groups)
    placed = dispatch.placement(name).ravel().tolist() if dispatch else range(spec.routing.experts)
    local, within = Shard(group, groups).part(len(placed)), Shard(part, shard.size // groups)
    if FusedExperts.is_stored(loader.source, f"{name}.experts"):
        loader = loader.reading(FusedExperts(loader.source, f"{name}.experts", spec, context.spec.hidden))
    originals = copies = replace(
        context, loader=loader, spec=replace(context.spec, hidden=spec.latent or context.spec.hidden)
    )
    if dispatch:  # only an expert's first slot counts in the checksum
        originals, copies = (replace(originals, loader=_summing_apart(loader)) for _ in range(2))
        context.expert_checksums[name] = originals.loader.checksum.value
    return local, [
        (originals if placed.index(placed[slot]) == slot else copies).feed_forward(
            [f"{name}.experts.{placed[slot]}.{projection}" for projection in spec.projections],
            spec.intermediate,
            within,
            spec.linear_bias,
        )
        for slot in local
    ]


def _summing_apart(loader: Loader) -> Loader:
    other = loader.reading(loader.source)
    other.checksum = Checksum(loader.device)
    return other


def load_experts(context: BuildContext, name: str, spec: ExpertSpec) -> Experts:
    """The router and this rank's share of the experts, from the tensors under `name`."""
    loader, count, hidden = context.loader, spec.routing.experts, context.spec.hidden
    local, each = _load_slots(context, name, spec)
    gate_up, down = (
        Linear.join(same_precision(name, *same), torch.stack) for same in zip(*each, strict=True)
    )
    bias = router_bias = None
    if spec.routing.biased:
        bias = loader.tensor(f"{name}.{spec.correction_bias}", count, dtype=torch.float32)
    if spec.linear_bias:
        router_bias = loader.tensor(f"{name}.{spec.router}.bias", count, dtype=torch.float32)
    router = loader.tensor(f"{name}.{spec.router}.weight", count, hidden)
    return Experts(
        spec.routing,
        router,
        bias,
        local,
        gate_up,
        down,
        router_bias=router_bias,
        swiglu_limit=spec.swiglu_limit,
        activation=context.spec.activation,
    )


class RoutedExperts:
    """The experts are divided among `ep_size` groups of ranks, and split by tensor parallelism in a group.

    With or without dispatch, each rank adds only a part of their output. An all-reduce over `context.group`
    completes it.
    """

    def __init__(self, context: BuildContext, name: str, spec: ExpertSpec) -> None:
        self.experts = load_experts(context, name, spec)
        self._kernels, self._dispatch, self._name = context.kernels, context.dispatch, name
        if self._dispatch:
            self._dispatch.add_layer(name, self.experts, spec.latent or context.spec.hidden)

    def start(self, x: Tensor, router_input: Tensor | None = None) -> Finish:
        """Send tokens to their experts. Work that is launched before the result is called hides the wait."""
        if not (dispatch := self._dispatch):
            return lambda residual: self._kernels.experts_add(x, self.experts, residual, router_input)
        layer = dispatch.layers[self._name]
        return dispatch.start(layer, x, dispatch.choose(layer, x if router_input is None else router_input))


class ExpertBlock:
    def __init__(self, context: BuildContext, layer: str, spec: ExpertSpec) -> None:
        self._kernels, self._group = context.kernels, context.group
        self.norm = context.norm(f"{layer}.{context.spec.names.mlp_norm}", context.spec.hidden)
        loader, shard, hidden = context.loader, context.group.shard, context.spec.hidden
        name = f"{layer}.{spec.block}"
        self._routed = RoutedExperts(context, name, spec)
        self.experts = self._routed.experts
        names = [f"{name}.{spec.shared}.{projection}" for projection in spec.projections]
        width, bias = spec.shared_intermediate, context.spec.mlp_bias
        self._shared = context.feed_forward(names, width, shard, bias) if width else None
        self._latent: tuple[Linear, Linear] | None = None
        if latent := spec.latent:  # every rank projects its own experts' sum back, so only one adds that bias
            whole, is_first = loader.replicated, context.group.is_first_rank
            self._latent = (
                loader.linear(f"{name}.fc1_latent_proj", latent, hidden, whole, bias),
                loader.linear(f"{name}.fc2_latent_proj", hidden, latent, whole, bias and is_first),
            )
        self._shared_gate = (
            loader.tensor(f"{name}.{spec.shared}_gate.weight", 1, hidden) if spec.shared_gate else None
        )

    def __call__(self, hidden: Tensor, output: Tensor | None = None) -> None:
        """With `output`, `hidden` is only read. The result is added to it before the all-reduce."""
        kernels, shared = self._kernels, None
        x = kernels.normalize(hidden, self.norm)
        inputs = kernels.norm_linear(hidden, self.norm, self._latent[0]) if self._latent else x
        add_routed = self._routed.start(inputs, router_input=x)
        if self._shared:
            gate_up, down = self._shared
            only_for = down if self._shared_gate is None else None
            gated = kernels.norm_gated_linear(hidden, self.norm, gate_up, self.experts.activation, only_for)
            if self._shared_gate is not None:  # scaling the down projection's input scales its output
                ops = kernels.token_ops
                gated = gated * ops.apply(torch.sigmoid, ops.linear(x, self._shared_gate))
            shared = gated, down
        if output is None:
            self._group.prepare_all_reduce(hidden)
        else:
            hidden = output
        if shared:
            kernels.linear_add(*shared, hidden)
        if self._latent:
            add_routed(routed := torch.zeros_like(inputs))
            kernels.linear_add(routed, self._latent[1], hidden)
        else:
            add_routed(hidden)
        self._group.all_reduce(hidden)

"""Blocks that keep recurrent state: Gated DeltaNet and Mamba2."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from pdserve.common.layout import Shard
from pdserve.kernels.interface import Batch, GatedNorm, Kernels, Linear, Recurrence
from pdserve.kernels.reference.linear import select_outputs, stack
from pdserve.models.blocks import Block, BuildContext
from pdserve.models.loading.sources import TensorSlice
from pdserve.models.spec import RecurrentSpec

ROW_MULTIPLE = 16  # a GPU's fp8 matmul needs this of a projection's outputs, and the others are faster


class RecurrentCore:
    """A layer's recurrence, with speculation's rollback.

    State cannot be moved back. So a round of drafts leaves it as it was and keeps the layer's inputs, and
    `accept` then runs the accepted tokens once more. That needs far less memory than a state for each draft.
    """

    def __init__(self, kernels: Kernels, recurrence: Recurrence) -> None:
        self._kernels, self._recurrence = kernels, recurrence
        self._kept: list[Tensor] = []

    def reserve(self, tokens: int) -> None:
        """Allocate room for the inputs of the largest round."""
        layout, weight = self._recurrence.layout, self._recurrence.conv_weight
        gates = layout.heads * (2 if self._recurrence.rule == "delta" else 1)
        self._kept = [weight.new_zeros(tokens, width) for width in (layout.channels, gates)]

    def __call__(self, qkv: Tensor, gates: Tensor, pool: Tensor, batch: Batch) -> Tensor:
        if batch.is_tentative:
            qkv, gates = (
                kept[: len(new)].copy_(new) for kept, new in zip(self._kept, (qkv, gates), strict=True)
            )
        return self._kernels.recur(qkv, gates, self._recurrence, pool, batch)

    def accept(self, pool: Tensor, batch: Batch) -> None:
        qkv, gates = (kept[: len(batch.positions)] for kept in self._kept)
        self._kernels.recur(qkv, gates, self._recurrence, pool, batch)


def _shares(shard: Shard, widths: Sequence[int]) -> list[TensorSlice]:
    """This rank's rows of each section, in a tensor whose consecutive sections have these widths."""
    sections = zip(accumulate(widths, initial=0), map(shard.part, widths), strict=False)
    return [TensorSlice(range(first + rows.start, first + rows.stop)) for first, rows in sections]


def _fuse(parts: Sequence[Linear]) -> Linear:
    """One projection, padded with copies of its first output."""
    missing = -sum(len(part.weight) for part in parts) % ROW_MULTIPLE
    return stack(*parts, select_outputs(parts[0], torch.zeros(missing, dtype=torch.int64)))


class _Weights:
    """Reads this rank's heads from the tensors of one recurrent layer."""

    def __init__(self, context: BuildContext, name: str, spec: RecurrentSpec) -> None:
        self._loader, self._shard, self._hidden = context.loader, context.group.shard, context.spec.hidden
        self._name, self._spec = name, spec
        self.keys, self.values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim

    def projections(self, name: str, *widths: int) -> list[Linear]:
        """One for each section of the stored projection's outputs."""
        name, bias = f"{self._name}.{name}", self._spec.linear_bias
        parts = _shares(self._shard, widths)
        return [self._loader.linear(name, sum(widths), self._hidden, part, bias) for part in parts]

    def sections(self, name: str, *widths: int, shape: Sequence[int] = ()) -> list[Tensor]:
        name, parts = f"{self._name}.{name}", _shares(self._shard, widths)
        return [self._loader.tensor(name, sum(widths), *shape, part=part) for part in parts]

    def convolution(self, *widths: int) -> list[Tensor]:
        sections = self.sections("conv1d.weight", *widths, shape=(1, self._spec.conv_width))
        return [section.flatten(1) for section in sections]

    def by_head(self, name: str) -> Tensor:
        heads, part = self._spec.heads, TensorSlice(self._shard.part(self._spec.heads))
        return self._loader.tensor(f"{self._name}.{name}", heads, part=part, dtype=torch.float32)

    def recurrence(
        self, index: int, conv_weight: Tensor, conv_bias: Tensor | None = None, skip: Tensor | None = None
    ) -> Recurrence:
        layout, decay_rate = self._spec.state.of(self._shard), -self.by_head("A_log").exp()
        return Recurrence(
            self._spec.rule, layout, index, conv_weight, conv_bias, decay_rate, self.by_head("dt_bias"), skip
        )

    def output(self) -> Linear:
        name, part = f"{self._name}.out_proj", TensorSlice(columns=self._shard.part(self.values))
        return self._loader.linear(name, self._hidden, self.values, part, self._spec.linear_bias)


class RecurrentBlock(Block):
    """Input projections, a recurrence, a gated norm and an output projection. Ranks divide the heads."""

    def __init__(
        self,
        context: BuildContext,
        layer: str,
        inputs: Sequence[Sequence[Linear]],
        recurrence: Recurrence,
        gated_norm: GatedNorm,
        output: Linear,
    ) -> None:
        """`inputs` project to the recurrence's channels, the norm's gate, and the recurrence's gates."""
        super().__init__(context, f"{layer}.{context.spec.names.mixer_norm}")
        self.kernels, self.core = context.kernels, RecurrentCore(context.kernels, recurrence)
        self._gated_norm, self._output = gated_norm, output
        # They are one matmul, unless a quantised checkpoint keeps some in 16 bits, as many do with the gates.
        alike = groupby((stack(*parts) for parts in inputs), key=lambda linear: linear.precision)
        runs = [list(run) for _, run in alike]
        self._inputs = [(_fuse(run), [len(linear.weight) for linear in run]) for run in runs]

    def __call__(self, hidden: Tensor, pool: Tensor, batch: Batch) -> None:
        projected: list[Tensor] = []
        for linear, widths in self._inputs:
            padded = self.kernels.norm_linear(hidden, self.norm, linear)
            projected += padded[:, : sum(widths)].split(widths, 1)
        qkv, output_gate, gates = projected
        mixed = self.kernels.gated_norm(self.core(qkv, gates, pool, batch), output_gate, self._gated_norm)
        self.add_projection(mixed, self._output, hidden)


def _unpack(linear: Linear, key_heads: int, *widths: int) -> list[Linear]:
    """The projections whose rows alternate in `linear`, with so many of each for each key head."""
    rows = torch.arange(key_heads * sum(widths)).view(key_heads, -1)
    return [select_outputs(linear, section) for section in rows.split(list(widths), 1)]


def delta_block(context: BuildContext, layer: str, spec: RecurrentSpec, index: int) -> RecurrentBlock:
    """`index` counts the recurrent layers before this one."""
    name, local = f"{layer}.{context.spec.names.recurrent}", spec.state.of(context.group.shard)
    weights = _Weights(context, name, spec)
    keys, values = weights.keys, weights.values
    if spec.packed_by_key_head:
        [qkvz] = weights.projections("in_proj_qkvz", 2 * keys + 2 * values)
        [ba] = weights.projections("in_proj_ba", 2 * spec.heads)
        group = spec.heads // spec.key_heads
        key, value = spec.key_dim, group * spec.value_dim
        *qkv, z = _unpack(qkvz, local.key_heads, key, key, value, value)
        b, a = _unpack(ba, local.key_heads, group, group)
    else:
        qkv = weights.projections("in_proj_qkv", keys, keys, values)
        [z] = weights.projections("in_proj_z", values)
        [a], [b] = weights.projections("in_proj_a", spec.heads), weights.projections("in_proj_b", spec.heads)
    recurrence = weights.recurrence(index, torch.cat(weights.convolution(keys, keys, values)))
    # The heads share one weight, which is stored without the offset that the model's other norms have.
    weight = context.loader.tensor(f"{name}.norm.weight", spec.value_dim).repeat(local.heads)
    norm = GatedNorm(weight, context.spec.norm_eps, spec.value_dim, gate_first=False)
    return RecurrentBlock(context, layer, [qkv, [z], [a, b]], recurrence, norm, weights.output())


def mamba2_block(context: BuildContext, layer: str, spec: RecurrentSpec, index: int) -> RecurrentBlock:
    """The checkpoint has x, B and C, which are v, k and q: the reverse of the kernels' order."""
    weights = _Weights(context, f"{layer}.{context.spec.names.recurrent}", spec)
    channels = weights.values, weights.keys, weights.keys
    z, v, k, q, steps = weights.projections("in_proj", weights.values, *channels, spec.heads)
    conv_bias = torch.cat(weights.sections("conv1d.bias", *channels)[::-1]) if spec.conv_bias else None
    conv_weight = torch.cat(weights.convolution(*channels)[::-1])
    recurrence = weights.recurrence(index, conv_weight, conv_bias, skip=weights.by_head("D"))
    [weight] = weights.sections("norm.weight", weights.values)
    norm = GatedNorm(weight, context.spec.norm_eps, weights.values // spec.key_heads, gate_first=True)
    return RecurrentBlock(context, layer, [[q, k, v], [z], [steps]], recurrence, norm, weights.output())


BLOCKS = {"delta": delta_block, "mamba2": mamba2_block}

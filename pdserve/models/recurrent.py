"""Blocks that keep recurrent state: Gated DeltaNet and Mamba2."""

from torch import Tensor

from pdserve.kernels.interface import Batch, Kernels, Recurrence
from pdserve.models.blocks import Block, BuildContext
from pdserve.models.spec import RecurrentSpec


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


class RecurrentBlock(Block):
    core: RecurrentCore

    def __init__(self, context: BuildContext, layer: str, spec: RecurrentSpec, index: int) -> None:
        """`index` counts the recurrent layers before this one."""
        raise NotImplementedError

    def __call__(self, hidden: Tensor, pool: Tensor, batch: Batch) -> None:
        raise NotImplementedError

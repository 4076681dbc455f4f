"""The operations around an all-to-all of tokens: route, pack, compute and combine.

A *slot* is a place for one expert's weights. Slots are numbered through the expert groups, and an expert may
fill several. A token travels as one *row* to each rank that has any of its slots, and one row comes back.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pdserve.kernels.interface import Experts, Linear

SCALE_GROUP = 128  # the values of an fp8 row that share a scale, as block-fp8 models were trained
ROW_ALIGNMENT = 16


@dataclass
class SlotTable:
    """Where one layer's experts are. Balancing rewrites it in place, so CUDA graphs stay valid."""

    slots: Tensor  # [expert, copy] int32; the first `copies` of each row count
    copies: Tensor  # [expert] int32
    load: Tensor | None  # [expert] int64: counts the tokens that choose each


class Spread(NamedTuple):
    """How slots are divided among ranks."""

    groups: int
    group_ranks: int  # the ranks of a group have the same slots, and each a part of their width
    group_slots: int

    @property
    def ranks(self) -> int:
        return self.groups * self.group_ranks


class Senders(NamedTuple):
    """All ranks of an attention set have the same tokens, so each sends only every `stride`th."""

    first: int
    stride: int
    turn: int  # shifts which copy of an expert a token takes, so that short batches use them all


class TokenRoutes(NamedTuple):
    slots: Tensor  # [token, top_k] int32; -1 for a token that this rank does not send
    weights: Tensor  # [token, top_k] float32
    # [token, top_k] int32: the token's place among the rows for that slot's group. Only its first choice in
    # each group has one, and the others have -1.
    places: Tensor
    counts: Tensor  # [group, 2] int32: the rows for each group, and the (token, slot) pairs in them


class SlotRuns(NamedTuple):
    """Received tokens as `nixl_ep` lays them out: by slot, with one row for each (token, slot) pair."""

    values: Tensor  # [slot, row, width]
    scales: Tensor | None  # [slot, row, group] float32 if the values are in fp8; the last two in either order
    counts: Tensor  # [slot] int32: the rows of each that are used


class RowFormat(NamedTuple):
    """A row's bytes: the values, any float32 scales, the receiver's own slot or -1 for each choice, and the
    choices' float32 weights."""

    width: int
    dtype: torch.dtype  # of the activations
    is_fp8: bool
    top_k: int

    @property
    def scales_at(self) -> int:
        size = self.width * (1 if self.is_fp8 else self.dtype.itemsize)
        return -(-size // 4) * 4

    @property
    def slots_at(self) -> int:
        return self.scales_at + (4 * -(-self.width // SCALE_GROUP) if self.is_fp8 else 0)

    @property
    def weights_at(self) -> int:
        return self.slots_at + 4 * self.top_k

    @property
    def nbytes(self) -> int:
        return -(-(self.weights_at + 4 * self.top_k) // ROW_ALIGNMENT) * ROW_ALIGNMENT


class DispatchKernels(Protocol):
    def prefers_fp8(self, gate_up: "Linear") -> bool:
        """Whether such experts round their input to fp8 anyway, so that fp8 rows lose nothing."""

    def choose(self, x: Tensor, experts: "Experts") -> tuple[Tensor, Tensor]:
        """The float32 weights and the int32 ids of each token's experts, both [token, top_k]."""

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """In fp8, and a float32 scale for each SCALE_GROUP values."""

    def route(
        self,
        choices: tuple[Tensor, Tensor],
        is_padding: Tensor,
        table: SlotTable,
        spread: Spread,
        senders: Senders,
    ) -> TokenRoutes:
        """Give each choice a copy of its expert, and count it in the table's load."""

    def pack(
        self,
        x: Tensor,
        routes: TokenRoutes,
        spread: Spread,
        starts: Tensor,
        capacity: int,
        form: RowFormat,
        sent: Tensor,
    ) -> None:
        """Write the rows for rank r to the bytes `sent`, from row `starts[r]` on.

        If a rank gets fewer than `capacity` rows, the rest of that many are marked as having no slot.
        """

    def compute(
        self, received: Tensor, form: RowFormat, experts: "Experts", pairs: int, usual: int, replies: Tensor
    ) -> None:
        """Each row's reply is the weighted sum of its slots' outputs. A row with no slot gets none.

        The rows have at most `pairs` slots in all, and probably about `usual`.
        """

    def compute_runs(self, runs: SlotRuns, experts: "Experts", pairs: int, usual: int) -> Tensor:
        """Each used row's output, unweighted, in the same layout. The last two are as for `compute`."""

    def combine(
        self, replies: Tensor, routes: TokenRoutes, spread: Spread, starts: Tensor, residual: Tensor
    ) -> None:
        """residual += each token's replies, which lie where `pack` put its rows."""

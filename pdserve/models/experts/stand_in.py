"""Groups whose other ranks do not exist, for `--single-rank`. Local copies take the place of collectives.

Results are meaningless, but every kernel runs at its true size: a rank receives what it sent.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.common.topology import Topology
from pdserve.kernels.dispatch import DispatchKernels, SlotRuns, TokenRoutes
from pdserve.models.experts.nixl import Arrive
from pdserve.models.group import Group, Groups


class StandInGroup(Group):
    def __init__(self, size: int) -> None:
        super().__init__(Shard(0, size))
        self._sent: Tensor | None = None  # on the device, so that a CUDA graph's replays count too

    @property
    def sent_bytes(self) -> int:
        """What this rank would have sent to the others so far."""
        return 0 if self._sent is None else int(self._sent)

    def count_bytes(self, size: int, device: torch.device) -> None:
        """`size` bytes are spread evenly over all ranks. This rank's share is not sent."""
        with torch.inference_mode():
            if self._sent is None:
                self._sent = torch.zeros((), dtype=torch.int64, device=device)
            self._sent += size - size // self.shard.size

    def in_rank_order(self) -> Group:
        return self  # either all-reduce sends the same bytes

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.shard.size > 1:
            self._count(tensor, copies=2)  # as in a ring
            tensor.copy_(tensor.clone())
        return tensor

    def all_gather(self, part: Tensor) -> Tensor:
        return self._count(part.tile(self.shard.size)) if self.shard.size > 1 else part

    def start_all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int] = (), sent_rows: Sequence[int] = ()
    ) -> Callable[[], object]:
        received.copy_(self._count(sent))
        return lambda: None

    def _count(self, tensor: Tensor, copies: int = 1) -> Tensor:
        self.count_bytes(copies * tensor.nbytes, tensor.device)
        return tensor


class StandInExchange:
    """In place of `NixlExchange`. Each of a token's choices lands in one of this rank's slots, at random."""

    def __init__(
        self, group: StandInGroup, kernels: DispatchKernels, slots: int, top_k: int, tokens: int, like: Tensor
    ) -> None:
        self._group, self._kernels, self._run = group, kernels, tokens * top_k
        chosen = torch.randint(slots, (self._run,), generator=torch.Generator().manual_seed(0))
        so_far = F.one_hot(chosen, slots).cumsum(0)
        rows = chosen * self._run + so_far.gather(1, chosen[:, None])[:, 0] - 1
        self._rows = rows.view(tokens, top_k).to(like.device)
        self._counts = [row.int().to(like.device) for row in so_far[top_k - 1 :: top_k]]  # by the last token

    def dispatch(self, x: Tensor, routes: TokenRoutes, is_fp8: bool) -> tuple[SlotRuns, Any, Arrive]:
        values, scales = self._kernels.quantize(x) if is_fp8 else (x, None)
        size = values.nbytes + (0 if scales is None else scales.nbytes)
        self._group.count_bytes(self._rows.shape[1] * size, x.device)
        # As 8-byte words, because torch copies one element at a time.
        received = self._scatter(values.view(torch.int64)).view(values.dtype)
        runs = SlotRuns(received, None if scales is None else self._scatter(scales), self._counts[len(x) - 1])
        return runs, routes.weights, lambda: None

    def combine(self, results: Tensor, sent: Any) -> tuple[Tensor, Arrive]:
        returned = results.flatten(0, 1).index_select(0, self._rows[: len(sent)].flatten())
        self._group.count_bytes(returned.nbytes, returned.device)
        total = torch.bmm(sent.to(returned.dtype)[:, None], returned.unflatten(0, sent.shape))
        return total[:, 0], lambda: None

    def _scatter(self, rows: Tensor) -> Tensor:
        runs = rows.new_empty((len(self._counts[0]), self._run, rows.shape[1]))
        runs.flatten(0, 1)[self._rows[: len(rows)]] = rows[:, None]
        return runs


def stand_in_groups(topology: Topology) -> Groups:
    """The groups of the first rank."""
    if topology.pp > 1:
        raise UsageError("--single-rank runs all layers on one rank: leave --pp-size out")
    return Groups(
        topology,
        topology.place(0),
        attention=StandInGroup(topology.attn_tp),
        stage=StandInGroup(topology.tp),
        world=StandInGroup(topology.ranks),
    )


def network_bytes(groups: Groups) -> int:
    """What the rank would have sent so far, for attention and for experts; 0 if its groups are real."""
    return sum(each.sent_bytes for each in (groups.attention, groups.stage) if isinstance(each, StandInGroup))

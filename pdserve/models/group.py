"""The groups that a rank belongs to, and their collectives. In a group of one rank they do nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.layout import Shard
from pdserve.common.topology import Place, Topology

TIMEOUT = timedelta(hours=1)  # ranks load at different speeds; a dead one is noticed by other means


def process_group(store: Any, rank: int, size: int, backend: str, address: str, timeout: timedelta) -> Any:
    """One that is not torch's global default, which only its private options can set up."""
    if backend == "nccl":
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, options)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def connect(store: Any, shard: Shard, backend: str, address: str = "127.0.0.1") -> "Group":
    """Join the other ranks, who reach this one at `address`."""
    ranks = process_group(store, shard.rank, shard.size, backend, address, TIMEOUT)
    return Group(shard, ranks, capturable=backend == "nccl")


class Group:
    def __init__(self, shard: Shard | None = None, backend: Any = None, capturable: bool = True) -> None:
        self.shard = shard or Shard()
        self.capturable = capturable  # its collectives can be part of a CUDA graph
        self._backend = backend
        self._sums_in_order = False

    def in_rank_order(self) -> "Group":
        """The same ranks, with an all-reduce whose rounding does not depend on the tensor's size."""
        ordered = Group(self.shard, self._backend, self.capturable)
        ordered._sums_in_order = self.shard.size > 2  # two numbers have the same sum in either order
        return ordered

    @property
    def is_first_rank(self) -> bool:
        return self.shard.rank == 0

    def prepare_all_reduce(self, residual: Tensor) -> None:
        """Zero `residual` on all ranks but the first, so that the next all-reduce counts it only once."""
        if not self.is_first_rank:
            residual.zero_()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self._sums_in_order and tensor.is_floating_point():
            return tensor.copy_(self._sum_in_order(tensor.flatten()).view_as(tensor))
        if self._backend:
            self._backend.allreduce([tensor]).wait()
        return tensor

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's columns, side by side."""
        if not self._backend:
            return part
        parts = [torch.empty_like(part) for _ in range(self.shard.size)]
        self._backend.allgather([parts], [part]).wait()
        return torch.cat(parts, -1)

    def all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int] = (), sent_rows: Sequence[int] = ()
    ) -> Tensor:
        """Send each rank its run of rows, and receive a run from each. Without counts, all runs are equal."""
        self.start_all_to_all(received, sent, received_rows, sent_rows)()
        return received

    def start_all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int] = (), sent_rows: Sequence[int] = ()
    ) -> Callable[[], object]:
        """Call the result before using `received`. Work that is launched until then runs beside it."""
        if not self._backend:
            return lambda: received.copy_(sent)
        work = self._backend.alltoall_base(received, sent, list(received_rows), list(sent_rows))
        return lambda: work.wait()

    def send(self, tensor: Tensor, rank: int) -> None:
        """To a rank of this group, which has to call `receive`."""
        self._backend.send([tensor], rank, 0).wait()

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        self._backend.recv([tensor], rank, 0).wait()
        return tensor

    def broadcast(self, tensor: Tensor, rank: int = 0) -> None:
        """From one rank, in place."""
        if self._backend:
            self._backend.broadcast(tensor, rank).wait()

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        return int(self.all_gather(torch.tensor([value], device=device)).min())

    def _sum_in_order(self, values: Tensor) -> Tensor:
        """Each rank sums a part. In NCCL's ring, an element's place decides which rank is added first."""
        padded = F.pad(values, (0, -len(values) % self.shard.size))
        first, *others = self.all_to_all(torch.empty_like(padded), padded).view(self.shard.size, -1)
        return self.all_gather(sum(others, first.float()).to(values.dtype))[: len(values)]


@dataclass(frozen=True)
class Groups:
    """One rank's groups, as `Topology` describes them. Groups of the same ranks are one object."""

    topology: Topology = field(default_factory=Topology)
    place: Place = field(default_factory=lambda: Topology().place(0))
    attention: Group = field(default_factory=Group)  # its set's ranks in its stage: `place.shard`
    stage: Group = field(default_factory=Group)  # all ranks of its stage: `place.in_stage`
    pipeline: Group = field(default_factory=Group)  # its counterpart in each stage: `place.stage`
    world: Group = field(default_factory=Group)
    # Its counterpart in each attention set: `place.attention_set`. It takes CPU tensors, also beside a GPU,
    # so that leaders can agree on a step without waiting for the device.
    sets: Group = field(default_factory=Group)


def connect_all(
    store: Any, topology: Topology, rank: int, backend: str, address: str = "127.0.0.1"
) -> Groups:
    """All ranks call this at once."""
    place, tp, attn_tp = topology.place(rank), topology.tp, topology.attn_tp
    made: dict[tuple[range, str], Group] = {}

    def group(ranks: range, thread: str = "steps", kind: str = backend) -> Group:
        """Collectives are matched by their order, so two threads never share a group."""
        if (ranks, thread) not in made:
            own = dist.PrefixStore(f"{thread} {ranks}", store)  # type: ignore[attr-defined]
            shard = Shard(ranks.index(rank), len(ranks))
            made[ranks, thread] = connect(own, shard, kind, address) if len(ranks) > 1 else Group()
        return made[ranks, thread]

    in_set, in_stage = rank - place.shard.rank, rank - place.in_stage.rank
    return Groups(
        topology,
        place,
        attention=group(range(in_set, in_set + attn_tp)),
        stage=group(range(in_stage, in_stage + tp)),
        pipeline=group(range(place.in_stage.rank, topology.ranks, tp)[::-1]),
        world=group(range(topology.ranks)),
        sets=group(range(in_stage + place.shard.rank, in_stage + tp, attn_tp), "agreement", "gloo"),
    )

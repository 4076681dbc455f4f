"""The tensor-parallel group of a model, and its collectives. With one rank they do nothing."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pdserve.common.layout import Shard

TIMEOUT = timedelta(hours=1)  # ranks load at different speeds; a dead one is noticed by other means


def open_store(port: int, listener: int | None = None) -> Any:
    """The rendezvous store. The first rank gives a loopback socket, or it would listen on every interface."""
    return dist.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1",
        port,
        None,
        listener is not None,
        TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def connect(store: Any, shard: Shard, backend: str) -> "Group":
    """Join the other ranks of this host. The group is an object, not torch's global default."""
    if backend == "nccl":
        # NCCL's sockets authenticate nobody, and by default it opens them on the first outside interface.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return Group(shard, dist.ProcessGroupNCCL(store, shard.rank, shard.size, options), capturable=True)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], TIMEOUT
    return Group(shard, dist.ProcessGroupGloo(store, shard.rank, shard.size, options), capturable=False)


class Group:
    def __init__(self, shard: Shard | None = None, backend: Any = None, capturable: bool = True) -> None:
        self.shard = shard or Shard()
        self.capturable = capturable  # its collectives can be part of a CUDA graph
        self._backend = backend

    @property
    def is_first_rank(self) -> bool:
        return self.shard.rank == 0

    def prepare_all_reduce(self, residual: Tensor) -> None:
        """Zero `residual` on all ranks but the first, so that the next all-reduce counts it only once."""
        if not self.is_first_rank:
            residual.zero_()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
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

    def broadcast(self, tensor: Tensor) -> None:
        """From the first rank, in place."""
        if self._backend:
            self._backend.broadcast([tensor]).wait()

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        return int(self.all_gather(torch.tensor([value], device=device)).min())

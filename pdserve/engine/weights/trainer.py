"""A process group with a trainer, which is its rank 0 and broadcasts tensors."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.net.address import address_facing, bare_host
from pdserve.common.updates import GROUP_SECONDS, FromTrainer, JoinGroup, TensorInfo
from pdserve.models.group import process_group


def dtype_of(tensor: TensorInfo) -> torch.dtype:
    dtype = getattr(torch, tensor.dtype.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{tensor.name} has the dtype {tensor.dtype!r}: give one of torch's, like bfloat16")
    return dtype


class TrainerGroup:
    def __init__(self, join: JoinGroup, device: torch.device) -> None:
        if join.backend == "nccl" and device.type != "cuda":
            raise UsageError("this worker runs on the CPU, where there is no NCCL: give the backend gloo")
        self.members = sorted(join.first_ranks)
        self._device = device if join.backend == "nccl" else torch.device("cpu")
        host, timeout = bare_host(join.host), timedelta(seconds=GROUP_SECONDS)
        store: Any = dist.TCPStore(host, join.port, join.world_size, False, timeout)  # type: ignore[attr-defined]
        # The keys under which torch's `_new_process_group_helper` meets, as trainers for SGLang call it.
        for prefix in join.group, f"{join.group}/", f"{self._device.type}/":
            store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self._backend = process_group(
            store, join.rank, join.world_size, join.backend, address_facing(host), timeout
        )

    def receive(self, broadcast: FromTrainer) -> Iterator[tuple[str, Tensor]]:
        """Each tensor as it arrives. Raises RuntimeError if the group is broken."""
        if not broadcast.is_flattened:
            for each in broadcast.tensors:
                yield each.name, self._receive(each.shape, dtype_of(each))
            return
        sizes = [math.prod(each.shape) * dtype_of(each).itemsize for each in broadcast.tensors]
        pieces = self._receive((sum(sizes),), torch.uint8).split(sizes)
        for each, piece in zip(broadcast.tensors, pieces, strict=True):
            yield each.name, piece.clone().view(dtype_of(each)).view(each.shape)  # a copy is aligned

    def close(self) -> None:
        self._backend.abort()  # an orderly end would wait for a trainer that may be gone

    def _receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._backend.broadcast([tensor]).wait()
        return tensor

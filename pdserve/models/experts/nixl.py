"""`--moe-a2a-backend nixl`: steps of fixed shape use the low-latency kernels of `nixl_ep`, in place of NCCL.

The GPU itself writes each token into its slot's rank, over NVLink or RDMA. So only real tokens travel, and
the step can still be a CUDA graph.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.dispatch import SlotRuns, Spread, TokenRoutes
from pdserve.models.experts.sizes import NIXL_BUILDS
from pdserve.models.group import Group

# After its time-out it would go on without the silent rank's experts, and give wrong replies. The worker's
# own time-outs end it long before this.
TIMEOUT_MS = 24 * 3600 * 1000

Arrive = Callable[[], object]


def _library() -> ModuleType:
    """The build for torch's CUDA comes first. Each has its own list of torch releases."""
    reason = "it is not installed"
    for build in sorted(NIXL_BUILDS, key=lambda build: not (torch.version.cuda or "").startswith(build[-2:])):
        try:
            return importlib.import_module(build)
        except ImportError as error:
            if error.name != build:
                reason = str(error)
    raise UsageError(
        f"nixl_ep cannot be loaded for torch {torch.__version__} ({reason}): install nixl-cu13 or nixl-cu12 "
        "1.5.2 or newer, with a build for this torch, or use --moe-a2a-backend nccl"
    )


def check_card(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (9, 0):
        raise UsageError("--moe-a2a-backend nixl needs Hopper or a newer GPU: use --moe-a2a-backend nccl")


def _gather_bytes(group: Group, own: bytes, device: torch.device) -> list[bytes]:
    sizes = group.all_gather(torch.tensor([len(own)], device=device)).tolist()
    padded = F.pad(torch.tensor(list(own), dtype=torch.uint8, device=device), (0, max(sizes) - len(own)))
    rows = group.all_gather(padded).view(len(sizes), -1).cpu().numpy()
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


class NixlExchange:
    """All ranks make it at once. A rank may send up to `tokens` tokens at a time."""

    def __init__(self, group: Group, spread: Spread, width: int, tokens: int, device: torch.device) -> None:
        library, rank, ranks = _library(), group.shard.rank, spread.ranks
        self._tokens, self._id_dtype = -(-tokens // 4) * 4, library.topk_idx_t
        self._receive: Arrive | None = None
        try:
            size = library.Buffer.get_rdma_size_hint(self._tokens, width, ranks, ranks * spread.group_slots)
            # Its destructor waits for the other ranks, and a worker's ranks exit without that.
            self._buffer = library.Buffer(rank=rank, explicitly_destroy=True, timeout_ms=TIMEOUT_MS)
            self._buffer.update_memory_buffers(ranks, spread.group_slots, size)
            addresses = _gather_bytes(group, self._buffer.runtime.get_local_metadata(), device)
            self._buffer.runtime.connect_ranks(list(range(ranks)), addresses, activate=True)
        except RuntimeError as error:
            raise UsageError(
                f"nixl_ep cannot connect the ranks ({' '.join(str(error).split())[:300]}): it needs NVLink "
                "or GPU-initiated RDMA between all of them. Check that, or use --moe-a2a-backend nccl"
            ) from None

    def dispatch(self, x: Tensor, routes: TokenRoutes, is_fp8: bool) -> tuple[SlotRuns, Any, Arrive]:
        """The rows that will arrive, what `combine` needs to answer them, and what to call before that."""
        self._complete()
        slots = routes.slots.to(self._id_dtype)
        rows, counts, handle, _, self._receive = self._buffer.dispatch(
            x.contiguous(), slots, self._tokens, use_fp8=is_fp8, return_recv_hook=True
        )
        runs = SlotRuns(rows[0], rows[1], counts) if is_fp8 else SlotRuns(rows, None, counts)
        return runs, (slots, routes.weights, handle), self._arrival()

    def combine(self, results: Tensor, sent: Any) -> tuple[Tensor, Arrive]:
        """Each of this rank's tokens' weighted sum, and what to call before reading that."""
        self._complete()
        total, _, self._receive = self._buffer.combine(results, *sent, return_recv_hook=True)
        return total, self._arrival()

    def _arrival(self) -> Arrive:
        own = self._receive
        return lambda: self._complete() if self._receive is own else None

    def _complete(self) -> None:
        """A send clears the flags of the exchange before it. So with two halves, that one must end first."""
        receive, self._receive = self._receive, None
        if receive:
            receive()

"""What a router needs from a registry. It is never on the path of a request."""

from collections.abc import Mapping
from typing import Protocol

from pdserve.common.peers import WorkerInfo

LEASE_SECONDS = 5.0
RENEW_SECONDS = 1.0


class Directory(Protocol):
    def listing(self) -> Mapping[str, WorkerInfo]:
        """The workers that hold a lease, by id, as last known. It does not block."""

    def mark_unreachable(self, worker_id: str) -> None:
        """The worker's connection broke: leave it out until there is a new sign of life."""

    @property
    def problem(self) -> str | None:
        """What may keep workers from being listed."""

    def close(self) -> None: ...

"""What a router needs from a registry. It is never on the path of a request."""

from collections.abc import Mapping
from typing import Protocol

from pdserve.common.peers import WorkerInfo

LEASE_SECONDS = 5.0
RENEW_SECONDS = 1.0


class Directory(Protocol):
    def listing(self) -> Mapping[str, WorkerInfo]:
        """The workers with a live lease, by id, as last known. It does not block."""

    def mark_unreachable(self, worker_id: str) -> None:
        """The worker's connection broke: leave it out until it is known to be alive."""

    @property
    def problem(self) -> str | None:
        """What may keep workers from being listed."""

    def close(self) -> None: ...

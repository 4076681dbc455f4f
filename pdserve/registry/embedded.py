"""The registry inside a router. Workers renew a lease over HTTP, so a restarted router refills by itself."""

from collections.abc import Callable, Mapping

import msgspec

from pdserve.common.errors import Refused
from pdserve.common.peers import WorkerInfo
from pdserve.common.secret import AccessConfig
from pdserve.registry.calls import CallFailed, call
from pdserve.registry.directory import LEASE_SECONDS
from pdserve.registry.repeater import Repeater

REGISTER_PATH = "/registry/workers"
SIGNATURE_HEADER = "X-Pdserve-Signature"
MAX_WORKERS = 4096
MAX_REGISTRATION_BYTES = 4 << 20


class EmbeddedDirectory:
    problem = None

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._leases: dict[str, tuple[WorkerInfo, float]] = {}

    def renew(self, info: WorkerInfo) -> None:
        if info.id not in self._leases and len(self._leases) >= MAX_WORKERS:
            raise Refused(429, f"The registry already holds {MAX_WORKERS} workers.")
        self._leases[info.id] = (info, self._clock() + LEASE_SECONDS)

    def listing(self) -> Mapping[str, WorkerInfo]:
        now = self._clock()
        self._leases = {name: lease for name, lease in self._leases.items() if lease[1] > now}
        return {name: info for name, (info, _) in self._leases.items()}

    def doubt(self, worker_id: str) -> None:
        self._leases.pop(worker_id, None)

    def close(self) -> None:
        self._leases.clear()


def announce_over_http(url: str, info: WorkerInfo, access: AccessConfig) -> Repeater:
    """Keep a worker's lease at a router."""
    body = msgspec.json.encode(info)
    headers = {"Content-Type": "application/json", SIGNATURE_HEADER: access.sign(body)}

    def renew() -> str | None:
        try:
            call("POST", url, REGISTER_PATH, headers, body)
        except CallFailed as error:
            return f"not registered: {error}"
        return None

    return Repeater(renew, f"registered at {url}")

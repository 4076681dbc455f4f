"""What a router needs from any registry: a listing of workers, and a check of each registration.

A registry is never on the path of a request.
"""

from collections.abc import Mapping
from typing import Protocol

import msgspec

from pdserve.common.errors import Refused
from pdserve.common.net.address import is_loopback
from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import HOW_TO_UPGRADE, PROTOCOL_VERSION, WorkerInfo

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


def check_peer(body: bytes, signature: str, host: str | None, access: AccessConfig) -> None:
    """`host` is where the body came from, or None if that is not known."""
    if problem := access.check(body, signature):
        raise Refused(403, problem)
    if not (
        access.cluster_secret or access.allow_unauthenticated_cluster or host is None or is_loopback(host)
    ):
        raise Refused(
            403,
            "workers on other hosts need a cluster secret: give the router and its workers the same "
            "PDSERVE_CLUSTER_SECRET, or --allow-unauthenticated-cluster",
        )


def read_registration(body: bytes, signature: str, host: str | None, access: AccessConfig) -> WorkerInfo:
    """With no `host`, the worker is taken to be where it says that it is."""
    check_peer(body, signature, host, access)
    try:
        info = msgspec.json.decode(body, type=WorkerInfo)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise Refused(400, f"This is not a registration of protocol {PROTOCOL_VERSION}: {error}.") from None
    if info.protocol != PROTOCOL_VERSION:
        versions = f"{PROTOCOL_VERSION} on the router but {info.protocol} on {info.id}"
        raise Refused(409, f"protocol version is {versions}: {HOW_TO_UPGRADE}")
    if host is None:
        check_peer(body, signature, info.address.rpartition(":")[0], access)
    return info

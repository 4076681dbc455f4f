"""What a transport is. It moves bytes, and knows nothing of requests or hand-offs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import Region
from pdserve.transfer.gate import Gate
from pdserve.transfer.plan import Span


@dataclass(frozen=True)
class TransportContext:
    worker_id: str
    regions: Mapping[str, Region]
    gate: Gate
    host: str = "127.0.0.1"
    advertise_host: str = "127.0.0.1"
    port: int = 0  # for tcp
    ib_device: str | None = None
    timeout: float = 10.0  # seconds without progress that fail a write
    secret: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class WriteResult:
    """No error means that every byte is visible on the receiver's device.

    A failed one-sided write whose bytes may still arrive has `drained` false. If the transport
    later learns that none can, it reports a second time with `drained` true.
    """

    error: str | None = None
    drained: bool = True


OnDone = Callable[[WriteResult], None]


class Transport(Protocol):
    @property
    def endpoint(self) -> Endpoint:
        """What a peer needs in order to write into our regions."""

    def write(self, peer_id: str, peer: Endpoint, ticket: int, spans: Sequence[Span], done: OnDone) -> None:
        """Start a copy and return at once. `done` is called from another thread, in bounded time.

        The source bytes are complete on our device, and stay unchanged until `done`.
        """

    def forget(self, peer_id: str) -> None:
        """Drop connections and mappings of a peer, without blocking. A later write starts afresh."""

    def close(self) -> None: ...

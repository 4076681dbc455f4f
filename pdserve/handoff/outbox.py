"""What a worker's pure parts want done. Its loop, or a simulator, drains this after each event."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve.common.messages import Envelope, Event, Leg, Output, PeerBody, ToRouter
from pdserve.common.peers import Endpoint, WorkerRef
from pdserve.transfer.plan import Span


@dataclass(frozen=True)
class Route:
    """A proven way into a peer's memory."""

    peer: WorkerRef
    endpoint: Endpoint
    total_pages: int


@dataclass(frozen=True, eq=False)
class Write:
    route: Route
    ticket: int
    spans: list[Span]
    # Called on the worker's thread with (error, settled), as in WriteResult.
    report: Callable[[str | None, bool], None]

    @property
    def size(self) -> int:
        return sum(span.length for span in self.spans)


@dataclass(frozen=True, eq=False)
class NonceJob:
    """Work on every rank's probe buffer: store a nonce that we will send, or check one that a peer sent."""

    nonce: bytes
    offset: int
    sender_ranks: int | None  # None: store it
    report: Callable[[str | None], None]  # called on the worker's thread, with any error


@dataclass
class Outbox:
    me: WorkerRef
    outputs: dict[bytes, list[Output]] = field(default_factory=dict)  # one frame for each session
    replies: list[tuple[bytes, ToRouter]] = field(default_factory=list)
    letters: list[tuple[str, Envelope]] = field(default_factory=list)  # by address
    writes: list[Write] = field(default_factory=list)
    nonce_jobs: list[NonceJob] = field(default_factory=list)
    forgotten: list[WorkerRef] = field(default_factory=list)  # drop connections to these, before writing
    notes: list[str] = field(default_factory=list)  # for the log

    def emit(self, session: bytes, output: Output) -> None:
        self.outputs.setdefault(session, []).append(output)

    def announce(self, leg: Leg, event: Event, detail: str) -> None:
        self.emit(leg.session, Output(leg.request, leg.attempt, 0, [], event=event, detail=detail))

    def tell(self, peer: WorkerRef, body: PeerBody) -> None:
        self.letters.append((peer.address, Envelope(self.me, peer.id, body)))

    def dial(self, address: str, body: PeerBody) -> None:
        self.letters.append((address, Envelope(self.me, None, body)))

    def drain(self) -> "Outbox":
        """Everything so far, leaving this empty."""
        taken = Outbox(self.me)
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken

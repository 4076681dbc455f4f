"""What a worker's pure parts want done. The driver flushes it after each event."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from pdserve.common.layout import Shard
from pdserve.common.messages import AttemptId, AttemptOutput, Envelope, Event, Frame, PeerBody, ToRouter
from pdserve.common.peers import Endpoint, WorkerRef
from pdserve.transfer.plan import PageMove, Span


@dataclass(frozen=True)
class Route:
    """An endpoint of a peer to which a test transfer has succeeded."""

    peer: WorkerRef
    endpoint: Endpoint
    total_pages: int
    shard: Shard = Shard()  # noqa: RUF009 - of one of the peer's ranks


@dataclass(frozen=True, eq=False)
class Write:
    route: Route
    ticket: int
    moves: list[PageMove]
    size: int  # bytes, unsharded
    # Called on the worker's thread with (error, drained), as in WriteResult.
    report: Callable[[str | None, bool], None]
    nonce: Span | None = None  # of a link probe


@dataclass(frozen=True, eq=False)
class NonceJob:
    """Work on every rank's probe buffer: store a nonce that we will send, or check one that a peer sent."""

    nonce: bytes
    offset: int
    sender_ranks: int | None  # None: store it
    report: Callable[[str | None], None]  # called on the worker's thread, with any error
    sender_stages: int = 1


class Network(Protocol):
    def reply(self, session: bytes, message: ToRouter) -> None: ...

    def post(self, address: str, envelope: Envelope) -> None: ...

    def disconnect(self, peer: WorkerRef) -> None: ...

    def write(self, write: Write) -> None: ...

    def run_nonce_job(self, job: NonceJob) -> None: ...

    def log(self, text: str) -> None: ...


@dataclass
class WorkerOutbox:
    me: WorkerRef
    outputs: dict[bytes, list[AttemptOutput]] = field(default_factory=dict)  # one frame for each session
    replies: list[tuple[bytes, ToRouter]] = field(default_factory=list)
    peer_messages: list[tuple[str, Envelope]] = field(default_factory=list)  # by address
    writes: list[Write] = field(default_factory=list)
    nonce_jobs: list[NonceJob] = field(default_factory=list)
    disconnects: list[WorkerRef] = field(default_factory=list)  # drop connections to these, before writing
    log_lines: list[str] = field(default_factory=list)

    def emit(self, session: bytes, output: AttemptOutput) -> None:
        self.outputs.setdefault(session, []).append(output)

    def announce(self, id: AttemptId, event: Event, detail: str) -> None:
        self.emit(id.session, AttemptOutput(id.request, id.attempt, 0, [], event=event, detail=detail))

    def send(self, peer: WorkerRef, body: PeerBody) -> None:
        self.peer_messages.append((peer.address, Envelope(self.me, peer.id, body)))

    def dial(self, address: str, body: PeerBody) -> None:
        self.peer_messages.append((address, Envelope(self.me, None, body)))

    def flush(self, network: Network) -> None:
        for line in self.log_lines:  # first, so that whoever sees an effect can already read its cause
            network.log(line)
        for session, outputs in self.outputs.items():
            network.reply(session, Frame(outputs))
        for address, envelope in self.peer_messages:
            network.post(address, envelope)
        for session, reply in self.replies:
            network.reply(session, reply)
        for peer in self.disconnects:
            network.disconnect(peer)
        for write in self.writes:
            network.write(write)
        for job in self.nonce_jobs:
            network.run_nonce_job(job)
        self.outputs, self.peer_messages, self.replies, self.disconnects = {}, [], [], []
        self.writes, self.nonce_jobs, self.log_lines = [], [], []

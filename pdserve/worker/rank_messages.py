"""What the first rank of a worker and the others say to each other, over private socket pairs."""

import threading
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from pdserve.common.config import EngineConfig, ModelConfig
from pdserve.common.peers import Endpoint
from pdserve.common.speculation import SpeculationConfig
from pdserve.transfer.plan import Span
from pdserve.transfer.probe import Compare, Store
from pdserve.transfer.transport import WriteResult

Incoming = TypeVar("Incoming")


class _Message(Struct, tag=True):
    pass


class Start(_Message):
    rank: int
    store_port: int
    backend: str
    model: ModelConfig
    engine: EngineConfig
    speculation: SpeculationConfig


class Listen(_Message):
    """Open transports. `context` has the fields of a TransportContext but for the rank's own memory."""

    backend: str
    context: dict[str, Any]


class Send(_Message):
    number: int
    peer_id: str
    peer: Endpoint
    ticket: int
    spans: list[Span]


class Forget(_Message):
    transport: str
    peer_id: str


class OpenGate(_Message):
    ticket: int
    pages: list[int]


class CloseGate(_Message):
    ticket: int


class OpenHostPool(_Message):
    pages: int


class CopyPages(_Message):
    """Answered by Sent, as a write is."""

    number: int
    to_host: bool
    pairs: list[tuple[int, int]]


class ProbeTask(_Message):
    """Answered by Sent, as a write is."""

    number: int
    task: Store | Compare


class Answer(_Message):
    """To Listen, OpenHostPool, OpenGate and CloseGate, in order."""

    landed: int = 0
    endpoints: dict[str, Endpoint] = {}


class Sent(_Message):
    number: int
    result: WriteResult


class Failed(_Message):
    reason: str


Command = Start | Listen | Send | Forget | OpenGate | CloseGate | OpenHostPool | CopyPages | ProbeTask
Report = Answer | Sent | Failed


class Channel(Generic[Incoming]):
    """Any thread may send; one receives. `receive` raises EOFError or OSError once the other end is gone."""

    def __init__(self, descriptor: int, incoming: Any) -> None:
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Incoming:
        return self._decoder.decode(self._connection.recv_bytes())

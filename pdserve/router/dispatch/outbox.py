"""What a dispatcher has decided and seen. Its driver empties these lists after each call."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pdserve.common.messages import ToWorker
from pdserve.common.request import Delta, Timings
from pdserve.router.dispatch.requests import RoutedRequest


class Note(NamedTuple):
    """Something for the log and the metrics."""

    kind: Literal["ready", "refused", "unresponsive", "draining", "left", "failover", "moved", "kept", "role"]
    text: str
    worker: str = ""
    request: str = ""
    reason: str = ""  # for a change of role that this router asked for


@dataclass(slots=True)
class Outbox:
    messages: list[tuple[str, ToWorker]] = field(default_factory=list)  # by worker id
    deltas: list[tuple[str, Delta, Timings]] = field(default_factory=list)  # by job id
    notes: list[Note] = field(default_factory=list)
    itls: list[float] = field(default_factory=list)  # seconds between a request's tokens
    ended: list[RoutedRequest] = field(default_factory=list)

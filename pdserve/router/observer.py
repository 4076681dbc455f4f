"""How a router's work becomes metrics and log lines."""

import logging
from typing import Protocol

from pdserve.router.requests import Note, Request

log = logging.getLogger(__name__)


class Observer(Protocol):
    """Called on the event loop, several times a second, with what has happened since the last call."""

    def observe(self, ended: list[Request], gaps: list[float], notes: list[Note]) -> None: ...


class NoteLogger:
    def observe(self, ended: list[Request], gaps: list[float], notes: list[Note]) -> None:
        for note in notes:
            log.info("%s", note.text)

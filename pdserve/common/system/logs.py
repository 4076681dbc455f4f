"""Logging for the serving processes: a line of text, or a JSON object, for each record.

A record may carry `extra={"fields": {...}}`. They follow the message as `key=value`, or become JSON keys.
"""

import json
import logging
import re
from datetime import UTC, datetime

# A job's id is its request's id, a random part and the number of its sample.
_JOB_ID = re.compile(r"([A-Za-z0-9][A-Za-z0-9._:-]{0,63})-[0-9a-f]{12}-\d+\b")


def request_id_in(text: str) -> str | None:
    """The `X-Request-Id` of the first job that `text` names."""
    found = _JOB_ID.search(text)
    return found[1] if found else None


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in getattr(record, "fields", {}).items() if value is not None}


class _TextFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__(datefmt="%H:%M:%S")
        self._name = name

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        pairs = "".join(f" {key}={value}" for key, value in _fields(record).items())
        text = record.message + pairs
        if not text.isprintable():  # a peer's text must not forge a line or control the terminal
            text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        return f"{self.formatTime(record, self.datefmt)} {self._name:<16} {level}{text}"


class _JsonFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._name,
            "message": message,
        }
        if request_id := request_id_in(message):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record), default=str)


def configure_logging(name: str, log_format: str = "text", log_level: str = "info") -> None:
    """Send our log to stderr, with `name` telling the processes of a cluster apart."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(name) if log_format == "json" else _TextFormatter(name))
    level = logging.getLevelNamesMapping()[log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("pdserve").setLevel(level)
    logging.captureWarnings(True)

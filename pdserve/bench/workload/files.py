"""Reading text and JSON as editors, spreadsheets and shells save them."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.common.system.files import decode_text

MAX_FILE_BYTES = 2 << 30

_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*)*")  # space, commas and comments


def read_text(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = bytearray()
            while len(data) <= MAX_FILE_BYTES and (block := source.read(1 << 24)):
                data += block
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path} ({reason}): check the path and the file") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB: cut it into parts")
    text = decode_text(data)
    if "\0" in text:
        raise UsageError(f"{path} is not text: save it as CSV or JSON in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _next_value(text: str, position: int) -> int:
    filler = _BETWEEN_VALUES.match(text, position)
    return filler.end() if filler else position


def looks_like_json(text: str) -> bool:
    return text.startswith(("{", "["), _next_value(text, 0))


def json_objects(path: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file or a JSON array, with its place for error messages."""
    decoder = json.JSONDecoder()
    position, counted, line = 0, 0, 1
    while (position := _next_value(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON ({error}): fix or remove that line") from None
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{path}, item {number}" if isinstance(value, list) else f"{path}, line {line}"
            if not isinstance(item, dict):
                raise UsageError(f"{place} is not a JSON object: give one object for each request")
            yield place, item

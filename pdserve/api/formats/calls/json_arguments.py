"""Arguments written as a JSON object."""

import json
from typing import Any

from pdserve.api.formats.calls.cursor import Cursor, Emit, Reader
from pdserve.api.formats.calls.rules import CallRules
from pdserve.api.formats.calls.schemas import ToolSchema


class _Nesting:
    def __init__(self) -> None:
        self.depth = 1
        self.in_string = False

    def read(self, cursor: Cursor, mark: str) -> Reader[None]:
        cursor.position += len(mark)
        if mark == "\\":
            if (yield from cursor.peek()) in ('"', "\\"):
                cursor.position += 1
        elif mark == '"':
            self.in_string = not self.in_string
        elif not self.in_string:
            self.depth += 1 if mark == "{" else -1


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def read_object(cursor: Cursor, ends: tuple[str, ...], emit: Emit | None = None) -> Reader[str]:
    """From inside an object, move past its closing brace, or up to one of `ends`.

    Returns "{" and the text that it read. With `emit`, that text is committed and emitted as it arrives.
    """
    markers, nesting, written, start = (*ends, "{", "}", '"', "\\"), _Nesting(), ["{"], cursor.position

    def stream(text: str) -> None:
        written.append(text)
        if emit:
            emit(text)

    def text_so_far() -> str:
        return "".join(written) + cursor.since(start)

    while nesting.depth and len(char := (yield from cursor.until(markers, emit and stream))) == 1:
        yield from nesting.read(cursor, char)
        if emit:
            stream(cursor.commit())
    if emit:
        start = cursor.position
    if nesting.in_string:
        # A marker inside a string is data if the object turns out to be JSON. Otherwise a quote was missing.
        marker = cursor.position
        while nesting.depth and (char := (yield from cursor.until(markers))):
            if len(char) > 1 and not nesting.in_string:
                break
            yield from nesting.read(cursor, char)
        if nesting.depth or not is_json(text_so_far()):
            cursor.position = marker
    text = text_so_far()
    if emit:
        emit(cursor.commit())
    return text


class JsonArguments:
    opener = "{"

    def read(self, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit) -> Reader[None]:
        if not (yield from cursor.accept("{")):
            if (yield from cursor.sees(*ends, "```")):
                emit("{}")
            else:  # a schema may ask for another type; and the client should see what is malformed
                yield from cursor.skip_space()
                yield from cursor.until((*ends, "\n```"), emit)
            return
        emit("{")
        yield from read_object(cursor, ends, emit)

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def can_name(self, key: str) -> bool:
        return True

    def rule(self, lark: CallRules, parameters: ToolSchema) -> str:
        return lark.json(parameters.root)

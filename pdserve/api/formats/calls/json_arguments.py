"""Arguments written as a JSON object."""

import json
from typing import Any

from pdserve.api.formats.calls.cursor import Cursor, Emit, Reader
from pdserve.api.formats.calls.rules import CallRules
from pdserve.api.formats.calls.schemas import ToolSchema


class JsonArguments:
    opener = "{"

    def read(self, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit) -> Reader[None]:
        """A marker ends even an open string, so that a missing quote cannot swallow the next call."""
        if not (yield from cursor.accept("{")):
            if (yield from cursor.sees(*ends, "```")):
                emit("{}")
            else:  # a schema may ask for another type; and the client should see what is malformed
                yield from cursor.skip_space()
                yield from cursor.until((*ends, "\n```"), emit)
            return
        cursor.commit()
        emit("{")
        markers = (*ends, "{", "}", '"', "\\")
        depth, in_string = 1, False
        while depth and len(char := (yield from cursor.until(markers, emit))) == 1:
            cursor.position += 1
            if char == "\\":
                cursor.position += len((yield from cursor.peek()))
            elif char == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if char == "{" else -1
            emit(cursor.commit())

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: CallRules, parameters: ToolSchema) -> str:
        return lark.json(parameters.root)

"""Arguments written as a tag for each key, with strings as they are and other values as JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from pdserve.api.formats.calls.cursor import LONGEST_NAME, Cursor, Emit, Reader, words
from pdserve.api.formats.calls.rules import CallRules, regex, string_of, without
from pdserve.api.formats.calls.schemas import TYPES, ToolSchema, type_of

# Jinja prints these as Python does, so that is how some models learned them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LOOKS_LIKE = {
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "integer": "-?[0-9]+",
    "boolean": "true|false|True|False",
    "null": "null|None",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def typed(text: str, types: set[str]) -> str:
    """A value as JSON. Text that is not of another allowed type stays a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = type_of(msgspec.json.decode(written))
    except (ValueError, RecursionError):
        return as_json(text)
    is_allowed = found != "string" and (found in types or (found == "integer" and "number" in types))
    return written if is_allowed or "string" not in types else as_json(text)


def _json_container(cursor: Cursor, markers: tuple[str, ...]) -> Reader[str]:
    """Read an array or an object if one comes next and is JSON. A marker in one of its strings is data."""
    start, depth, in_string = cursor.position, 0, False
    if (yield from cursor.sees("[", "{")):
        while mark := (yield from cursor.until((*'[]{}"', '\\"', "\\\\", *markers))):
            cursor.position += len(mark)
            if mark == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark in ("[", "{") else -1
                if not depth or len(mark) > 1:
                    break
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(cursor.since(start), type=msgspec.Raw)
            return cursor.since(start)
    cursor.position = start
    return ""


@dataclass(frozen=True)
class TagArguments:
    """opener KEY key_close padding VALUE padding value_close separator"""

    opener: str
    key_close: str
    value_close: str
    padding: str = ""
    separator: str = ""
    json_key_close: str = ""  # for a format that says itself which values are not strings
    python_words: bool = False

    def read(self, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit) -> Reader[None]:
        emit("{")
        comma = ""
        while True:
            start = cursor.position
            if not (yield from cursor.accept(self.opener)):
                break
            key = yield from cursor.name_before(words(self.key_close)[0], *ends)
            if key and self.json_key_close and (yield from cursor.accept(self.json_key_close)):
                types = {*TYPES} - {"string"}
            elif key and (yield from cursor.accept(self.key_close)):
                types = {"string"} if self.json_key_close else parameters.types_of(key)
            elif (yield from cursor.peek()):
                cursor.position = start
                break
            else:
                cursor.position = start
                return
            emit(f"{comma}{as_json(key)}: ")
            comma = ", "
            if not (yield from self._value(cursor, types, ends, emit)):
                return  # left open, so that no client runs a call with part of a value
        emit("}")

    def _value(self, cursor: Cursor, types: set[str], ends: tuple[str, ...], emit: Emit) -> Reader[bool]:
        """Strings stream. Other values wait for their end, which decides their type."""
        if types == {"string"}:
            emit('"')
            complete = yield from self._text(cursor, ends, lambda text: emit(as_json(text)[1:-1]))
            emit('"' if complete else "")
            return complete
        pieces = (
            []
            if "string" in types
            else [(yield from _json_container(cursor, (self.value_close, self.opener, *ends)))]
        )
        complete = yield from self._text(cursor, ends, pieces.append)
        text = "".join(pieces)
        emit(typed(text, types) if complete else as_json(text)[:-1] if "string" in types else text)
        return complete

    def _text(self, cursor: Cursor, ends: tuple[str, ...], emit: Emit) -> Reader[bool]:
        """Values are not escaped, so a marker may be part of one, and models also forget to close them."""
        tags = (self.value_close, self.opener)
        markers = (*tags, *ends)
        if self.padding:
            markers += tuple(self.padding + marker for marker in markers)
            yield from cursor.exactly(self.padding)
        while marker := (yield from cursor.until(markers, emit)):
            start = cursor.position
            cursor.position += len(marker)
            after, closed = cursor.position, marker.endswith(self.value_close)
            if marker.endswith(self.opener):
                cursor.position = start
                return True
            if closed and (yield from cursor.sees(self.opener, *ends)):
                return True
            # Otherwise the marker is a part of the value, provided that the value is closed later.
            if (yield from cursor.until(tags)) != self.value_close:
                cursor.position = after if closed else start
                return True
            cursor.position = max(after, cursor.position - len(self.padding))
            emit(cursor.commit())
        return False

    def write(self, arguments: Any) -> str:
        written = ""
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            key_close = self.key_close if is_string else self.json_key_close or self.key_close
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            written += f"{self.opener}{key}{key_close}{self.padding}{text}{self.padding}{self.value_close}"
            written += self.separator
        return written

    def can_name(self, key: str) -> bool:
        is_plain = "<" not in key and words(self.key_close)[0] not in key
        return is_plain and key == key.strip() and 0 < len(key) <= LONGEST_NAME

    def rule(self, lark: CallRules, parameters: ToolSchema) -> str:
        def member(key: Callable[[str], str], schema: object) -> str:
            variants = parameters.writable(schema, self.value_close, self.opener)
            strings = [variant for variant in variants if variant["type"] == "string"]
            others = [variant for variant in variants if variant["type"] != "string"]
            options, end = [], self.padding + self.value_close
            if strings:
                text = " | ".join(f"({string_of(variant)})" for variant in strings)
                text = f"({text}) & {lark.lexeme(without(self.value_close, self.opener))}"
                for name in () if self.json_key_close else dict.fromkeys(v["type"] for v in others):
                    # Such a string would be read as that type, and the lexer could not end the other value.
                    text += " & ~" + regex(rf"\s*({_LOOKS_LIKE[name]})\s*([<\n](?s:.*))?")
                options.append(f"{key(self.key_close)} {lark.text_until(text, end)}")
            if others:
                rest = {"allOf": [schema, {"type": sorted({variant["type"] for variant in others})}]}
                values = [lark.json(parameters.standalone(rest))]
                for word, written in PYTHON_WORDS.items() if self.python_words else ():
                    value = json.loads(written)
                    if any(v["type"] == type_of(value) and v.get("const", value) is value for v in others):
                        values.append(lark.literal(word))
                opened = key(self.json_key_close or self.key_close)
                options.append(f"{opened} {lark.either(values)} {lark.literal(end)}")
            return f"{lark.literal(self.opener)} {lark.either(options)} {lark.literal(self.separator)}"

        def closed(key_close: str) -> str:
            return lark.literal(key_close + self.padding)

        def named(key: str, schema: object) -> str:
            return member(lambda close: f"{lark.literal(key)} {closed(close)}", schema)

        def other(key: str, schema: object) -> str:
            return member(lambda close: f"{lark.lexeme(key)} {closed(close)}", schema)

        return lark.either(
            lark.members(parameters, schema, named, other) or '""' for schema in parameters.objects
        )

"""Arguments as Gemma 4 writes them: {city:<|"|>Paris<|"|>,days:[1,2]}."""

import json
from collections.abc import Iterable
from typing import Any

from pdserve.api.formats.calls.cursor import LONGEST_NAME, Cursor, Emit, Reader
from pdserve.api.formats.calls.rules import CallRules, string_of, without
from pdserve.api.formats.calls.schemas import Json, ToolSchema
from pdserve.api.formats.calls.tag_arguments import as_json, typed

QUOTE, CALL_CLOSE = '<|"|>', "<tool_call|>"
MAX_NESTING = 64
_PUNCTUATION = (",", ":", "{", "}", "[", "]")


class GemmaArguments:
    """JSON with bare keys, and with strings unescaped between two QUOTE tokens."""

    opener = "{"

    def read(self, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit) -> Reader[None]:
        if (yield from cursor.accept("{")):
            yield from _read_items(cursor, "{}", ends, emit, 0)
        else:
            emit("{}")

    def write(self, arguments: Any) -> str:
        return _written(arguments)

    def can_name(self, key: str) -> bool:
        return True  # an odd key is quoted

    def rule(self, lark: CallRules, parameters: ToolSchema) -> str:
        def value(schema: object) -> str:
            key = (parameters, json.dumps(schema))
            return lark.recursive(
                key, lambda: lark.either(map(variant, parameters.writable(schema, QUOTE, CALL_CLOSE)))
            )

        def variant(schema: Json) -> str:
            if schema["type"] == "string":
                text = f"{string_of(schema)} & {lark.lexeme(without(QUOTE, CALL_CLOSE))}"
                return f"{lark.literal(QUOTE)} {lark.text_until(text, QUOTE)}"
            if "const" in schema and schema["type"] in ("object", "array"):
                return lark.literal(_written(schema["const"]))
            if schema["type"] == "object":
                members = lark.members(parameters, schema, named, other, ",", _in_template_order)
                return f'"{{" {members} "}}"'
            if schema["type"] == "array":
                return f'"[" {items(schema)} "]"'
            return (
                '("null" | "None")' if schema["type"] == "null" else lark.json(parameters.standalone(schema))
            )

        def named(key: str, schema: object) -> str:
            return f'{lark.literal(_written_key(key))} ":" {value(schema)}'

        def other(key: str, schema: object) -> str:
            return f'{lark.lexeme(key)} ":" {value(schema)}'

        def items(schema: Json) -> str:
            least, most, rest = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
            prefix = schema.get("prefixItems", [])
            prefix = prefix[:most]
            most = len(prefix) if rest is False else most
            if not prefix:
                return lark.separated(value(rest), '","', least, most)
            left = None if most is None else most - len(prefix)
            tail = lark.repeated(f'"," {value(rest)}', max(0, least - len(prefix)), left)
            for index in reversed(range(len(prefix))):
                item = ('"," ' if index else "") + f"{value(prefix[index])} {tail}"
                tail = lark.rule(item if index < least else f"({item})?")
            return tail

        return lark.either(map(variant, parameters.objects))


def _in_template_order(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=str.lower)


def _written_key(key: str) -> str:
    is_bare = (
        0 < len(key) <= LONGEST_NAME and key == key.strip() and not any(mark in key for mark in _PUNCTUATION)
    )
    return key if is_bare else QUOTE + key + QUOTE


def _written(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{_written_key(k)}:{_written(value[k])}" for k in _in_template_order(value)) + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def _read_items(cursor: Cursor, brackets: str, ends: tuple[str, ...], emit: Emit, depth: int) -> Reader[bool]:
    """After an opening bracket. False if the reply ends first, which leaves the JSON open.

    The brackets close at anything malformed, which stays unread and so becomes content.
    """
    emit(brackets[0])
    comma = ""
    while depth < MAX_NESTING and not (yield from cursor.accept(brackets[1])):
        start = cursor.position
        yield from cursor.accept(",")
        yield from cursor.skip_space()
        if comma and (yield from cursor.accept(brackets[1])):
            break
        label = (yield from _read_key(cursor, ends)) if brackets == "{}" else ""
        if not (char := (yield from cursor.peek())):
            cursor.position = start
            return False
        if label is None or (not label and (char in ",:}]" or (yield from cursor.sees(*ends)))):
            cursor.position = start
            break
        emit(comma + label)
        comma = ", "
        if not (yield from _read_value(cursor, ends, emit, depth)):
            return False
    emit(brackets[1])
    return True


def _read_key(cursor: Cursor, ends: tuple[str, ...]) -> Reader[str | None]:
    if (yield from cursor.exactly(QUOTE)):
        start = cursor.position
        key = cursor.since(start) if (yield from cursor.until((QUOTE, *ends))) else None
        yield from cursor.exactly(QUOTE)
    else:
        key = yield from cursor.name_before(*_PUNCTUATION, *ends)
    return f"{as_json(key)}: " if key is not None and (yield from cursor.accept(":")) else None


def _read_value(cursor: Cursor, ends: tuple[str, ...], emit: Emit, depth: int) -> Reader[bool]:
    for brackets in ("{}", "[]"):
        if (yield from cursor.accept(brackets[0])):
            return (yield from _read_items(cursor, brackets, ends, emit, depth + 1))
    if (yield from cursor.accept(QUOTE)):
        emit('"')
        if not (yield from cursor.until((QUOTE, CALL_CLOSE), lambda text: emit(as_json(text)[1:-1]))):
            return False
        yield from cursor.exactly(QUOTE)
        emit('"')
        return True
    pieces: list[str] = []
    complete = yield from cursor.until((",", "}", "]", *ends), pieces.append)
    emit(typed("".join(pieces).strip(), set()) if complete else "".join(pieces))
    return bool(complete)

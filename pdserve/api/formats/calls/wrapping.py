"""For parameters that cannot be written by name, such as an array: the model writes one argument, `value`."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import msgspec

from pdserve.api.formats.calls.cursor import Cursor, Emit, Reader
from pdserve.api.formats.calls.schemas import MALFORMED, MAX_STEPS, Json, ToolSchema, malformed
from pdserve.api.formats.calls.syntax import ArgumentSyntax, CallLayout
from pdserve.api.prompting.lark import arguments_schema
from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused

KEY = "value"
STEPS_PER_BYTE = 16


class _Wrapper(msgspec.Struct, forbid_unknown_fields=True):
    value: msgspec.Raw


def needs_wrapping(function: Function, can_name: Callable[[str], bool]) -> bool:
    """A schema that cannot be read is left as it is, for a grammar to refuse if it needs one."""
    schema = arguments_schema(function)
    # Every request with tools gets here, so the work stays in proportion to the schema's size.
    reader = ToolSchema(schema, min(MAX_STEPS, STEPS_PER_BYTE * len(msgspec.json.encode(schema))))
    try:
        if all(variant["type"] != "object" for variant in reader.variants(schema)):
            return True
        keys = [(*each.get("properties", ()), *each.get("required", ())) for each in reader.objects]
        return not all(map(can_name, chain.from_iterable(keys)))
    except (Refused, *MALFORMED):
        return False


def wrapped(function: Function) -> Function:
    """The function with one parameter, which has the schema of all its parameters."""
    original = arguments_schema(function)
    try:
        inner = ToolSchema(original).standalone(original, with_descriptions=True)
    except MALFORMED as error:
        raise malformed(function.name, error) from None
    at_root = {key: inner.pop(key) for key in ("$defs", "x-guidance") if key in inner}
    schema: Json = {"type": "object", "properties": {KEY: inner}, "required": [KEY]}
    return msgspec.structs.replace(function, parameters={**schema, "additionalProperties": False, **at_root})


def wrapper_of(function: Function, layout: CallLayout) -> Function | None:
    """None if the layout can write the function's own arguments."""
    if layout.has_json_arguments or not needs_wrapping(function, layout.arguments.can_name):
        return None
    return wrapped(function)


def read_wrapped(
    syntax: ArgumentSyntax, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit
) -> Reader[None]:
    """Emit the value once it is complete. Anything else stays as written: a cut number would look whole."""
    pieces: list[str] = []
    yield from syntax.read(cursor, parameters, ends, pieces.append)
    text = "".join(pieces)
    with suppress(ValueError, RecursionError):
        text = bytes(msgspec.json.decode(text, type=_Wrapper).value).decode()
    emit(text)

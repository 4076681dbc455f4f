"""Finds calls that are JSON objects with the tool's name inside, in a reply as it streams.

    hermes    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    llama3    {"name": "f", "parameters": {...}}; {...}      at the start, or after <|python_tag|>
    mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]      or  [TOOL_CALLS]f[ARGS]{...}

What turns out not to be a call of an offered tool is given back as text, unchanged.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.api.formats.calls.cursor import LONGEST_NAME, Cursor, Reader
from pdserve.api.formats.calls.json_arguments import is_json, read_object
from pdserve.api.formats.calls.pieces import Pieces
from pdserve.api.output.events import Piece
from pdserve.api.prompting.lark import arguments_schema
from pdserve.api.schemas.requests import Function


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    closer: str = ""
    may_omit_opener: bool = False  # at the start of the reply
    name_separator: str = ""  # the name may stand bare, before this and the arguments

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opener, self.closer, self.name_separator) if marker)


class JsonCallParser:
    def __init__(self, syntax: CallSyntax, functions: Sequence[Function]) -> None:
        self._syntax = syntax
        self._functions = {function.name: function for function in functions}
        self._openers = (syntax.opener,) if syntax.opener else ()
        self._closers = (syntax.closer,) if syntax.closer else ()
        self._ends = self._openers + self._closers
        self._cursor = Cursor()
        self._pieces = Pieces()
        self._reader = self._reply()

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._cursor.add(text, last)
        next(self._reader, None)
        return self._pieces.take()

    def _reply(self) -> Reader[None]:
        if self._syntax.may_omit_opener:
            yield from self._calls()
        while (yield from self._cursor.until(self._openers, self._pieces.add_text)):
            yield from self._calls()
        self._pieces.flush_space()

    def _calls(self) -> Reader[None]:
        """Read calls and the punctuation around them, up to anything else.

        What has been read since the last commit is text, unless it turns out to belong to a call.
        """
        cursor, called = self._cursor, False
        while char := (yield from cursor.peek()):
            if (yield from cursor.exactly(*self._openers)):
                continue
            if called and (yield from cursor.exactly(*self._closers, "]")):
                cursor.commit()
            elif char.isspace() or char == "[" or (called and char in ",;"):
                cursor.position += 1
            elif (yield from self._object() if char == "{" else self._bare_call()):
                called = True
                cursor.commit()
            else:
                break
        if char or not called:
            self._pieces.add_text(cursor.commit())

    def _object(self) -> Reader[bool]:
        """Arguments stream if the name comes first; otherwise they come at once."""
        cursor = self._cursor
        cursor.position = start = cursor.position + 1
        if (name := (yield from self._header())) is not None:
            yield from self._arguments(name)
            yield from self._skip_other_keys()
            return True
        cursor.position = start
        if call := self._parse_call((yield from read_object(cursor, self._ends))):
            self._pieces.start_call(call[0])
            self._pieces.add_arguments(call[1])
            return True
        self._pieces.add_text(cursor.commit())
        self._pieces.flush_space()
        return False

    def _header(self) -> Reader[str | None]:
        """The name of an offered tool, if it comes first and the arguments' opening brace follows."""
        cursor = self._cursor
        if not (yield from cursor.accept('"name" : "')):
            return None
        start = cursor.position
        yield from cursor.until(('"',), limit=LONGEST_NAME)
        if (name := cursor.since(start)) in self._functions:
            for key in ("arguments", "parameters"):
                if (yield from cursor.accept(f'" , "{key}" : {{')):
                    return name
        return None

    def _skip_other_keys(self) -> Reader[None]:
        """After the arguments: read to the end of the call, unless the model left it open."""
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.sees("}", ', "')):
            rest = yield from read_object(cursor, self._ends)
            if not is_json('{"arguments": {}' + rest.removeprefix("{")):
                cursor.position = start

    def _parse_call(self, text: str) -> tuple[str, str] | None:
        try:
            call = json.loads(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if not (isinstance(name, str) and name in self._functions):
                return None
            if arguments_schema(self._functions[name]).get("type") == "object":
                if arguments is None and call.keys() <= {"name", "arguments", "parameters"}:
                    arguments = {}
                if isinstance(arguments, str):
                    arguments = json.loads(arguments)
                if not isinstance(arguments, dict):
                    return None
            # A lone surrogate goes back to the escape that the model wrote.
            return name, json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        except (ValueError, RecursionError):
            return None

    def _bare_call(self) -> Reader[bool]:
        if separator := self._syntax.name_separator:
            for name in self._functions:
                if (yield from self._cursor.exactly(name + separator + "{", name + "{")):
                    yield from self._arguments(name)
                    return True
        return False

    def _arguments(self, name: str) -> Reader[None]:
        """After the arguments' opening brace."""
        self._pieces.start_call(name)
        self._pieces.add_arguments("{")
        yield from read_object(self._cursor, self._ends, self._pieces.add_arguments)

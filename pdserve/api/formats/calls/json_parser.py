"""Finds calls that are written as JSON in a reply as it streams.

    hermes    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    llama3    {"name": "f", "parameters": {...}}; {...}      at the start, or after <|python_tag|>
    mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]      or  [TOOL_CALLS]f[ARGS]{...}

The parser is a coroutine that is sent one character at a time, so chunk boundaries cannot matter.
What turns out not to be a call of an offered tool is given back as text, unchanged.
"""

import json
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pdserve.api.formats.calls.json_arguments import is_json
from pdserve.api.output.events import ArgumentsDelta, CallStart, Piece, TextDelta
from pdserve.api.prompting.lark import arguments_schema
from pdserve.api.schemas.requests import Function

T = TypeVar("T")
Reader = Generator[None, str, T]
END = ""  # sent in place of a character once the reply is over
LONGEST_HEADER = 256
MAX_REREADS = 16  # each costs up to the reply's length

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    closer: str = ""
    may_omit_opener: bool = False  # at the start of the reply
    name_separator: str = ""  # the name may stand bare, before this and the arguments

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opener, self.closer, self.name_separator) if marker)


class _Nesting:
    """Follows the braces of JSON text."""

    def __init__(self) -> None:
        self.depth = 1
        self.in_string = self.escaped = False

    def add(self, char: str) -> None:
        if self.escaped:
            self.escaped = False
        elif self.in_string:
            self.escaped, self.in_string = char == "\\", char != '"'
        elif char == '"':
            self.in_string = True
        elif char in ("{", "}"):
            self.depth += 1 if char == "{" else -1


class JsonCallParser:
    def __init__(self, syntax: CallSyntax, functions: Sequence[Function]) -> None:
        self._syntax = syntax
        self._functions = {function.name: function for function in functions}
        self._bounds = [marker for marker in (syntax.opener, syntax.closer) if marker]
        self._bound_starts = {marker[0] for marker in self._bounds}
        self._notable = self._bound_starts | set('{}"\\')
        # Set while arguments stream and only a notable character changes anything: the text passed on unread.
        self._skipped: list[str] | None = None
        self._rereads = 0
        self._out: list[Piece] = []
        self._pending = ""  # already read; it is text unless it turns out to be part of a call
        self._unread: list[str] = []
        self._in_text = False  # the reader waits for a character, outside any call or marker
        self._reader = self._reply()
        next(self._reader)

    def feed(self, text: str, last: bool) -> list[Piece]:
        if self._in_text and not last and self._bound_starts.isdisjoint(text):
            text = self._pending + text
            shown = text.rstrip()
            self._pending = text[len(shown) :]
            return [TextDelta(shown)] if shown else []
        if self._skipped is not None and not last and self._notable.isdisjoint(text):
            self._skipped.append(text)
            return [ArgumentsDelta(text)]
        for char in text:
            self._reader.send(char)
        if last:
            self._reader.send(END)
        pieces, self._out = self._out, []
        return pieces

    def _emit(self, kind: type[TextDelta] | type[ArgumentsDelta], text: str) -> None:
        if self._out and isinstance(previous := self._out[-1], kind):
            previous.text += text
        elif text:
            self._out.append(kind(text))

    def _next(self) -> Reader[str]:
        char = self._unread.pop() if self._unread else (yield)
        if char == END:
            self._unread.append(END)
        return char

    def _comes_next(self, literal: str) -> Reader[bool]:
        """Reads nothing."""
        seen = ""
        for expected in literal:
            seen += (char := (yield from self._next()))
            if char != expected:
                break
        self._unread.extend(reversed(seen))
        return bool(literal) and seen == literal

    def _accept(self, literal: str) -> Reader[bool]:
        """Read `literal` if it comes next, and otherwise nothing."""
        if not (yield from self._comes_next(literal)):
            return False
        del self._unread[-len(literal) :]
        self._pending += literal
        return True

    def _reply(self) -> Reader[None]:
        if self._syntax.may_omit_opener:
            yield from self._calls()
        while True:
            if not self._unread:
                self._in_text = True
                self._unread.append((yield))
                self._in_text = False
            if (yield from self._accept(self._syntax.opener)):
                yield from self._calls()
                continue
            char = yield from self._next()
            self._pending += char
            if not char.isspace():  # whitespace before a call belongs to the call
                self._emit(TextDelta, self._pending)
                self._pending = ""
            if char == END:
                yield

    def _calls(self) -> Reader[None]:
        """Read calls and the punctuation around them, up to anything else."""
        called = False
        while True:
            if (yield from self._accept(self._syntax.opener)):
                continue
            if called and (yield from self._accept(self._syntax.closer)):
                self._pending = ""
                continue
            char = yield from self._next()
            if char.isspace() or char == "[" or (called and char in (",", ";", "]")):
                self._pending = "" if called and char == "]" else self._pending + char
            elif char == END:
                self._pending = "" if called else self._pending
                return
            elif (yield from self._object() if char == "{" else self._bare_call(char)):
                called, self._pending = True, ""
            else:
                return

    def _object_text(self, streamed: bool = False, until_header: bool = False) -> Reader[str]:
        """After an opening brace: the object's text, or as much as there is before the next marker.

        A marker inside a string is data if the object turns out to be JSON. Otherwise a quote was missing.
        """
        text, nesting, quoted_marker = "{", _Nesting(), 0
        while nesting.depth:
            if streamed and not (self._unread or quoted_marker or nesting.escaped):
                skipped = self._skipped = []
                self._unread.append((yield))
                text, self._skipped = text + "".join(skipped), None
            if (char := (yield from self._next())) == END:
                break
            if char in self._bound_starts and (yield from self._starts_marker(char)):
                if not nesting.in_string:
                    self._unread.append(char)
                    break
                quoted_marker = quoted_marker or len(text)
            text += char
            nesting.add(char)
            if streamed and not quoted_marker:
                self._emit(ArgumentsDelta, char)
            elif until_header and char == "{" and self._called_by_header(text):
                return text
        if quoted_marker and self._rereads < MAX_REREADS and not is_json(text):
            self._rereads += 1
            self._unread.extend(reversed(text[quoted_marker:]))
            return text[:quoted_marker]
        if quoted_marker and streamed:
            self._emit(ArgumentsDelta, text[quoted_marker:])
        return text

    def _starts_marker(self, char: str) -> Reader[bool]:
        for marker in self._bounds:
            if marker[0] == char and (yield from self._comes_next(marker[1:])):
                return True
        return False

    def _called_by_header(self, text: str) -> str | None:
        header = len(text) < LONGEST_HEADER and _HEADER.fullmatch(text)
        return header[1] if header and header[1] in self._functions else None

    def _object(self) -> Reader[bool]:
        """After an opening brace. Arguments stream if the name comes first; otherwise they come at once."""
        text = yield from self._object_text(until_header=True)
        if name := self._called_by_header(text):
            yield from self._arguments(name)
            rest = (yield from self._object_text())[1:]
            if not is_json('{"arguments": {}' + rest):  # the call was left open, and this is not part of it
                self._unread.extend(reversed(rest))
            return True
        if call := self._parse_call(text):
            self._out += [CallStart(call[0]), ArgumentsDelta(call[1])]
            return True
        self._emit(TextDelta, self._pending + text)
        self._pending = ""
        return False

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

    def _bare_call(self, first: str) -> Reader[bool]:
        self._unread.append(first)
        if separator := self._syntax.name_separator:
            for name in self._functions:
                if (yield from self._accept(name + separator + "{")) or (yield from self._accept(name + "{")):
                    yield from self._arguments(name)
                    return True
        return False

    def _arguments(self, name: str) -> Reader[None]:
        """After the arguments' opening brace."""
        self._out += [CallStart(name), ArgumentsDelta("{")]
        yield from self._object_text(streamed=True)

"""Finds tool calls in a reply as it streams.

    hermes    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    llama3    {"name": "f", "parameters": {...}}; {...}      at the start, or after <|python_tag|>
    mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]      or  [TOOL_CALLS]f[ARGS]{...}

The parser is a coroutine that is sent one character at a time, so chunk boundaries cannot matter.
What turns out not to be a call of an offered tool is given back as content, unchanged.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, str, T]
END = ""  # sent in place of a character once the reply is over
LONGEST_HEADER = 256

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    may_omit_opener: bool = False  # at the start of the reply
    name_separator: str = ""  # the name may stand bare, before this and the arguments

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, self.name_separator) if marker]


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("<|python_tag|>", may_omit_opener=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", name_separator="[ARGS]")
FORCED = ToolFormat("", may_omit_opener=True)  # the JSON list that a forced tool_choice is constrained to


@dataclass
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _Nesting:
    """Follows the braces of JSON text."""

    def __init__(self) -> None:
        self.depth = 1
        self._in_string = self._escaped = False

    def add(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = char == "\\", char != '"'
        elif char == '"':
            self._in_string = True
        elif char in ("{", "}"):
            self.depth += 1 if char == "{" else -1


class ToolCallParser:
    def __init__(self, layout: ToolFormat, names: Collection[str], parallel: bool = True) -> None:
        self.calls = 0
        self._format = layout
        self._names = names
        self._parallel = parallel
        self._dropping = False  # the current call is one too many
        self._out = Parsed()
        self._pending = ""  # already read; it is content unless it turns out to be part of a call
        self._unread: list[str] = []
        self._reader = self._reply()
        next(self._reader)

    def feed(self, text: str, last: bool) -> Parsed:
        for char in text:
            self._reader.send(char)
        if last:
            self._reader.send(END)
        parsed, self._out = self._out, Parsed()
        return parsed

    def _next(self) -> Reader[str]:
        char = self._unread.pop() if self._unread else (yield)
        if char == END:
            self._unread.append(END)
        return char

    def _accept(self, literal: str) -> Reader[bool]:
        """Read `literal` if it comes next, and otherwise nothing."""
        for matched, expected in enumerate(literal):
            if (char := (yield from self._next())) != expected:
                self._unread.extend(reversed(literal[:matched] + char))
                return False
        self._pending += literal
        return bool(literal)

    def _reply(self) -> Reader[None]:
        if self._format.may_omit_opener:
            yield from self._calls()
        while True:
            if (yield from self._accept(self._format.opener)):
                yield from self._calls()
                continue
            char = yield from self._next()
            self._pending += char
            if not char.isspace():  # whitespace before a call belongs to the call
                self._out.content += self._pending
                self._pending = ""
            if char == END:
                yield

    def _calls(self) -> Reader[None]:
        """Read calls and the punctuation around them, up to anything else."""
        called = False
        while True:
            if (yield from self._accept(self._format.opener)):
                continue
            if called and (yield from self._accept(self._format.closer)):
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

    def _object(self) -> Reader[bool]:
        """After an opening brace. Arguments stream if the name comes first; otherwise they come at once."""
        text, nesting = "{", _Nesting()
        while nesting.depth and (char := (yield from self._next())) != END:
            text += char
            nesting.add(char)
            header = char == "{" and len(text) < LONGEST_HEADER and _HEADER.fullmatch(text)
            if header and header[1] in self._names:
                yield from self._arguments(header[1])
                rest = _Nesting()
                while rest.depth and (char := (yield from self._next())) != END:
                    rest.add(char)
                return True
        if call := self._parse_call(text):
            self._begin(*call)
            return True
        self._out.content += self._pending + text
        self._pending = ""
        return False

    def _parse_call(self, text: str) -> tuple[str, str] | None:
        try:
            call = json.loads(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if arguments is None and call.keys() <= {"name", "arguments", "parameters"}:
                arguments = {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
                return None
            # A lone surrogate goes back to the escape that the model wrote.
            return name, json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        except (ValueError, RecursionError):
            return None

    def _bare_call(self, first: str) -> Reader[bool]:
        self._unread.append(first)
        if separator := self._format.name_separator:
            for name in self._names:
                if (yield from self._accept(name + separator + "{")) or (yield from self._accept(name + "{")):
                    yield from self._arguments(name)
                    return True
        return False

    def _arguments(self, name: str) -> Reader[None]:
        """After the arguments' opening brace."""
        self._begin(name, "{")
        nesting = _Nesting()
        while nesting.depth and (char := (yield from self._next())) != END:
            nesting.add(char)
            if not self._dropping:
                if not self._out.calls:
                    self._out.calls.append(CallPiece(self.calls - 1, None))
                self._out.calls[-1].arguments += char

    def _begin(self, name: str, arguments: str) -> None:
        self._dropping = self.calls > 0 and not self._parallel
        if not self._dropping:
            self._out.calls.append(CallPiece(self.calls, name, arguments))
            self.calls += 1

"""Finds calls in an answer as it streams. What is not a call of an offered tool comes back as text."""

import re
from collections.abc import Sequence
from functools import partial

from pdserve.api.formats.calls.cursor import Cursor, Reader, words
from pdserve.api.formats.calls.pieces import Pieces
from pdserve.api.formats.calls.schemas import ToolSchema
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.wrapping import read_wrapped, wrapper_of
from pdserve.api.output.events import Piece
from pdserve.api.schemas.requests import Function


class LayoutParser:
    def __init__(self, layout: CallLayout, functions: Sequence[Function]) -> None:
        self._layout = layout
        self._functions = {function.name: function for function in functions}
        self._cursor = Cursor()
        self._pieces = Pieces()
        self._reader = self._answer()

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._cursor.add(text, last)
        next(self._reader, None)
        return self._pieces.take()

    def _answer(self) -> Reader[None]:
        cursor, called = self._cursor, False
        while opener := (yield from cursor.until(self._layout.openers, self._pieces.add_text)):
            start = cursor.position
            if (yield from self._call()):
                called = True
            else:
                cursor.position = start + len(opener)
                self._pieces.add_text(cursor.commit())
        if not called:
            self._pieces.flush_space()

    def _call(self) -> Reader[bool]:
        cursor, layout = self._cursor, self._layout
        yield from cursor.accept(layout.section_open)
        if not (yield from cursor.accept(layout.call_open)) or (name := (yield from self._name())) is None:
            return False
        self._pieces.start_call(name)
        function, read = self._functions[name], layout.arguments.read
        if (wrapper := wrapper_of(function, layout)) is not None:
            function, read = wrapper, partial(read_wrapped, layout.arguments)
        schema = ToolSchema(function.parameters or {})
        yield from read(cursor, schema, layout.ends, self._pieces.add_arguments)
        for closer in (layout.fence, layout.call_close, layout.section_close):
            yield from cursor.accept(closer)
        return True

    def _name(self) -> Reader[str | None]:
        cursor, layout = self._cursor, self._layout
        close = words(layout.name_close)
        written = yield from cursor.name_before(*close[:1], layout.arguments.opener, *layout.ends)
        found = re.fullmatch(layout.name_pattern, written or "", re.DOTALL)
        if not found or found[1] not in self._functions:
            return None
        yield from cursor.accept(layout.name_close)
        return found[1]

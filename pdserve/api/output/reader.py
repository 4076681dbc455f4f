"""Turns a sample's text into events: reasoning is split off, stop strings cut the answer, calls are read."""

import secrets
import string
from collections.abc import Callable, Sequence

import msgspec

from pdserve.api.output.events import (
    ArgumentsDelta,
    CallParser,
    CallStart,
    Piece,
    ReasoningDelta,
    ReasoningSplitter,
    ReplyEvent,
    TextDelta,
)
from pdserve.api.output.markers import MarkerScanner
from pdserve.api.output.reasoning import ReasoningParser

CALL_ID_LENGTH = 9  # Mistral's templates accept nothing but nine letters and digits


class _CallsInReasoning:
    """Models sometimes make a call without closing their reasoning, and sometimes only draft one there.

    Only the end of the reasoning tells which, so the text from the start of a call is buffered until then.
    """

    def __init__(self, openers: Sequence[str], new_parser: Callable[[], CallParser]) -> None:
        self._scanner = MarkerScanner(openers)
        self._new_parser = new_parser
        self._parser: CallParser | None = None
        self._buffered = ""
        self._pieces: list[Piece] = []  # what the buffered text is if the reasoning is never closed

    def feed(self, text: str) -> str:
        """The text that is certainly reasoning."""
        if self._parser is not None:
            return self._parse(self._parser, text, False)
        if not self._scanner.pending and self._scanner.starts.isdisjoint(text):
            return text
        before, opener, after = self._scanner.feed(text)
        if opener is None:
            return before
        self._parser = self._new_parser()
        return before + self._parse(self._parser, opener + after, False)

    def end(self, as_calls: bool) -> tuple[str, list[Piece]]:
        """The rest of the reasoning, and the calls that followed it."""
        rest = self._scanner.flush()
        if as_calls and self._parser is not None:
            rest += self._parse(self._parser, "", True)
        pieces = self._pieces if as_calls else []
        rest += "" if pieces else self._buffered
        self._parser, self._buffered, self._pieces = None, "", []
        return rest, pieces

    def _parse(self, parser: CallParser, text: str, last: bool) -> str:
        self._buffered += text
        size = 0
        for piece in parser.feed(text, last):
            if self._pieces or not isinstance(piece, TextDelta):
                self._pieces.append(piece)
            else:
                size += len(piece.text)
        released, self._buffered = self._buffered[:size], self._buffered[size:]
        return released


class ReplyReader:
    def __init__(
        self,
        reasoning: ReasoningSplitter | None,
        new_call_parser: Callable[[], CallParser] | None,
        call_openers: Sequence[str],
        parallel_calls: bool,
    ) -> None:
        self.pieces: list[ReplyEvent] = []  # not yet taken
        self.reasoning_tokens = 0
        self._reasoning = reasoning
        self._calls = new_call_parser() if new_call_parser else None
        self._drafts = None
        if reasoning and new_call_parser and call_openers:
            self._drafts = _CallsInReasoning(call_openers, new_call_parser)
        self._parallel = parallel_calls
        self._call_count = 0
        self._dropping = False  # the current call is one too many
        self._arguments: list[str] = []  # of the last call

    def add(self, text: str) -> str:
        """`split` and `answer` in one, for a token that is not the last and meets no stop strings."""
        if self._reasoning is not None:
            text = self.split(text, None)
        if text:
            if self._calls is None:
                self.pieces.append(TextDelta(text))
            else:
                self._add(self._calls.feed(text, False))
        return text

    def split(self, text: str, finish: str | None) -> str:
        """Take a token's text, and return the part that belongs to the answer."""
        if (reasoning := self._reasoning) is None:
            return text
        was_inside = reasoning.inside
        thought, answer = reasoning.feed(text, finish is not None)
        if was_inside or thought or reasoning.inside:
            self.reasoning_tokens += 1
            calls: list[Piece] | None = None
            if self._drafts is not None:
                thought = self._drafts.feed(thought)
                if finish is not None or not reasoning.inside:
                    rest, calls = self._drafts.end(as_calls=reasoning.inside and finish == "stop")
                    thought += rest
            if thought:
                self.pieces.append(ReasoningDelta(thought))
            if calls:
                self._add(calls)
        elif answer and type(reasoning) is ReasoningParser:
            self._reasoning = None  # it would pass all further text on unchanged
        return answer

    def answer(self, text: str, last: bool) -> None:
        """Take what stop strings have left of the text that `split` returned."""
        if self._calls is not None:
            self._add(self._calls.feed(text, last))
        elif text:
            self.pieces.append(TextDelta(text))

    @property
    def has_complete_calls(self) -> bool:
        """Whether there are calls, and the last one's arguments are JSON."""
        try:
            msgspec.json.decode("".join(self._arguments), type=msgspec.Raw)
        except (ValueError, RecursionError):
            return False
        return True

    def _add(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, CallStart):
                self._dropping = self._call_count > 0 and not self._parallel
                if not self._dropping:
                    self.pieces.append(CallStart(piece.name, self._call_count, piece.id or _call_id()))
                    self._call_count += 1
                    self._arguments = []
            elif not piece.text:
                continue
            elif not isinstance(piece, ArgumentsDelta):
                self.pieces.append(piece)
            elif not self._dropping:
                self.pieces.append(ArgumentsDelta(piece.text, self._call_count - 1))
                self._arguments.append(piece.text)


def _call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))

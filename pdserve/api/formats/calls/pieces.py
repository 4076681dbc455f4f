"""What a call parser has found in the latest chunk."""

from pdserve.api.output.events import ArgumentsDelta, CallStart, Piece, TextDelta


class Pieces:
    def __init__(self) -> None:
        self._found: list[Piece] = []
        self._space = ""  # the text's trailing whitespace, which is dropped if a call follows

    def take(self) -> list[Piece]:
        found, self._found = self._found, []
        return found

    def add_text(self, text: str) -> None:
        if shown := text.rstrip():
            self._add(TextDelta, self._space + shown)
            self._space = ""
        self._space += text[len(shown) :]

    def flush_space(self) -> None:
        """The trailing whitespace has turned out to be text."""
        self._add(TextDelta, self._space)
        self._space = ""

    def start_call(self, name: str) -> None:
        self._space = ""
        self._found.append(CallStart(name))

    def add_arguments(self, text: str) -> None:
        self._add(ArgumentsDelta, text)

    def _add(self, kind: type[TextDelta] | type[ArgumentsDelta], text: str) -> None:
        if self._found and isinstance(previous := self._found[-1], kind):
            previous.text += text
        elif text:
            self._found.append(kind(text))

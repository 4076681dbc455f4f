"""Separates a model's reasoning, between two tags such as <think> and </think>, from its answer."""

from pdserve.api.output.markers import MarkerScanner


class ReasoningParser:
    """Whitespace beside the tags is dropped. The result does not depend on how the text is chunked."""

    def __init__(self, opener: str, closer: str, inside: bool) -> None:
        self.inside = inside
        self._opener = opener
        self._opening: str | None = ""  # the reply's start, until it is known whether it opens a block
        self._close = MarkerScanner([closer])
        self._closer_start = closer[0]
        self._after_tag = inside
        self._space = ""  # the reasoning's trailing whitespace

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        if self._opening is not None:
            text = self._opening + text
            start = text.lstrip()
            if start.startswith(self._opener):
                text, self.inside, self._after_tag = start.removeprefix(self._opener), True, True
            elif self._opener.startswith(start) and not last:
                self._opening = text
                return "", ""
            self._opening = None
        if not self.inside:
            return "", self._trimmed(text) if self._after_tag else text
        thought, closed, answer = text, None, ""
        if self._close.pending or self._closer_start in text:
            thought, closed, answer = self._close.feed(text)
            if last:
                thought += self._close.flush()
        thought = self._trimmed(thought) if self._after_tag else self._space + thought
        reasoning = thought.rstrip()
        self._space = thought[len(reasoning) :]
        if not closed:
            return reasoning, ""
        self.inside = False
        return reasoning, self._trimmed(answer)

    def _trimmed(self, text: str) -> str:
        text = text.lstrip()
        self._after_tag = not text
        return text

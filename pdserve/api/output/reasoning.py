"""Separates a model's reasoning, between <think> and </think>, from its answer."""

from pdserve.api.output.markers import MarkerScanner

OPEN, CLOSE = "<think>", "</think>"


def starts_in_reasoning(parser: str, prompt: str) -> bool:
    """Templates may open the block themselves, or close it to switch reasoning off."""
    end = prompt[-64:].rstrip()
    return end.endswith(OPEN) or (parser == "deepseek-r1" and not end.endswith(CLOSE))


class ReasoningParser:
    """Whitespace beside the tags is dropped. The result does not depend on how the text is chunked."""

    def __init__(self, inside: bool) -> None:
        self._inside = inside
        self._opening: str | None = ""  # the reply's start, until it is known whether it opens a block
        self._close = MarkerScanner([CLOSE])
        self._after_tag = inside
        self._space = ""  # the reasoning's trailing whitespace

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        if self._opening is not None:
            text = self._opening + text
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._inside, self._after_tag = start.removeprefix(OPEN), True, True
            elif OPEN.startswith(start) and not last:
                self._opening = text
                return "", ""
            self._opening = None
        if not self._inside:
            return "", self._trimmed(text)
        thought, closed, answer = self._close.feed(text)
        if last:
            thought += self._close.flush()
        thought = self._space + self._trimmed(thought)
        reasoning = thought.rstrip()
        self._space = thought[len(reasoning) :]
        if closed:
            self._inside, self._after_tag = False, True
        return reasoning, self._trimmed(answer)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text

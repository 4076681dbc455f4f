"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Passes text on up to the first marker, buffering a suffix that may be the start of one."""

    __slots__ = ("_markers", "pending", "starts")

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.starts = frozenset(marker[0] for marker in markers)
        self.pending = ""

    def feed(self, text: str, matching: bool = True) -> tuple[str, str | None, str]:
        """Like `str.partition`: the text that is safe to emit, the marker if one is complete, the rest.

        The marker that ends first wins, and then the longest, so chunk boundaries do not matter.
        """
        text = self.pending + text
        if self.starts.isdisjoint(text):
            return text, None, ""
        if matching:
            found = [(text.find(mark) + len(mark), -len(mark)) for mark in self._markers if mark in text]
            if found:
                end, back = min(found)
                self.pending = ""
                return text[: end + back], text[end + back : end], text[end:]
        free = len(text)
        for mark in self._markers:
            start = text.find(mark[0], max(0, len(text) - len(mark) + 1))
            while 0 <= start < free:
                if mark.startswith(text[start:]):
                    free = start
                    break
                start = text.find(mark[0], start + 1)
        self.pending = text[free:]
        return text[:free], None, ""

    def flush(self) -> str:
        pending, self.pending = self.pending, ""
        return pending

"""Reading text that arrives in chunks as if all of it were there.

A parser is a coroutine over a `Cursor`. Each read waits until enough text has come to decide it, so chunk
boundaries cannot change the result.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Emit = Callable[[str], None]

LONGEST_NAME = 256
_SPACE = re.compile(r"\s*")


@functools.lru_cache(256)
def words(literal: str) -> list[str]:
    """The parts of a literal between which models put whitespace as they please."""
    return literal.replace("><", "> <").split()


@functools.lru_cache(256)
def _search(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, or the start of one at the end of the text. No marker may start with another."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, partial = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, starts))
    return re.compile(f"({whole})|(?:{partial})\\Z")


class Cursor:
    def __init__(self) -> None:
        self.position = 0  # set it to an earlier value to read again, but not across a `commit`
        self._text = ""
        self._committed = 0
        self._dropped = 0  # characters of the reply before `_text`
        self._ended = False

    def add(self, text: str, last: bool) -> None:
        self._text = self._text[self._committed - self._dropped :] + text
        self._dropped, self._ended = self._committed, last

    def commit(self) -> str:
        """The text read since the last commit, which cannot be read again."""
        text, self._committed = self._slice(self._committed, self.position), self.position
        return text

    def since(self, start: int) -> str:
        return self._slice(start, self.position)

    def peek(self) -> Reader[str]:
        """The next character, or "" at the end."""
        while not (char := self._slice(self.position, self.position + 1)) and not self._ended:
            yield
        return char

    def skip_space(self) -> Reader[None]:
        while (yield from self.peek()).isspace():
            self.position += len(_SPACE.match(self._text, self.position - self._dropped)[0])  # type: ignore[index]

    def exactly(self, *literals: str) -> Reader[bool]:
        """Read the first of the literals that comes next, and otherwise nothing."""
        for literal in literals:
            while (text := self._slice(self.position, self.position + len(literal))) != literal:
                if self._ended or not literal.startswith(text):
                    break
                yield
            else:
                self.position += len(literal)
                return True
        return False

    def accept(self, literal: str) -> Reader[bool]:
        """Like `exactly`, with any whitespace before each word of `literal`. A blank one never matches."""
        start = self.position
        for word in words(literal):
            yield from self.skip_space()
            if not (yield from self.exactly(word)):
                self.position = start
                return False
        return self.position > start

    def sees(self, *literals: str) -> Reader[bool]:
        """Whether `accept` would take one of the literals."""
        start = self.position
        for literal in literals:
            if (yield from self.accept(literal)):
                self.position = start
                return True
        return False

    def until(
        self, markers: tuple[str, ...], emit: Emit | None = None, limit: int | None = None
    ) -> Reader[str]:
        """Move up to the next marker and return it unread; "" at the end, or after `limit` characters.

        With `emit`, the text passed over is committed and emitted as it arrives.
        """
        search, start = _search(markers), self.position
        if emit:
            self.commit()
        while True:
            found = search.search(self._text, self.position - self._dropped)
            while found and not found[1] and self._ended:
                found = search.search(self._text, found.start() + 1)
            self.position = self._dropped + (found.start() if found else len(self._text))
            if emit and (text := self.commit()):
                emit(text)
            if limit is not None and self.position - start > limit:
                return ""
            if found and found[1]:
                return found[1]
            if self._ended:
                return ""
            yield

    def name_before(self, *ends: str) -> Reader[str | None]:
        """A short name up to one of `ends`, which stays unread. None if there is no such name."""
        start = self.position
        if (yield from self.until(ends, limit=LONGEST_NAME)):
            return self.since(start).strip()
        return None

    def _slice(self, start: int, end: int) -> str:
        return self._text[start - self._dropped : end - self._dropped]

"""N-gram drafts: find the request's latest tokens earlier in it, and propose what followed them there."""

import itertools
import sys

LONGEST_MATCH = 12  # a longer one says no more about what follows


class NgramIndex:
    """One sequence's tokens as text, because Python searches text at the speed of C."""

    def __init__(self) -> None:
        self._text = ""

    def propose(self, tokens: list[int], count: int) -> tuple[int, list[int]]:
        """The length of the longest suffix of `tokens` that occurs earlier, and `count` tokens after it."""
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        text, matched, end = self._text, 0, len(tokens) - 1
        while matched < min(LONGEST_MATCH, end) and (start := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = start + matched
        if not matched:
            return 0, []
        # A match close to the end is a pattern that repeats.
        return matched, list(itertools.islice(itertools.cycle(tokens[end : end + count]), count))

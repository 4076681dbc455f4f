"""Generates prompts from a workload's pieces, as token ids or as text of an exact token count."""

import hashlib
import re
import string
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from pdserve.bench.workload.shape import Piece, TurnShape
from pdserve.common.errors import UsageError

PLAIN_IDS = range(10, 100)  # in every vocabulary, so they need no tokenizer
MAX_WORDS = 4000
# With a space before it, each is one token in nearly every vocabulary.
COMMON_WORDS = (
    "the of and to in is that for it with as was on be by at this have from or one had not but what all were "
    "when we there can an your which their said if do will each about how up out them then she many some so "
    "these would other into has more her two like him see time could no make than first been its who now"
)


def _draws(salt: str, pieces: Iterable[Piece], choices: int) -> NDArray[np.uint32]:
    """A shorter piece is a prefix of a longer one with its key. Runs with different salts share no prefix."""
    streams = (hashlib.shake_128(f"{salt}:{key}".encode()).digest(4 * tokens) for key, tokens in pieces)
    return np.frombuffer(b"".join(streams), np.uint32) % np.uint32(choices)


class IdWriter:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        ids: Iterable[int] = PLAIN_IDS
        if tokenizer:
            ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.get_added_tokens_decoder()))
        self._ids = np.array(ids)

    def write(self, turn: TurnShape, salt: str, opening: bool) -> list[int]:
        if turn.text is not None and self._tokenizer:
            return self._tokenizer.encode(_salted(turn.text, salt, opening), add_special_tokens=opening).ids
        return self._ids[_draws(salt, turn.pieces, len(self._ids))].tolist()


class TextWriter:
    """Writes in units that the tokenizer reads back as one token each, whatever their neighbours."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._units = np.array(self._find_units(), dtype=object)
        self._lead = len(tokenizer.encode("a"))  # with whatever the server puts before a prompt

    def write(self, turn: TurnShape, salt: str, opening: bool) -> str:
        if turn.text is not None:
            return _salted(turn.text, salt, opening)
        units = self._units[_draws(salt, turn.pieces, len(self._units))]
        # Tokenizers differ on a space at the very start, so a prompt opens with a bare letter.
        return "a" + "".join(units[self._lead :]) if opening else "".join(units)

    def _length(self, text: str) -> int:
        return len(self._tokenizer.encode("a" + text)) - len(self._tokenizer.encode("a"))

    def _find_units(self) -> list[str]:
        vocabulary = sorted(self._tokenizer.get_vocab().items(), key=lambda entry: entry[1])
        found = (re.fullmatch(r"[\u0120\u2581]?([a-z][a-z0-9]+)", token) for token, _ in vocabulary)
        words = list(dict.fromkeys(f" {match[1]}" for match in found if match))[:MAX_WORDS]
        for candidates in (words, string.ascii_lowercase, string.digits):
            units = [unit for unit in candidates if self._length(unit * 2) == 2]
            if len(units) >= 8:
                sample = "".join(units[draw] for draw in _draws("", [Piece(0, 2000)], len(units)))
                if self._length(sample) == 2000:
                    return units
        raise UsageError("this tokenizer cannot make prompts of an exact length: use --prompt-format ids")


class WordWriter:
    """Text for a server whose tokenizer is unknown. Its lengths are close, and not exact."""

    def __init__(self) -> None:
        self._words = np.array([f" {word}" for word in COMMON_WORDS.split()], dtype=object)
        self.tokens_per_word = 1.0  # the warm-up measures it

    def write(self, turn: TurnShape, salt: str, opening: bool) -> str:
        pieces = (Piece(key, max(1, round(tokens / self.tokens_per_word))) for key, tokens in turn.pieces)
        return "".join(self._words[_draws(salt, pieces, len(self._words))])


def _salted(text: str, salt: str, opening: bool) -> str:
    return f"{salt} {text}" if opening else text

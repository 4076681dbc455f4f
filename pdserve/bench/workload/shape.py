"""A workload is conversations of turns. Prompts are described, not stored, so a long trace is small."""

from dataclasses import dataclass
from typing import NamedTuple


class Piece(NamedTuple):
    """A run of tokens. Of two pieces with the same key, the shorter is a prefix of the longer."""

    key: int
    tokens: int


@dataclass(frozen=True, slots=True)
class TurnShape:
    """One request. Its prompt is the conversation so far, replies included, and then `pieces`."""

    pieces: tuple[Piece, ...]
    output_len: int
    think: float = 0.0  # seconds from the end of the previous reply
    text: str | None = None  # real words to send in place of made-up ones
    not_before: float = 0.0  # seconds from the start of its conversation

    @property
    def new_tokens(self) -> int:
        return sum(piece.tokens for piece in self.pieces)


@dataclass(frozen=True, slots=True)
class ConversationShape:
    turns: tuple[TurnShape, ...]
    at: float = 0.0  # when its first turn is due, in seconds from the start

    @property
    def total_tokens(self) -> int:
        return sum(turn.new_tokens + turn.output_len for turn in self.turns)


@dataclass(frozen=True)
class Schedule:
    """One run's traffic. With `concurrency`, a conversation is due when an earlier one ends."""

    conversations: tuple[ConversationShape, ...]
    rate: float | None = None
    concurrency: int | None = None

    @property
    def requests(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

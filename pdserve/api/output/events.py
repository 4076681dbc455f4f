"""What a sample of a conversation says, as typed events. Each protocol encodes these.

No event has empty text. A call's arguments follow its start directly, and together are JSON unless the call
was cut short or malformed.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, Protocol

from msgspec import Struct, structs


class TextDelta(Struct, gc=False):
    text: str


class ReasoningDelta(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    name: str
    index: int = 0  # a format's parser leaves this and the id unset
    id: str = ""


class ArgumentsDelta(Struct, gc=False):
    text: str
    index: int = 0


class ReplyEnd(Struct, gc=False):
    reason: Literal["stop", "length", "tool_calls", "abort"]
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int  # of `prompt_tokens`
    completion_tokens: int
    reasoning_tokens: int  # of `completion_tokens`, with the tags


Piece = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta
ReplyEvent = Piece | ReplyEnd


class CallParser(Protocol):
    def feed(self, text: str, last: bool) -> list[Piece]:
        """What `text` adds to the answer. What is not a call of an offered tool comes back as text."""


class ReasoningSplitter(Protocol):
    inside: bool  # the text so far ends in reasoning

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds. Calls are part of the answer."""


def merged(events: Iterable[ReplyEvent]) -> list[ReplyEvent]:
    """The events with neighbouring deltas of one kind joined."""
    joined: list[ReplyEvent] = []
    for _, group in groupby(events, type):
        run = list(group)
        texts = [each.text for each in run if not isinstance(each, CallStart | ReplyEnd)]
        joined += [structs.replace(run[0], text="".join(texts))] if texts else run
    return joined

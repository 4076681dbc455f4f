"""ShareGPT files: real conversations, whose recorded replies give the output lengths."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from pdserve.bench.workload.files import json_objects, read_text
from pdserve.bench.workload.shape import ConversationShape, Piece, TurnShape
from pdserve.common.errors import UsageError

USERS = ("human", "user")
ASSISTANTS = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")


def read_sharegpt(path: str, tokenizer: Tokenizer, turns: int, seed: int) -> Iterator[ConversationShape]:
    """Conversations in a seeded order, tokenised only as they are taken."""
    dialogues = [_exchanges(place, item)[:turns] for place, item in json_objects(path, read_text(path))]
    dialogues = [exchanges for exchanges in dialogues if exchanges]
    if not dialogues:
        raise UsageError(f"{path} has no question with an answer: give a ShareGPT file")
    random.Random(seed).shuffle(dialogues)
    keys = itertools.count()

    def length(text: str) -> int:
        return max(1, len(tokenizer.encode(text, add_special_tokens=False)))

    for exchanges in dialogues:
        taken = (
            TurnShape((Piece(next(keys), length(ask)),), length(reply), text=ask) for ask, reply in exchanges
        )
        yield ConversationShape(tuple(taken))


def _exchanges(place: str, item: dict[str, Any]) -> list[tuple[str, str]]:
    """Pairs of a user's words and the answer. Published files start and end on either side."""
    messages = next((item[key] for key in ("conversations", "conversation", "messages") if key in item), None)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise UsageError(f'{place} has no list of "conversations": give a ShareGPT file')
    exchanges, asked = [], []
    for message in messages:
        speaker = str(message.get("from", message.get("role"))).strip().casefold()
        text = message.get("value", message.get("content"))
        if not isinstance(text, str) or not text.strip():
            continue
        text = text.encode(errors="replace").decode()  # scraped text contains halves of surrogate pairs
        if speaker in USERS or speaker == "system":
            asked.append(text)
        elif speaker in ASSISTANTS and asked:
            exchanges.append(("\n".join(asked), text))
            asked = []
    return exchanges

"""Turns a request's grammar into llguidance's. The API checks with this what the engine later runs."""

import threading
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from pdserve.common.card import ModelCard
from pdserve.common.request import Grammar

MAX_GRAMMAR_CHARS = 256 << 10


def _translate(grammar: Grammar) -> str:
    if len(grammar.text) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(grammar.text)} characters, and the limit is {MAX_GRAMMAR_CHARS}")
    if grammar.kind != "json_schema":
        return grammar_from(grammar.kind, grammar.text)
    # Given free whitespace, a model that is unsure what to write fills its whole reply with it.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return LLMatcher.grammar_from_json_schema(grammar.text, defaults=layout)


class GrammarCompiler:
    """Thread-safe. The first use indexes the vocabulary, so models that never see a grammar pay nothing."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, grammar: Grammar) -> LLMatcher:
        """A matcher at the grammar's start. Raises ValueError with a message for the client."""
        tokenizer = self._indexed_vocabulary()
        try:
            matcher = LLMatcher(tokenizer, _translate(grammar), log_level=0)
            matcher.compute_bitmask()  # a grammar that matches nothing fails only here
            if matcher.is_error():
                raise ValueError(matcher.get_error().partition("<state>")[0].strip())
        except ValueError as error:
            raise ValueError(f"The {grammar.kind} grammar is not usable: {str(error)[:500]}") from None
        return matcher

    def _indexed_vocabulary(self) -> LLTokenizer:
        card = self._card
        if card.tokenizer_json is None or not card.eos_token_ids:
            raise ValueError("Structured output needs a model with a tokenizer and an end-of-sequence token.")
        with self._lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(
                        card.tokenizer_json, n_vocab=card.vocab_size, eos_token=card.eos_token_ids
                    )
                except ValueError as error:
                    raise ValueError(
                        f"Structured output cannot use this model's tokenizer: {error}"
                    ) from None
            return self._tokenizer

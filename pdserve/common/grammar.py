"""Turns a request's grammar into llguidance's. The API checks with this what the engine later runs."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from pdserve.common.card import ModelCard
from pdserve.common.request import Grammar

MAX_GRAMMAR_CHARS = 128 << 10
# llguidance recurses along references, and a chain of a few thousand overflows an ordinary stack and kills
# the process. This fits the longest chain within the limit above; only the part in use takes memory.
COMPILER_STACK_BYTES = 512 << 20
# Given free whitespace, a model that is unsure what to write fills its whole reply with it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def require_tokenizer(card: ModelCard) -> str:
    if card.tokenizer_json is None or not card.eos_token_ids:
        raise ValueError("Structured output needs a model with a tokenizer and an end-of-sequence token.")
    return card.tokenizer_json


def index_vocabulary(card: ModelCard) -> LLTokenizer:
    """Takes about a second, during which no other thread runs. Raises ValueError."""
    tokenizer_json = require_tokenizer(card)
    # A borrowed tokenizer may lack the model's end-of-sequence ids. llguidance then picks its own.
    for eos in (card.eos_token_ids, None):
        try:
            return LLTokenizer(tokenizer_json, n_vocab=card.vocab_size, eos_token=eos)
        except ValueError as error:
            problem = str(error)
    raise ValueError(f"Structured output cannot use this model's tokenizer: {problem}")


def unusable(grammar: Grammar, problem: str) -> ValueError:
    return ValueError(f"The {grammar.kind} grammar is not usable: {problem[:500]}")


def check_length(grammar: Grammar) -> None:
    if len(grammar.text) > MAX_GRAMMAR_CHARS:
        raise unusable(
            grammar, f"it has {len(grammar.text)} characters, and the limit is {MAX_GRAMMAR_CHARS}"
        )


class GrammarCompiler:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> LLMatcher:
        """A matcher at the grammar's start. Thread-safe. Raises ValueError with a message for the client."""
        check_length(grammar)
        with ThreadPoolExecutor(1, "grammar") as pool:
            with self._lock:
                usual = threading.stack_size(COMPILER_STACK_BYTES)
                try:
                    matcher = pool.submit(self._matcher, grammar)
                finally:
                    threading.stack_size(usual)
            try:
                return matcher.result()
            except (ValueError, RecursionError) as error:
                raise unusable(grammar, str(error)) from None

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, _as_lark(grammar), log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        if not matcher.is_error():
            return matcher
        # The position and the quoted line are of the translation, which the client never saw.
        problem = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*|<non-verbose>", "", matcher.get_error(), flags=re.S)
        raise ValueError("no text matches it" if problem.startswith("NoExtension") else problem.strip())


def as_lark_expression(grammar: Grammar) -> str:
    """The grammar as the body of a rule in a larger Lark grammar. Raises ValueError."""
    check_length(grammar)
    try:
        lark = _translated(grammar)
    except Exception as error:  # the GBNF converter raises plain exceptions
        raise unusable(grammar, str(error)) from None
    return lark.removeprefix("start: ") if grammar.kind == "json_schema" else f"%lark {{\n{lark}\n}}"


def _translated(grammar: Grammar) -> str:
    if grammar.kind == "json_schema":
        wrapped = json.loads(LLMatcher.grammar_from_json_schema(grammar.text, defaults=JSON_LAYOUT))
        lark = "start: %json " + json.dumps(wrapped["grammars"][0]["json_schema"])
    elif grammar.kind == "regex":
        lark = json.loads(LLMatcher.grammar_from_regex(grammar.text))["grammars"][0]["lark_grammar"]
    else:
        lark = grammar_from("ebnf", grammar.text)
    return lark


def _as_lark(grammar: Grammar) -> str:
    # Forcing works out all the text that must come next, at every step: seconds for `(a{1000}){1000}`.
    return f'{_translated(grammar)}\n%llguidance {{"no_forcing": true}}\n'

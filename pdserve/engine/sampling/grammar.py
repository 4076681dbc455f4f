"""Token masks for structured output.

A matcher's state is a function of the grammar and the tokens generated so far. Nothing about it is
transferred: after a hand-off, a preemption or a failover the worker replays the tokens.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from pdserve.common.card import ModelCard
from pdserve.common.grammar import GrammarCompiler, index_vocabulary
from pdserve.common.request import Grammar

CACHED_GRAMMARS = 512
MASK_THREADS = 4
PARALLEL_FROM = 8  # fewer masks than this cost less than waking the threads


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, state: LLMatcher, eos_token_ids: frozenset[int]) -> None:
        self.state = state
        self._eos_token_ids = eos_token_ids
        self._ended = False

    def advance(self, token: int) -> None:
        """Take a generated token. Tokens after the end are ignored: steps are launched ahead."""
        if not self.is_open:
            return
        if token in self._eos_token_ids and self.state.is_accepting():
            self._ended = True
        else:
            self.state.consume_token(token)

    @property
    def is_open(self) -> bool:
        """Whether anything but end-of-sequence can follow."""
        return not self._ended and not self.state.is_stopped()

    @property
    def error(self) -> str | None:
        """Why the grammar cannot go on, after `advance` or `masks`. The request must then fail."""
        if not self.state.is_error():
            return None
        return f"The grammar failed: {self.state.get_error().partition(chr(10))[0]}"


class Grammars:
    def __init__(self, card: ModelCard) -> None:
        self._eos_token_ids = frozenset(card.eos_token_ids)
        self._lock = threading.Lock()
        self._compiled: OrderedDict[Grammar, LLMatcher] = OrderedDict()
        self._executor: LLExecutor | None = None
        self._vocab_size = card.vocab_size
        self._only_eos = self._mask_of(card.eos_token_ids)
        # Ending is decided here: llguidance may know other ids for it, or take ours for text.
        self._all_but_eos = ~self._only_eos
        # Indexing stops every thread, so it happens before serving. `compile` reports a failure.
        self._compiler: GrammarCompiler | str
        try:
            vocabulary = index_vocabulary(card)
        except ValueError as error:
            self._compiler = str(error)
        else:
            self._compiler = GrammarCompiler(vocabulary)
            self._all_but_eos &= ~self._mask_of(vocabulary.eos_tokens)

    def compile(self, grammar: Grammar) -> None:
        """Make `start` cheap. Thread-safe, and slow: call it off the engine's thread. Raises ValueError."""
        self._at_start(grammar)

    def is_compiled(self, grammar: Grammar) -> bool:
        return grammar in self._compiled

    def start(self, grammar: Grammar, generated: Sequence[int]) -> Matcher:
        """A matcher that has seen `generated`."""
        matcher = Matcher(self._at_start(grammar), self._eos_token_ids)
        for token in generated:
            matcher.advance(token)
        return matcher

    def masks(self, matchers: Sequence[Matcher]) -> NDArray[np.int32]:
        """A row for each matcher, with bit `t % 32` of word `t // 32` set where token t may come next.

        No row is empty: a matcher that has ended or failed allows end-of-sequence.
        """
        masks = np.empty((len(matchers), len(self._only_eos)), np.int32)
        rows = [(matcher.state, row) for row, matcher in enumerate(matchers) if matcher.is_open]
        if len(rows) >= PARALLEL_FROM:
            self._executor = self._executor or LLExecutor(MASK_THREADS)
            fill_next_token_bitmask_par(self._executor, rows, masks)
        else:
            for state, row in rows:
                fill_next_token_bitmask(state, masks, row)
        masks &= self._all_but_eos
        for row, matcher in enumerate(matchers):
            if not matcher.is_open:
                masks[row] = self._only_eos
            elif matcher.state.is_accepting():
                masks[row] |= self._only_eos
        return masks

    def _mask_of(self, tokens: Sequence[int]) -> NDArray[np.int32]:
        mask = np.zeros((self._vocab_size + 31) // 32, np.uint32)
        for token in tokens:
            if token < self._vocab_size:
                mask[token // 32] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)

    def _at_start(self, grammar: Grammar) -> LLMatcher:
        with self._lock:
            if (compiled := self._compiled.get(grammar)) is not None:
                self._compiled.move_to_end(grammar)
                return compiled.deep_copy()
        if isinstance(self._compiler, str):
            raise ValueError(self._compiler)
        compiled = self._compiler.compile(grammar)
        with self._lock:
            self._compiled[grammar] = compiled
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
            return compiled.deep_copy()

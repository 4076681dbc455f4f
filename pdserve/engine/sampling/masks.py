"""Computes each constrained request's token masks, so that a slow grammar delays only its own request.

A mask normally takes microseconds. The launching thread computes it while the device runs the step's
forward pass, which costs nothing. While its grammar is new, or its masks are slow, a request
has them computed on a background thread instead, and is left out of steps until its next mask is ready.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from pdserve.common.request import Grammar
from pdserve.engine.sampling.grammar import PARALLEL_FROM, Grammars, Matcher
from pdserve.engine.scheduling.sequence import Sequence

# The time budget for one step's masks is STEP_SECONDS, plus MASK_SECONDS for each mask.
STEP_SECONDS, MASK_SECONDS = 0.002, 0.00025
SMOOTHING = 0.25  # the weight in a request's EMA of mask time: grammars have a slow mask now and then
BACKGROUND_THREADS = 2  # for each grammar, so that one slow grammar cannot keep another waiting
BACKGROUND_NICENESS = 10  # on a CPU worker these threads share the model's cores

Masks = NDArray[np.int32]


def _lower_priority() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), BACKGROUND_NICENESS)


class _GrammarUse:
    """What the requests with one grammar share."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(BACKGROUND_THREADS, "mask", _lower_priority)
        self.is_fast = False  # for the request that was timed last


class _Request:
    """One sequence's matcher. Only one thread uses it at a time: each mask needs the token before it."""

    def __init__(self, seq: Sequence, grammar: Grammar, grammars: Grammars, use: _GrammarUse) -> None:
        self.seq, self._grammar, self._grammars, self.use = seq, grammar, grammars, use
        self._generated = seq.tokens[seq.request.prompt_length :]
        self.length = len(seq.tokens)  # the next mask is for the token after this many
        self.unread: tuple[Callable[[], list[int]], int] | None = None  # its last step's tokens, and its row
        self.background: Future[Masks] | None = None
        self.seconds = 0.0  # the average for a mask
        # Replaying a long reply after a failover is slow under any grammar.
        self.is_fast = len(self._generated) <= 1 and use.is_fast and grammars.is_compiled(self._grammar)
        self.matcher: Matcher | None = None

    def catch_up(self) -> Matcher:
        self.matcher = self.matcher or self._grammars.start(self._grammar, self._generated)
        if self.unread:
            (wait, row), self.unread = self.unread, None
            self.matcher.advance(wait()[row])
        return self.matcher

    def timed_mask(self, limit: float) -> Masks:
        matcher = self.catch_up()
        began = time.thread_time()
        mask = self._grammars.masks([matcher])
        self.seconds += SMOOTHING * (time.thread_time() - began - self.seconds)
        self.is_fast = self.use.is_fast = self.seconds < limit
        return mask


class TokenMasks:
    def __init__(self, grammars: Grammars) -> None:
        self.on_ready: Callable[[], None] = lambda: None  # called on a background thread
        self._grammars = grammars
        self._by_slot: dict[int, _Request] = {}
        self._uses = WeakValueDictionary[Grammar, _GrammarUse]()
        self._limit = STEP_SECONDS + MASK_SECONDS  # the budget for one mask, from the last step's count
        self._was_slow = False  # the last step's masks, taken together

    def is_ready(self, seq: Sequence) -> bool:
        """For the scheduler: whether `seq` may be in the next step."""
        request = self._by_slot.get(seq.slot)
        if not request or request.seq is not seq or (not seq.in_flight and request.length != len(seq.tokens)):
            grammar = seq.request.sampling.grammar
            assert grammar
            use = self._uses.setdefault(grammar, _GrammarUse())
            request = self._by_slot[seq.slot] = _Request(seq, grammar, self._grammars, use)
        background = request.background
        if background and not background.done():
            return False
        if request.is_fast or seq.pending:  # a slow request waits for its last token to be read
            return request.is_fast
        if not background:
            request.background = request.use.threads.submit(request.timed_mask, self._limit)
            request.background.add_done_callback(lambda _: self.on_ready())
        return bool(background)

    def take(self, slots: list[int]) -> tuple[Masks, dict[int, str]]:
        """For the launching thread: the masks of these slots, and the error of each whose grammar failed."""
        requests = {slot: self._by_slot[slot] for slot in slots}
        masks = {each: each.background.result() for each in requests.values() if each.background}
        inline = [each for each in requests.values() if each not in masks]
        matchers = [each.catch_up() for each in inline]
        self._limit, began = STEP_SECONDS / len(slots) + MASK_SECONDS, time.perf_counter()
        if len(inline) >= PARALLEL_FROM and not self._was_slow:
            masks.update(zip(inline, self._grammars.masks(matchers)[:, None], strict=True))
            self._was_slow = time.perf_counter() - began > self._limit * len(inline)
        else:  # one at a time, which shows whose are slow
            masks.update((each, each.timed_mask(self._limit)) for each in inline)
            self._was_slow = False
        errors = {slot: error for slot, each in requests.items() if (error := each.catch_up().error)}
        return np.concatenate([masks[each] for each in requests.values()]), errors

    def sampled(self, slot_of_row: dict[int, int], wait: Callable[[], list[int]]) -> None:
        """For the launching thread: these rows have sampled, and `wait` returns the tokens of all rows."""
        wait = cache(wait)
        for row, slot in slot_of_row.items():
            request = self._by_slot[slot]
            request.unread, request.background = (wait, row), None
            request.length += 1

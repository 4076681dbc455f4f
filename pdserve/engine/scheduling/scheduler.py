"""Decides what each step computes. It has no phases, no tensors and no clock.

A sequence has known tokens and computed tokens, and a step closes the gaps: a gap of one is a decode,
a longer one is cut into chunks. Prefix hits, received KV and resuming after preemption only change
where the gap starts. `plan` may run before the previous step's `apply`; a sequence keeps its pages
and slot until every step launched for it has landed.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pdserve.cache.manager import PrefixCache
from pdserve.cache.pool import PagePool
from pdserve.common.messages import Counters
from pdserve.engine.scheduling.sequence import Rank, Sequence, State
from pdserve.engine.step import UNREAD, SlotStart, Step, StepChunk, StepResult

NONFINITE = (
    "The model produced logits that are not finite (NaN or infinity). Its weights may be damaged, "
    "or overflow in this --dtype."
)


@dataclass(frozen=True)
class SchedulerConfig:
    total_pages: int
    page_size: int
    chunk_tokens: int  # the budget for gaps longer than one; decodes always run
    max_running: int
    reserved_tokens: int = 0
    prefix_cache: bool = True
    hash_seed: bytes = b""
    share_tails: bool = True  # samples of one prompt may copy its last, partial page
    graph_sizes: tuple[int, ...] = ()  # a step with chunks is padded to one of these, if any is large enough


def _rank(seq: Sequence) -> Rank:
    return seq.rank


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        # Asked of a sequence with a grammar, which sits out the steps until its next token mask is ready.
        self.has_mask: Callable[[Sequence], bool] = lambda seq: True
        self.pool = PagePool(config.total_pages)
        self.counters = Counters()
        self.waiting: list[Sequence] = []  # both are in order of rank
        self.running: list[Sequence] = []  # every sequence that holds pages and is not leaving
        self.prefix = PrefixCache(
            self.pool, config.page_size, config.hash_seed, config.prefix_cache, config.share_tails
        )
        self._free_slots = list(range(config.max_running - 1, -1, -1))
        self._arrivals = itertools.count()
        self._launched: deque[tuple[Step, list[Sequence]]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._launched)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._launched)

    def chunk_ends(self, age: int) -> list[tuple[Sequence, int]]:
        """Whose chunks a step in flight has, and where each ends. The oldest step is 0, the newest -1."""
        step, rows = self._launched[age]
        owners = rows[len(step.decode_slots) :]
        return [(seq, c.position + len(c.tokens)) for seq, c in zip(owners, step.chunks, strict=True)]

    def add(self, seq: Sequence) -> None:
        is_new = len(seq.tokens) == seq.prompt_length  # a reply that has begun elsewhere goes first
        seq.rank = (is_new, -seq.sampling.priority, seq.due, next(self._arrivals))
        bisect.insort(self.waiting, seq, key=_rank)

    def promote(self, seq: Sequence) -> None:
        """It has waited long enough: no new sequence goes before it, whatever its priority."""
        seq.rank = (False, 0, *seq.rank[2:])
        self.waiting.sort(key=_rank)
        self.running.sort(key=_rank)

    def remove(self, seq: Sequence) -> None:
        """End a sequence in any state. Safe to call twice."""
        if seq.state is State.WAITING and seq in self.waiting:
            self.waiting.remove(seq)
        self._leave(seq, State.ENDED)

    def receive(self, seq: Sequence, tokens: list[int]) -> None:
        """A peer's KV has been committed, along with the tokens that it generated."""
        seq.computed = seq.planned = seq.import_length
        seq.import_length = 0
        seq.state = State.RUNNING
        for token in tokens:
            seq.append(token)
        self.prefix.publish(seq)
        if seq.finish:
            self.remove(seq)

    def admit(self, now: float) -> None:
        """Give waiting sequences, in order, a slot and pages for all of their known tokens."""
        if not self.waiting or not self._free_slots:
            return
        ours = [seq for seq in self.running if not seq.import_length]
        prefilling = [s for s in ours if s.computed < s.prompt_length]
        uncounted = [seq for seq in reversed(ours) if len(seq.tokens) - seq.planned > 1]
        backlog, growth = 0, None
        for seq in list(self.waiting):
            if not self._free_slots:
                break
            while uncounted and uncounted[-1].rank < seq.rank:
                ahead = uncounted.pop()
                backlog += len(ahead.tokens) - ahead.planned
            # Pages are taken only for work that the next step can start.
            if backlog >= self.config.chunk_tokens and not seq.import_length:
                continue
            shared = self.prefix.match(seq)
            if self.prefix.is_coming(seq, len(shared), prefilling):
                continue
            if growth is None:
                growth = sum(self._growth(other, len(other.pages)) for other in self.running)
            needed = self._pages_for(seq.import_length or len(seq.tokens))
            growth += self._growth(seq, needed)
            pages = self.pool.take(shared, needed - len(shared), spare=growth if self.running else 0)
            if pages is None:
                break
            self._start(seq, pages, len(shared), now)
            if not seq.import_length:
                prefilling.append(seq)
                backlog += len(seq.tokens) - seq.planned

    def plan(self, budget: int | None = None) -> Step | None:
        """The next step, with at most `budget` tokens in chunks; or None if no sequence can advance."""
        step, page_size = Step(), self.config.page_size
        budget = self.config.chunk_tokens if budget is None else budget
        decodes: list[Sequence] = []
        chunked: list[Sequence] = []
        for seq in list(self.running):
            position = seq.planned
            if seq.state is not State.RUNNING or position >= seq.kv_limit:
                continue
            if seq.sampling.grammar and not self.has_mask(seq):
                continue
            if position == len(seq.pages) * page_size and not self._grow(seq):
                continue
            gap = len(seq.tokens) + seq.pending - position
            if gap > 1 and (not budget or self._would_delay(step, gap, budget)):
                continue
            if seq.installed < len(seq.pages):
                self._install(seq, step)
            seq.in_flight += 1
            if gap == 1:
                step.decode_slots.append(seq.slot)
                step.decode_positions.append(position)
                step.decode_tokens.append(UNREAD if seq.pending else seq.tokens[position])
                seq.planned += 1
                seq.pending += 1
                decodes.append(seq)
            else:
                step.chunks.append(self._cut(seq, min(gap, budget)))
                budget -= seq.planned - position
                chunked.append(seq)
        if not decodes and not chunked:
            return None
        self._extend(step, decodes)
        self._launched.append((step, decodes + chunked))
        return step

    def apply(self, result: StepResult) -> list[Sequence]:
        """Land the oldest launched step. Returns the sequences that gained a token or failed."""
        step, rows = self._launched.popleft()
        tokens = iter(result.tokens)
        advanced: list[Sequence] = []
        self.counters.steps += 1
        for seq, position in zip(rows, step.decode_positions, strict=False):
            if position < seq.prompt_length:
                self.counters.prompt_tokens_computed += 1
            self._land(seq, position + 1, next(tokens), result, advanced)
        for seq, chunk in zip(rows[len(step.decode_slots) :], step.chunks, strict=True):
            self.counters.prompt_tokens_computed += len(chunk.tokens)
            if chunk.score_targets:
                seq.prompt_logprobs += result.prompt_logprobs[chunk.slot]
            token = next(tokens) if chunk.samples else None
            self._land(seq, chunk.position + len(chunk.tokens), token, result, advanced)
        return advanced

    def _extend(self, step: Step, decodes: list[Sequence]) -> None:
        """Where speculation adds its drafts to a planned step. It may take pages."""

    def _land(
        self, seq: Sequence, computed: int, token: int | None, result: StepResult, advanced: list[Sequence]
    ) -> None:
        seq.in_flight -= 1
        if seq.borrowed:  # it has been copied, and `seq` may need the room
            self.pool.release(seq.borrowed)
        if seq.state is not State.ENDED and seq.slot in result.nonfinite:
            # It ends before `computed` moves, so this step's KV is never cached or handed off.
            seq.finish, seq.error = "failed", NONFINITE
            self.counters.nonfinite_logits += 1
            advanced.append(seq)
            self._leave(seq, State.ENDED)
        elif seq.state is not State.ENDED:
            seq.computed = computed
            if token is not None:
                self.counters.tokens_generated += 1
                seq.pending -= 1
                seq.append(token)
                advanced.append(seq)
                if seq.sampling.logprobs is not None:
                    seq.logprobs.append(result.logprobs[seq.slot])
                if seq.slot in result.errors:
                    seq.finish, seq.error = "error", result.errors[seq.slot]
            if computed // self.config.page_size > seq.published or computed == seq.prompt_length:
                self.prefix.publish(seq)
            # A reply that ends just where it is handed off still goes: the receiver may owe it to a client.
            handed_off = computed == seq.export_at and seq.state is State.RUNNING and not seq.error
            if seq.finish and not handed_off:
                self.remove(seq)
        if seq.state is not State.RUNNING:
            self._settle(seq)

    def _start(self, seq: Sequence, pages: list[int], shared: int, now: float) -> None:
        self.waiting.remove(seq)
        bisect.insort(self.running, seq, key=_rank)
        seq.state = State.RECEIVING if seq.import_length else State.RUNNING
        seq.slot, seq.pages, seq.published, seq.installed = self._free_slots.pop(), pages, shared, 0
        seq.borrowed = self.pool.take(self.prefix.match_tail(seq, shared), 0) or []
        if loading := self.prefix.load(seq, partial(self._loaded, seq)):
            seq.state = State.RECEIVING
        known = (shared + loading) * self.config.page_size
        seq.planned = seq.computed = seq.prompt_length - 1 if seq.borrowed else known
        if seq.admitted_at is None:
            seq.admitted_at, seq.cached_tokens = now, min(seq.computed, seq.prompt_length)
            if not seq.import_length:
                self.counters.prompt_tokens_cached += seq.cached_tokens

    def _loaded(self, seq: Sequence) -> None:
        if seq.state is State.RECEIVING:
            seq.state = State.RUNNING
            self.prefix.publish(seq)

    def _install(self, seq: Sequence, step: Step) -> None:
        if not seq.installed:
            step.starts.append(SlotStart(seq.slot, seq.sampling, seq.tokens.copy(), seq.prompt_length))
            step.page_copies += [(page, seq.pages[-1]) for page in seq.borrowed]
        step.page_updates += [(seq.slot, i, seq.pages[i]) for i in range(seq.installed, len(seq.pages))]
        seq.installed = len(seq.pages)

    def _cut(self, seq: Sequence, length: int) -> StepChunk:
        start, end = seq.planned, seq.planned + length
        samples = end == len(seq.tokens)
        seq.planned = end
        seq.pending += samples
        first = max(seq.score_from or seq.prompt_length, start + 1)
        targets = seq.tokens[first : min(end + 1, seq.prompt_length)]
        return StepChunk(seq.slot, start, seq.tokens[start:end], samples, first, targets)

    def _would_delay(self, step: Step, gap: int, budget: int) -> bool:
        """A short prompt's first token must not wait for a chunk of a long one many times its size."""
        if gap <= budget or not step.chunks or 4 * budget <= 3 * self.config.chunk_tokens:
            return False
        return any(start.slot == step.chunks[0].slot for start in step.starts)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.config.page_size)

    def _growth(self, seq: Sequence, held: int) -> int:
        horizon = min(seq.kv_limit, len(seq.tokens) + self.config.reserved_tokens)
        return max(0, self._pages_for(horizon) - held)

    def _grow(self, seq: Sequence) -> bool:
        """Add a page, preempting later sequences for it. Failing that, `seq` sits this step out."""
        while (pages := self.pool.take((), 1)) is None:
            leaving = self.config.max_running - len(self._free_slots) - len(self.running)
            later = itertools.takewhile(lambda other: other is not seq, reversed(self.running))
            victim = next((o for o in later if o.state is State.RUNNING and o.planned < o.kv_limit), None)
            if leaving or victim is None:
                return False
            self.counters.preemptions += 1
            self._leave(victim, State.PREEMPTED)
        seq.pages += pages
        return True

    def _leave(self, seq: Sequence, state: State) -> None:
        if seq.state in (State.RUNNING, State.RECEIVING):
            self.running.remove(seq)
        seq.state = state
        self._settle(seq)

    def _settle(self, seq: Sequence) -> None:
        """The one place where a sequence gives back what it holds."""
        if seq.in_flight or seq.slot < 0:
            return
        self.pool.release(seq.borrowed)
        self.pool.release(seq.pages)
        self.prefix.release(seq)
        self._free_slots.append(seq.slot)
        seq.slot = -1
        if seq.state is State.PREEMPTED:
            seq.state, seq.computed, seq.planned = State.WAITING, 0, 0
            bisect.insort(self.waiting, seq, key=_rank)

"""Decides what each step computes. It has no separate prefill and decode phases, no tensors and no clock.

A step computes the KV of tokens that a sequence knows but has not computed: one such token is a decode, and
more are prefilled in chunks. Prefix hits, received KV and resuming after preemption only change where that
starts. `plan` may run before the previous step's `apply`, so a sequence keeps its pages
and slot until all of its steps in flight have completed.

A decode may also verify draft tokens. It is planned as if all will be accepted, which makes `planned` and
`pending` upper bounds until the step completes. `computed` only ever counts accepted tokens.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from pdserve.cache.manager import CacheConfig, KVCache
from pdserve.common.request import Logprob, PromptReport
from pdserve.common.stats import Counters
from pdserve.common.tenants import FairQueuing
from pdserve.engine.scheduling.adapter_places import AdapterPlaces
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.graph_fit import stay_in_graph, trim_to_graph
from pdserve.engine.scheduling.images import ImageLimits, ImagePlanner
from pdserve.engine.scheduling.sequence import Advance, QueueKey, Sequence, State
from pdserve.engine.step import (
    UNREAD,
    AdapterUse,
    SlotImages,
    SlotStart,
    StateUpdate,
    Step,
    StepChunk,
    StepResult,
)

NONFINITE = (
    "The model produced logits that are not finite (NaN or infinity). Its weights may be damaged, "
    "or overflow in this --dtype."
)

_order = attrgetter("order")


@dataclass(frozen=True)
class SchedulerConfig:
    cache: CacheConfig
    chunk_tokens: int  # the chunked-prefill budget of a step; decodes always run
    max_running: int
    reserved_tokens: int = 0  # room for each running sequence to grow, which admission leaves free
    graph_sizes: tuple[int, ...] = ()  # a step with chunks is padded to one of these, if any is large enough
    adapter_places: int = 0  # the adapters that running sequences may use at once
    stages: int = 1  # of a pipeline
    images: ImageLimits | None = None  # if the model takes images
    is_launch_bound: bool = False  # a step just too large for a graph takes longer to launch than to run


class PlannedStep(NamedTuple):
    step: Step
    decodes: list[Sequence]
    chunked: list[Sequence]


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        drafts: DraftPlanner | None = None,
        has_mask: Callable[[Sequence], bool] = lambda seq: True,
    ) -> None:
        """A sequence with a grammar is left out of steps until `has_mask` says that its mask is ready."""
        self.config, self.drafts = config, drafts
        self.counters = Counters()
        self.cache = KVCache(config.cache, self.counters, config.chunk_tokens)
        self.waiting: list[Sequence] = []  # both are sorted by `order`
        self.running: list[Sequence] = []  # every sequence that has pages and is not leaving
        self.in_flight: deque[PlannedStep] = deque()  # oldest first
        self.adapters = AdapterPlaces(config.adapter_places)
        self.images = ImagePlanner(config.images, config.cache, config.chunk_tokens, self.counters)
        self._has_mask = has_mask
        # Gets a waiting sequence, its reusable tokens, and whether the next step could start it.
        self.awaits_fetch: Callable[[Sequence, int, bool], bool] = lambda seq, limit, is_next: False
        self._free_slots = list(range(config.max_running - 1, -1, -1))
        self._arrivals, self._fair = itertools.count(), FairQueuing()

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self.in_flight)

    def add(self, seq: Sequence, incoming: int = 0) -> None:
        """Queue a sequence. With `incoming`, a peer sends the KV of that many tokens after admission."""
        request = seq.request
        turn = self._fair.take_turn(request.flow, self._horizon(seq))
        seq.order = QueueKey(
            not seq.generated, -request.sampling.priority, request.due, turn, next(self._arrivals)
        )
        seq.incoming, seq.owes_report = incoming, not incoming
        bisect.insort(self.waiting, seq, key=_order)

    def promote(self, seq: Sequence) -> None:
        """It has waited long enough: no new sequence goes before it, whatever its priority."""
        seq.order = seq.order._replace(is_new=False, negated_priority=0)
        self.waiting.sort(key=_order)
        self.running.sort(key=_order)

    def remove(self, seq: Sequence) -> None:
        """End a sequence in any state. Safe to call twice."""
        if seq.state is State.WAITING and seq in self.waiting:
            self.waiting.remove(seq)
        self._leave(seq, State.ENDED)

    def take_image_failures(self) -> list[Advance]:
        """End the sequences whose images cannot be computed."""
        failures = self.images.take_failures()
        for seq, _ in failures:
            seq.finish = "error"
            self.remove(seq)
        return [Advance(seq, [], error=problem) for seq, problem in failures]

    def pause(self, seq: Sequence) -> int:
        """Stop `seq` after one more token, for a hand-off. Returns how many tokens will then have KV."""
        seq.pause_at = seq.kv_limit = min(len(seq.tokens) + seq.pending, seq.kv_limit)
        return seq.pause_at

    def resume(self, seq: Sequence) -> None:
        seq.pause_at, seq.kv_limit = None, seq.request.kv_length
        if seq.finish:
            self.remove(seq)

    def receive(self, seq: Sequence, tokens: list[int], undrafted_from: int | None) -> None:
        """The incoming KV has arrived, with the tokens that the peer generated."""
        seq.computed = seq.planned = seq.incoming
        seq.incoming, seq.state = 0, State.RUNNING
        if undrafted_from is not None:
            self.cache.set_undrafted(seq.cache, min(undrafted_from, seq.computed))
        self._append(seq, tokens)
        self.cache.commit(seq.cache, seq.computed)
        if seq.finish:
            self.remove(seq)

    def admit(self) -> list[Sequence]:
        """Give waiting sequences, in order, a slot and their first pages. Returns those admitted."""
        admitted: list[Sequence] = []
        if not self.waiting or not self._free_slots:
            return admitted
        cache, ours = self.cache, [seq for seq in self.running if not seq.incoming]
        prefilling = [seq.cache for seq in ours if seq.computed < seq.request.prompt_length]
        uncounted = [seq for seq in reversed(ours) if len(seq.tokens) - seq.planned > 1]
        backlog, growth = 0, None  # tokens to compute ahead of `seq`, and pages kept for running sequences
        self.adapters.begin_pass()
        for seq in list(self.waiting):
            if not self._free_slots:
                break
            if not self.adapters.admits(seq.request.sampling.adapter):
                continue
            while uncounted and uncounted[-1].order < seq.order:
                ahead = uncounted.pop()
                backlog += len(ahead.tokens) - ahead.planned
            # Pages are taken only for work that the next step can start.
            is_next = backlog < self.config.chunk_tokens
            if not seq.incoming and self.awaits_fetch(seq, self._reusable(seq), is_next):
                continue
            if not seq.incoming and (self._awaits_images(seq) or not is_next):
                continue
            hit = cache.match(seq.cache, self._reusable(seq), seq.incoming)
            if cache.is_being_computed(seq.cache, hit, prefilling):
                continue
            if growth is None:
                growth = sum(cache.growth(other.cache, self._horizon(other)) for other in self.running)
            horizon, spare = self._horizon(seq), growth if self.running else None
            if not (allocation := cache.allocate(seq.cache, hit, horizon, spare, partial(self._loaded, seq))):
                break
            growth += cache.growth(seq.cache, horizon)
            self._start(seq, *allocation)
            admitted.append(seq)
            if not seq.incoming:
                prefilling.append(seq.cache)
                backlog += len(seq.tokens) - seq.planned
        return admitted

    def plan(self, budget: int | None = None) -> Step | None:
        """The next step, with at most `budget` tokens in chunks; or None if no sequence can advance."""
        budget = self._fit_budget(self.config.chunk_tokens if budget is None else budget)
        step, decodes, chunked = planned = PlannedStep(Step(), [], [])
        self.images.plan(step, self.running)
        for seq in list(self.running):
            position = seq.planned
            if not self._can_advance(seq):
                continue
            if self.config.stages > 1 and self._waits_for_pipeline(seq, len(decodes)):
                continue
            if position == seq.cache.capacity and not self._grow(seq):
                continue
            is_decode = seq.is_decode
            if not is_decode and (not budget or self._would_delay(step, seq.unplanned, budget)):
                continue
            length = 1 if is_decode else self._fit_chunk(seq, min(seq.unplanned, budget), step)
            if not length:
                continue
            if not seq.cache.is_installed:
                self._install(seq, step)
            seq.in_flight += 1
            if is_decode:
                step.decode_slots.append(seq.slot)
                step.decode_positions.append(position)
                step.decode_tokens.append(UNREAD if seq.pending else seq.tokens[position])
                seq.planned += 1
                seq.pending += 1
                decodes.append(seq)
            else:
                step.chunks.append(self._next_chunk(seq, length))
                budget = max(0, budget - length)
                chunked.append(seq)
        if not decodes and not chunked and not step.encodes:
            return None
        if self.drafts:
            self._add_drafts(self.drafts, step, decodes)
        if self.config.cache.state_pages:
            self._add_snapshots(planned)
        if not step.encodes:  # otherwise a drop since then could be of an image that this step encodes
            step.image_drops = self.images.take_drops()
        self.in_flight.append(planned)
        return step

    def apply(self, result: StepResult) -> list[Advance]:
        """Complete the oldest step in flight. Returns the sequences that gained tokens or failed."""
        step, decodes, chunked = self.in_flight.popleft()
        sampled, counters = iter(result.tokens), self.counters
        advances: list[Advance | None] = []
        counters.steps += 1
        self.images.complete(step, result)
        if self.drafts:
            self.drafts.complete(result, self.cache)
        counts = step.round.counts if step.round else itertools.repeat(0)
        for seq, position, drafts in zip(decodes, step.decode_positions, counts, strict=False):
            if position < seq.request.prompt_length:
                counters.prompt_tokens_computed += 1
            advances.append(self._complete(seq, len(seq.tokens), next(sampled), drafts, result))
        for seq, chunk in zip(chunked, step.chunks, strict=True):
            counters.prompt_tokens_computed += len(chunk.tokens)
            if chunk.score_targets:
                seq.prompt_logprobs += result.prompt_logprobs[chunk.slot]
            token = next(sampled) if chunk.samples else None
            advances.append(self._complete(seq, chunk.position + len(chunk.tokens), token, 0, result))
        return list(filter(None, advances))

    def fast_forward(self, steps: int, token: int) -> list[Advance]:
        """For the simulator: as if this many steps of the same decodes had run before those in flight."""
        decodes = self.in_flight[0].decodes
        for step, _, _ in self.in_flight:
            step.decode_positions = [position + steps for position in step.decode_positions]
        for seq in decodes:
            seq.tokens += [token] * steps
            seq.computed += steps
            seq.planned += steps
            self.cache.grow(seq.cache, seq.planned)
            self.cache.commit(seq.cache, seq.computed)
        self.counters.steps += steps
        self.counters.tokens_generated += steps * len(decodes)
        return [Advance(seq, [token] * steps) for seq in decodes]

    def _complete(
        self, seq: Sequence, computed: int, token: int | None, drafts: int, result: StepResult
    ) -> Advance | None:
        seq.in_flight -= 1
        advance = None
        if seq.state is State.ENDED:
            pass
        elif seq.slot in result.nonfinite:
            # It ends before `computed` moves, so this step's KV is never cached or handed off.
            seq.finish, advance = "failed", Advance(seq, [], error=NONFINITE)
            self.counters.nonfinite_logits += 1
            self.remove(seq)
        else:
            if token is not None:
                advance = self._take_tokens(seq, token, drafts, result)
                computed = len(seq.tokens) - 1
            seq.computed = computed
            self.cache.commit(seq.cache, computed)
            # A reply that ends at its hand-off is still handed off: the receiver may be serving the client.
            if seq.finish and (
                computed != seq.pause_at or seq.state is not State.RUNNING or seq.finish == "error"
            ):
                self.remove(seq)
        if seq.state is not State.RUNNING:
            self._free(seq)
        return advance

    def _take_tokens(self, seq: Sequence, token: int, drafts: int, result: StepResult) -> Advance:
        """Add a step's tokens to `seq`: any drafts that were accepted, and then `token`."""
        sampling, tokens = seq.request.sampling, [token]
        logprobs: list[Logprob] = []
        if drafts:
            accepted = result.accepted[seq.slot]
            tokens, logprobs = accepted.tokens + tokens, accepted.logprobs
            seq.planned -= drafts - len(accepted.tokens)
            self.cache.truncate(seq.cache, seq.planned)
        seq.pending -= 1 + drafts
        advance = Advance(seq, self._append(seq, tokens))
        kept = len(advance.tokens)
        self.counters.tokens_generated += 0 if sampling.pooling else kept
        if drafts:
            self.counters.count_round(drafts, kept - 1)
        if sampling.logprobs is not None:
            advance.logprobs = [*logprobs, result.logprobs[seq.slot]][:kept]
        if seq.slot in result.errors:
            seq.finish, advance.error = "error", result.errors[seq.slot]
        elif seq.owes_report:
            scored = None if seq.score_from is None else seq.prompt_logprobs
            advance.report = PromptReport(seq.cached_tokens or 0, scored, result.pooled.get(seq.slot, b""))
            seq.owes_report = False
        return advance

    def _append(self, seq: Sequence, tokens: list[int]) -> list[int]:
        """Returns those of `tokens` that were added: any after a stop token are dropped."""
        request = seq.request
        if not request.sampling.stop_token_ids.isdisjoint(tokens):
            last = next(at for at, token in enumerate(tokens) if token in request.sampling.stop_token_ids)
            seq.tokens += tokens[: last + 1]
            seq.finish = "stop"
            return tokens[: last + 1]
        seq.tokens += tokens
        if len(seq.tokens) - request.prompt_length >= request.sampling.max_tokens:
            seq.finish = "length"
        return tokens

    def _add_drafts(self, planner: DraftPlanner, step: Step, decodes: list[Sequence]) -> None:
        def reserve(seq: Sequence, count: int) -> int:
            # Drafts never take a page that another sequence's decode may need.
            self.cache.grow(seq.cache, seq.planned + count, spare=len(self.running) - 1)
            return min(count, seq.cache.capacity - seq.planned)

        step.round = planner.plan(decodes, bool(step.chunks), reserve, bool(step.encodes))
        for seq, count in zip(decodes, step.round.counts if step.round else (), strict=False):
            seq.planned += count
            seq.pending += count
            self._install(seq, step)

    def _add_snapshots(self, planned: PlannedStep) -> None:
        (step, decodes, chunked), cache, spare = planned, self.cache, len(self.running)
        for seq, start in zip(decodes, step.decode_positions, strict=True):
            if snapshot := cache.snapshot_in_decode(seq.cache, start, seq.planned, spare):
                step.state_updates.append(StateUpdate(seq.slot, *snapshot))
        for seq, chunk in zip(chunked, step.chunks, strict=True):
            if snapshot := cache.snapshot_in_chunk(seq.cache, chunk.position, seq.planned, spare):
                step.state_updates.append(StateUpdate(seq.slot, *snapshot))

    def _reusable(self, seq: Sequence) -> int:
        """The most tokens that may come from the prefix cache."""
        if seq.incoming:
            return min(len(seq.tokens), seq.incoming)
        if seq.request.sampling.skips_prefix_cache:
            return 0
        # The token before each wanted prediction has to run, to give its logits.
        return min(len(seq.tokens), seq.score_from or len(seq.tokens)) - 1

    def _awaits_images(self, seq: Sequence) -> bool:
        def cached() -> int:
            return self.cache.match(seq.cache, self._reusable(seq), 0).pages * self.config.cache.page_size

        return bool(seq.request.sampling.images) and not self.images.prepare(seq, cached)

    def _horizon(self, seq: Sequence) -> int:
        """The length up to which admission leaves it room to grow."""
        return min(seq.kv_limit, len(seq.tokens) + self.config.reserved_tokens)

    def _start(self, seq: Sequence, cached: int, is_loading: bool) -> None:
        self.waiting.remove(seq)
        self._fair.serve(seq.order.turn, is_last=not self.waiting)
        bisect.insort(self.running, seq, key=_order)
        seq.state = State.RECEIVING if seq.incoming or is_loading else State.RUNNING
        seq.slot, seq.planned, seq.computed = self._free_slots.pop(), cached, cached
        seq.is_new_in_slot = True
        self.adapters.take(seq.request.sampling.adapter)
        if seq.cached_tokens is None:
            seq.cached_tokens = min(cached, seq.request.prompt_length)
            self.counters.prompt_tokens_cached += 0 if seq.incoming else seq.cached_tokens

    def _loaded(self, seq: Sequence) -> None:
        if seq.state is State.RECEIVING:
            seq.state = State.RUNNING
            self.cache.commit(seq.cache, seq.computed)

    def _install(self, seq: Sequence, step: Step) -> None:
        if seq.is_new_in_slot:
            request, seq.is_new_in_slot = seq.request, False
            step.starts.append(
                SlotStart(seq.slot, request.sampling, seq.tokens.copy(), request.prompt_length)
            )
            if self.config.images:
                step.images.append(SlotImages(seq.slot, request.sampling.images))
            if self.config.adapter_places:
                digest = request.sampling.adapter
                step.adapters.append(AdapterUse(seq.slot, self.adapters.place_of(digest), digest))
            if state := self.cache.state_pages(seq.cache):
                step.state_updates.append(StateUpdate(seq.slot, 0, state))
        pages, to_clear, copies = self.cache.install(seq.cache, seq.computed)
        step.page_updates += [(group, seq.slot, index, page) for group, index, page in pages]
        step.page_clears += to_clear
        step.page_copies += copies

    def _can_advance(self, seq: Sequence) -> bool:
        if seq.state is not State.RUNNING or seq.planned >= seq.kv_limit:
            return False
        return not seq.request.sampling.grammar or self._has_mask(seq)

    def _fit_budget(self, budget: int) -> int:
        """A prompt that fits is cut only to spare the host a step without a graph."""
        sizes, stages = self.config.graph_sizes, self.config.stages
        if not sizes or budget > sizes[-1]:
            return budget
        ready = [seq for seq in self.running if self._can_advance(seq) and not (stages > 1 and seq.pending)]
        prompts = [seq.unplanned for seq in ready if not seq.is_decode]
        decodes = min(len(ready) - len(prompts), math.ceil(len(self.running) / stages))
        if self.config.is_launch_bound and decodes + min(sum(prompts), budget) > sizes[-1]:
            return stay_in_graph(sizes[-1], decodes, budget)
        return trim_to_graph(sizes, decodes, budget) if sum(prompts) > budget else budget

    def _fit_chunk(self, seq: Sequence, length: int, step: Step) -> int:
        """Window layers take their pages chunk by chunk. A chunk leaves half of the free ones to decodes."""
        if seq.planned + length > seq.cache.capacity:
            self.cache.grow(
                seq.cache, min(seq.planned + length, seq.cache.capacity + self.cache.room_for_each(2))
            )
        end = self.cache.fit_chunk(seq.cache, min(seq.planned + length, seq.cache.capacity))
        if seq.request.sampling.images:
            wanted, end = end, self.images.fit_chunk(seq, end)
            # An image that cannot be cut may exceed the budget, but only as a step's first chunk.
            if end > wanted and (step.chunks or not self._grow(seq, end - seq.planned)):
                return 0
        return end - seq.planned

    def _next_chunk(self, seq: Sequence, length: int) -> StepChunk:
        start, end, prompt_length = seq.planned, seq.planned + length, seq.request.prompt_length
        samples = end == len(seq.tokens)
        seq.planned = end
        seq.pending += 1 if samples else 0
        first = max(seq.score_from or prompt_length, start + 1)
        targets = seq.tokens[first : min(end + 1, prompt_length)]
        pooling = seq.request.sampling.pooling
        return StepChunk(seq.slot, start, seq.tokens[start:end], samples, first, targets, pooling=pooling)

    def _waits_for_pipeline(self, seq: Sequence, decodes: int) -> bool:
        """Only the last stage sees a token that is pending. So decodes take turns, in equal shares."""
        is_full = decodes * self.config.stages >= len(self.running)
        return bool(seq.pending) or (is_full and len(seq.tokens) - seq.planned == 1)

    def _would_delay(self, step: Step, uncomputed: int, budget: int) -> bool:
        """Whether adding a large chunk of a long prompt would hurt the TTFT of a short one in this step."""
        if uncomputed <= budget or not step.chunks or 4 * budget <= 3 * self.config.chunk_tokens:
            return False
        return any(start.slot == step.chunks[0].slot for start in step.starts)

    def _grow(self, seq: Sequence, tokens: int = 1) -> bool:
        """Make room for more tokens, preempting later sequences. Failing that, `seq` skips this step."""
        while not self.cache.grow(seq.cache, seq.planned + tokens):
            leaving = self.config.max_running - len(self._free_slots) - len(self.running)
            later = itertools.takewhile(lambda other: other is not seq, reversed(self.running))
            victim = next((o for o in later if o.state is State.RUNNING and o.planned < o.kv_limit), None)
            if leaving or victim is None:
                return False
            self.counters.preemptions += 1
            self._leave(victim, State.PREEMPTED)
        return True

    def _leave(self, seq: Sequence, state: State) -> None:
        if seq.state in (State.RUNNING, State.RECEIVING):
            self.running.remove(seq)
        seq.state = state
        self.images.release(seq)
        self._free(seq)

    def _free(self, seq: Sequence) -> None:
        """The one place where a sequence gives back its slot and pages."""
        if seq.in_flight or seq.slot < 0:
            return
        self.cache.free(seq.cache)
        if self.drafts:
            self.drafts.forget(seq)
        self.adapters.release(seq.request.sampling.adapter)
        self._free_slots.append(seq.slot)
        seq.slot = -1
        if seq.state is State.PREEMPTED:
            seq.state, seq.computed, seq.planned = State.WAITING, 0, 0
            bisect.insort(self.waiting, seq, key=_order)

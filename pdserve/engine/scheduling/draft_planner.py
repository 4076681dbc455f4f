"""The scheduler, with steps of decodes that may verify drafts: *rounds*.

1. A round is planned as if every draft will be accepted. So while it is in flight, `planned` and `pending`
   are upper bounds, and pages are held for the bound. The device knows the true position.
2. When it lands, the bounds fall back by the drafts that were rejected, and spare pages are released.
   `computed` counts only accepted tokens, so no other KV is ever published or exported.
3. A small model costs too much to run through plain steps, so it falls behind in them, and catches up in
   the sequence's next round. Pages that lack its KV stay out of the prefix cache.
"""

from collections import deque
from dataclasses import dataclass, field

from pdserve.common.speculation import SpeculationConfig
from pdserve.engine.scheduling.draft_policy import DraftPolicy, HitRate, RoundSizes
from pdserve.engine.scheduling.ngram import LONGEST_MATCH, Lookup
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.scheduling.sequence import Sequence, State
from pdserve.engine.step import Guess, Round, Step, StepChunk, StepResult

MODEL_PRIOR = 0.7  # a model drafter's acceptance, until it is measured
PROBE_LAG = 16  # tokens; a drafter that is further behind is not caught up for a mere probe


@dataclass
class _Candidate:
    """A row that could draft."""

    seq: Sequence
    chances: list[float]
    rates: list[HitRate]  # where each draft's outcome is recorded
    guess: list[int] = field(default_factory=list)
    behind: int | None = None  # the first position that the drafter lacks
    count: int = 0


@dataclass
class _Plan:
    decodes: set[Sequence]
    skips_drafter: bool
    is_timed: bool = False
    is_probe: bool = False
    width: int = 0
    drafting: dict[Sequence, _Candidate] = field(default_factory=dict)


@dataclass
class _History:
    rate: HitRate = field(default_factory=lambda: HitRate(32))
    lookup: Lookup = field(default_factory=Lookup)


class SpeculativeScheduler(Scheduler):
    def __init__(self, config: SchedulerConfig, speculation: SpeculationConfig) -> None:
        super().__init__(config)
        self.policy = None if speculation.disable_adaptive_speculation else DraftPolicy()
        self.looks_up = speculation.speculative_algorithm == "NGRAM"
        self._falls_behind = speculation.speculative_algorithm == "STANDALONE"
        self._most_drafts = speculation.most_drafts
        sizes = RoundSizes(self._most_drafts, config.max_running, config.chunk_tokens + config.max_running)
        self._widths = {rows: sizes.widths(rows) for rows in range(1, sizes.rows[-1] + 1)}
        self._rate = HitRate(256)
        self._rate_by_match = [HitRate(64) for _ in range(LONGEST_MATCH + 1)]
        self._histories: dict[Sequence, _History] = {}
        self._plans: deque[_Plan] = deque()

    def apply(self, result: StepResult) -> list[Sequence]:
        advanced = super().apply(result)
        plan = self._plans.popleft()
        if self.policy and plan.is_timed:
            self.policy.timed(len(plan.decodes), plan.width, result.seconds)
        if self.policy and plan.is_probe:
            self.policy.repay(sum(len(run.tokens) for run in result.accepted.values()) / len(plan.decodes))
        return advanced

    def _extend(self, step: Step, decodes: list[Sequence]) -> None:
        plan = _Plan(set(decodes), skips_drafter=self._falls_behind and not step.chunks)
        if not step.chunks and (widths := self._widths.get(len(decodes))):
            candidates = [each for seq in decodes if (each := self._consider(seq, widths[-1]))]
            self._choose(plan, candidates, widths)
            if plan.drafting:
                plan.width = next(w for w in widths if w >= max(c.count for c in plan.drafting.values()))
                plan.skips_drafter, step.round = False, self._make_round(step, plan, decodes)
            plan.is_timed = not (step.round and step.round.catch_up)
            if self.policy:
                self.policy.planned(len(decodes), plan.width)
        self._plans.append(plan)

    def _consider(self, seq: Sequence, widest: int) -> _Candidate | None:
        sampling, room = seq.sampling, min(widest, seq.kv_limit - seq.planned)
        # A mask depends on each token before it, which the host would have to wait for.
        if room < 1 or sampling.grammar or seq.planned <= seq.prompt_length:
            return None
        if len(seq.tokens) - seq.prompt_length < sampling.min_tokens:
            return None
        history = self._histories.get(seq) or self._histories.setdefault(seq, _History())
        if not self.looks_up:
            history.rate.fade()
            chance = history.rate.estimate(self._rate.estimate(MODEL_PRIOR))
            return _Candidate(seq, [chance] * room, [history.rate] * room, behind=self._behind(seq))
        # The guess starts with the tokens of the step in flight, and the device skips those that it gave.
        matched, guess = history.lookup.guess(seq.tokens, 2 * self._most_drafts + 1)
        lengths = [min(matched + index, LONGEST_MATCH) for index in range(room)]
        chances = [self._rate_by_match[length].estimate(length / (length + 2)) for length in lengths]
        return _Candidate(seq, chances, [self._rate_by_match[n] for n in lengths], guess) if matched else None

    def _behind(self, seq: Sequence) -> int | None:
        """`seq.undrafted_from`, as it will be once the step in flight has landed."""
        if self._plans and seq in (plan := self._plans[-1]).decodes:
            if seq in plan.drafting:
                return None
            if plan.skips_drafter and seq.undrafted_from is None:
                return seq.computed
        return seq.undrafted_from

    def _choose(self, plan: _Plan, candidates: list[_Candidate], widths: list[int]) -> None:
        rows, width = len(plan.decodes), widths[-1]
        if self.policy and not (width := self.policy.choose(rows, widths, [c.chances for c in candidates])):
            candidates = [c for c in candidates if c.behind is None or c.seq.planned - c.behind <= PROBE_LAG]
            catches_up = any(c.behind is not None for c in candidates)
            plan.is_probe = bool(candidates) and self.policy.probe(rows, widths[0], catches_up)
            width = widths[0] * plan.is_probe
        budget = self.config.chunk_tokens
        for candidate in candidates if width else ():
            if candidate.behind is None or budget > 0:
                candidate.count = self._reserve(candidate.seq, min(width, len(candidate.chances)))
            if candidate.count:
                plan.drafting[candidate.seq] = candidate
                budget -= 0 if candidate.behind is None else candidate.seq.planned - candidate.behind

    def _reserve(self, seq: Sequence, count: int) -> int:
        """Pages for as many of `count` drafts as fit. Drafts never take a page that a decode may need."""
        if (missing := self._pages_for(seq.planned + count) - len(seq.pages)) > 0:
            seq.pages += self.pool.take((), missing, spare=len(self.running) - 1) or []
        return min(count, len(seq.pages) * self.config.page_size - seq.planned)

    def _make_round(self, step: Step, plan: _Plan, decodes: list[Sequence]) -> Round:
        made = Round(plan.width, [0] * len(decodes))
        for row, seq in enumerate(decodes):
            if not (candidate := plan.drafting.get(seq)):
                continue
            if candidate.guess:
                made.guesses.append(Guess(row, len(seq.tokens), candidate.guess))
            start = candidate.behind
            if start is not None and (lacking := seq.tokens[start : seq.planned - 1]):
                made.catch_up.append(StepChunk(seq.slot, start, lacking, False, 0, []))
            made.counts[row] = candidate.count
            seq.planned += candidate.count
            seq.pending += candidate.count
            self._install(seq, step)
        return made

    def _land(
        self, seq: Sequence, computed: int, token: int | None, result: StepResult, advanced: list[Sequence]
    ) -> None:
        plan, seq.gained = self._plans[0], 1
        if seq in plan.decodes and seq.state is not State.ENDED and seq.slot not in result.nonfinite:
            assert token is not None
            if candidate := plan.drafting.get(seq):
                token = self._accept(candidate, token, result)
            elif plan.skips_drafter and seq.undrafted_from is None:
                seq.undrafted_from = seq.computed
            computed = len(seq.tokens)  # the step gave only a bound
        super()._land(seq, computed, token, result, advanced)

    def _accept(self, candidate: _Candidate, last: int, result: StepResult) -> int:
        """Append all of a round's tokens but its last, which is returned to land like any other."""
        seq, run = candidate.seq, result.accepted[candidate.seq.slot]
        for index, rate in enumerate(candidate.rates[: min(len(run.tokens) + 1, candidate.count)]):
            rate.record(index < len(run.tokens))
            self._rate.record(index < len(run.tokens))
        stops = (index for index, token in enumerate(run.tokens) if token in seq.sampling.stop_token_ids)
        kept = next(stops, len(run.tokens))
        if kept < len(run.tokens):
            last = run.tokens[kept]
            if run.logprobs:
                result.logprobs[seq.slot] = run.logprobs[kept]
        seq.tokens += run.tokens[:kept]
        seq.logprobs += run.logprobs[:kept]
        seq.gained, seq.undrafted_from = kept + 1, None
        seq.pending -= candidate.count
        seq.planned -= candidate.count - len(run.tokens)
        needed = self._pages_for(seq.planned)
        self.pool.release(seq.pages[needed:])
        del seq.pages[needed:]
        seq.installed = min(seq.installed, needed)
        self.counters.draft_rounds += 1
        self.counters.draft_tokens += candidate.count
        self.counters.draft_tokens_accepted += kept
        self.counters.tokens_generated += kept
        return last

    def _settle(self, seq: Sequence) -> None:
        super()._settle(seq)
        if seq.slot < 0:
            self._histories.pop(seq, None)
            seq.undrafted_from = None

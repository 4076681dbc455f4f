"""Finds the deployment of some GPUs with most goodput: the highest rate at which requests meet the SLOs.

There are four kinds: split or co-located, with fixed or adaptive placement. All are searched by one rule.

1. Arithmetic ranks every deployment, and the best few of each kind are finalists.
2. Short simulations find each kind's leader. Every other finalist gets one try at beating it, unless its
   ceiling rules that out, or a deployment that was stronger in the limiting stage has already failed.
3. The leaders are searched again on longer runs, which decide between them.
4. Time that is left gives close rivals a long run too.
"""

import itertools
import math
import time
from collections import Counter
from functools import partial

from pdserve.bench.workload.source import Workload
from pdserve.sim.planning.candidates import Candidates, Deployment, Kind
from pdserve.sim.planning.trials import NEGLIGIBLE, TOLERANCE, Bracket, Prober, Trials

FINALISTS, QUICK_FINALISTS = 6, 2  # of each kind
REPEAT = 0.93  # a guess counts this much less for each better one of a like layout, so that others get a turn
LONG_SHOT = 0.6  # of the best guess of its kind: a deployment with less is no finalist
CLOSE = 0.85  # of the best of its side, split or co-located: a leader with less gets no long run
DECODE_STAGES = ("decode", "hand-off gap", "chunks stall decodes")
SCREENING_SHARE = 0.55  # of the time limit


def finalists(candidates: Candidates, kind: Kind, gpus: int, most: int) -> list[Deployment]:
    found = [each for family in candidates.families(kind) for each in candidates.deployments(family, gpus)]
    # Among equals the smaller worker goes first, since a failure then costs fewer GPUs.
    found.sort(key=lambda each: (-float(f"{each.bound.guess:.3g}"), each.family.ranks.gpus))
    alike, scores = Counter[object](), {}
    for each in found:
        style = tuple((ranks.attn_tp, ranks.pp_size, ranks.dispatches) for ranks in each.family.layouts)
        scores[each] = float(f"{each.bound.guess:.3g}") * REPEAT ** alike[style]
        alike[style] += 1
    likely = [each for each in found if each.bound.guess >= LONG_SHOT * found[0].bound.guess]
    kept = sorted(likely, key=lambda each: -scores[each])[:most]
    # Arithmetic is least sure of data-parallel attention, so the best without it always gets a try.
    plain = [each for each in found if not any(ranks.dispatches for ranks in each.family.layouts)]
    # In a pipeline, chunks delay a token at every stage, which arithmetic does not see either.
    best = min(plain, key=lambda each: each.family.ranks.pp_size > 1, default=None)
    return [*kept, best] if best and best not in kept else kept


class GoodputSearch:
    def __init__(
        self,
        candidates: Candidates,
        kinds: list[Kind],
        runs: tuple[Workload, Workload],
        gpus: int,
        is_quick: bool = False,
    ) -> None:
        """A quick search has fewer finalists, and one leader for each side, whatever its placement."""
        self._is_quick, most = is_quick, QUICK_FINALISTS if is_quick else FINALISTS
        self.gpus, (self.short, self.long) = gpus, runs
        chosen = [each for kind in kinds for each in finalists(candidates, kind, gpus, most)]
        if is_quick:
            chosen.sort(key=lambda each: (each.family.kind.is_split, -each.bound.guess))
        self.screened = [Bracket.of(each, self.short) for each in chosen]
        self.confirmed: list[Bracket] = []
        self.complete = False  # every kind's search ended before its time ran out

    def run(self, prober: Prober, end: float) -> None:
        """`end` is on the monotonic clock."""
        now, search = time.monotonic(), partial(prober.search, on_failure=self._rule_out_weaker)
        screening = partial(_contests, self._kinds(self.screened))
        if self.long.schedule(1).requests <= self.short.schedule(1).requests:
            self.complete = search(screening, end)
            return
        screened = search(screening, now + (end - now) * SCREENING_SHARE)
        if any(not _leader(kind).low for kind in self._kinds(self.screened)):
            screened = search(screening, (time.monotonic() + end) / 2)
        longer = {each: Bracket.of(each.deployment, self.long) for each in self.screened}
        self.confirmed = list(longer.values())
        leaders = [leader for kind in self._kinds(self.screened) if (leader := _leader(kind)).low]
        leaders = [each for each in leaders if each.low >= CLOSE * _leader(_side(each, leaders)).low]
        for leader in leaders:
            longer[leader].hint = leader.low
        self.complete = search(partial(_narrowing, [longer[each] for each in leaders]), end) and screened
        for short, long in longer.items():
            if not long.probes and short.high < long.high:
                long.high, long.stage = short.high, short.stage
        rivals = [kind for kind in self._kinds(self.confirmed) if _leader(kind).low]
        search(partial(_contests, rivals), end)

    def _kinds(self, brackets: list[Bracket]) -> list[list[Bracket]]:
        def key(bracket: Bracket) -> object:
            kind = bracket.deployment.family.kind
            return kind.is_split if self._is_quick else kind

        return [list(kind) for _, kind in itertools.groupby(brackets, key)]

    def _rule_out_weaker(self, failed: Bracket, rate: float) -> None:
        for each in self.screened if failed in self.screened else self.confirmed:
            if _no_stronger(each.deployment, failed.deployment, failed.stage) and each.low < rate < each.high:
                each.high, each.stage = rate, failed.stage


def _no_stronger(one: Deployment, failed: Deployment, stage: str) -> bool:
    """Smaller chunks favour decoding and larger ones prefill; so does having more workers for it."""
    is_fixed = one.family.placement == failed.family.placement == "fixed"
    if not (is_fixed and one.family.layouts == failed.family.layouts):
        return False
    chunk, failed_chunk = one.family.chunk, failed.family.chunk
    if stage == "prefill":
        return one.layout.prefill <= failed.layout.prefill and chunk <= failed_chunk
    return stage in DECODE_STAGES and one.layout.decode <= failed.layout.decode and chunk >= failed_chunk


def _leader(kind: list[Bracket]) -> Bracket:
    return max(kind, key=lambda each: each.low)


def _side(bracket: Bracket, brackets: list[Bracket]) -> list[Bracket]:
    is_split = bracket.deployment.family.kind.is_split
    return [each for each in brackets if each.deployment.family.kind.is_split == is_split]


def _contests(kinds: list[list[Bracket]]) -> Trials:
    """The kinds take turns, so that none is tuned harder than another."""
    kinds = sorted(kinds, key=lambda kind: sum(each.probes for each in kind))
    ranked = [(turn, trial) for kind in kinds for turn, trial in enumerate(_contest(kind))]
    return (trial for _, trial in sorted(ranked, key=lambda entry: entry[0]))


def _contest(kind: list[Bracket]) -> Trials:
    candidates = [each for each in kind if each.is_open()]
    if not any(each.low for each in kind):  # each failure lowers the rate for all, until one passes
        stride = min(1.1 ** sum(each.probes for each in kind), 1.5)
        bar = min((each.high / stride for each in kind if each.probes), default=math.inf)
        for each in sorted(candidates, key=lambda each: each.probes):
            yield each, max(min(bar, each.next_rate()), each.ceiling * NEGLIGIBLE)
        return
    leader = _leader(kind)
    if leader in candidates:
        yield leader, leader.next_rate()
    bar = leader.low * (1 + TOLERANCE)
    for rival in candidates:
        if rival is not leader and rival.high > bar * (1 + 1e-9):
            rival.hint = bar
            yield rival, bar


def _narrowing(brackets: list[Bracket]) -> Trials:
    for bracket in sorted(brackets, key=lambda each: (bool(each.low), each.probes, -each.high)):
        if bracket.is_open():
            yield bracket, bracket.next_rate()

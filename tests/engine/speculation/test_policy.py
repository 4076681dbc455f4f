"""The real scheduler and policy, on a device whose costs and acceptance are made up."""

from collections import deque
from random import Random

import pytest

from pdserve.cache.manager import CacheConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.request import Sampling
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.ngram import LONGEST_MATCH, NgramIndex
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.scheduling.sequence import Request, Sequence
from pdserve.engine.step import AcceptedDrafts, StepResult


class Worker:
    def __init__(self, rows, algorithm="EAGLE3"):
        config = SchedulerConfig(CacheConfig(40_000, 64, prefix_cache=False), 8192, 256)
        self.scheduler = Scheduler(config, DraftPlanner(SpeculationConfig(algorithm, "a drafter"), 8192, 256))
        self._rows, self._random, self._launched = rows, Random(0), deque()

    def speed_up(self, steps, acceptance, draft_cost, noise=0.0):
        """Tokens a row in the time of a plain step, with each draft adding `draft_cost` to that time."""
        scheduler, random, seconds, tokens = self.scheduler, self._random, 0.0, 0.0
        for _ in range(steps):
            while len(scheduler.running) + len(scheduler.waiting) < self._rows:
                scheduler.add(Sequence(Request(2, Sampling(random.randint(200, 600))), [1, 2]))
            scheduler.admit()
            while len(self._launched) < 2 and (planned := scheduler.plan()):
                self._launched.append(planned)
            step = self._launched.popleft()
            result, cost = StepResult([1] * (len(step.decode_slots) + len(step.chunks))), 1
            if step.round:
                cost += draft_cost * (step.round.width + bool(step.round.catch_up))
                for slot, count in zip(step.decode_slots, step.round.counts, strict=True):
                    hits = next((index for index in range(count) if random.random() > acceptance), count)
                    result.accepted[slot] = AcceptedDrafts([1] * hits, [])
                    tokens += hits / self._rows
            result.seconds = cost * (1 + noise * random.expovariate(1))
            seconds, tokens = seconds + cost, tokens + 1
            scheduler.apply(result)
        return tokens / seconds


def best(acceptance, draft_cost):
    return max(sum(acceptance**n for n in range(k + 1)) / (1 + k * draft_cost) for k in range(5))


@pytest.mark.parametrize("algorithm", ["EAGLE3", "STANDALONE"])
@pytest.mark.parametrize(
    ("rows", "acceptance", "draft_cost"), [(1, 0, 0.1), (1, 0.1, 0.5), (1, 0.9, 1.5), (16, 0.6, 1)]
)
def test_drafts_that_do_not_pay_cost_under_3_percent(algorithm, rows, acceptance, draft_cost):
    assert Worker(rows, algorithm).speed_up(2000, acceptance, draft_cost, noise=0.1) > 0.97


def test_a_full_batch_never_drafts():
    worker = Worker(80)
    worker.speed_up(100, 1, 0)
    assert worker.scheduler.counters.draft_rounds == 0


@pytest.mark.parametrize(
    ("rows", "acceptance", "draft_cost"), [(1, 0.8, 0.08), (4, 0.5, 0.2), (1, 0.95, 0.5)]
)
def test_the_length_is_near_the_best(rows, acceptance, draft_cost):
    assert Worker(rows).speed_up(2000, acceptance, draft_cost, noise=0.1) > 0.9 * best(acceptance, draft_cost)


@pytest.mark.parametrize("algorithm", ["EAGLE3", "STANDALONE"])
def test_drafting_comes_back_when_it_pays_again(algorithm):
    worker = Worker(1, algorithm)
    worker.speed_up(1500, 0, 0.1)
    worker.speed_up(600, 0.8, 0.1)
    assert worker.speed_up(500, 0.8, 0.1) > 0.85 * best(0.8, 0.1)


@pytest.mark.parametrize("seed", range(10))
def test_lookup_finds_the_latest_of_the_longest_matches(seed):
    random, lookup, tokens = Random(seed), NgramIndex(), []
    alphabet = random.sample([0, 1, 255, 256, 0xD800, 0xDC00, 151_000], random.randint(1, 4))
    for _ in range(40):
        tokens += random.choices(alphabet, k=random.randint(1, 4))
        matches = [
            (length, end)
            for end in range(len(tokens))
            for length in range(1, min(end, LONGEST_MATCH) + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        length, end = max(matches, default=(0, len(tokens)))
        assert lookup.propose(tokens, 5) == (length, (tokens[end:] * 5)[:5])

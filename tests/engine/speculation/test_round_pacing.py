"""Rounds under an ITL limit: the real scheduler, pacer and policy, on a device whose costs are made up."""

from collections import deque
from random import Random
from types import SimpleNamespace

import pytest

from pdserve.cache.manager import CacheConfig
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.request import Sampling
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.pacing import Pacer
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.scheduling.sequence import Request, Sequence
from pdserve.engine.step import AcceptedDrafts, StepResult
from pdserve.router.placement.slo import SloTargets


class Worker:
    """A plain step takes `plain` ms. Each draft adds `draft_cost` of that, and is accepted 9 times in 10."""

    def __init__(self, algorithm="EAGLE3", adaptive=True, draft_cost=0.2):
        config = SpeculationConfig(algorithm, "a drafter", disable_adaptive_speculation=not adaptive)
        cache = CacheConfig(4000, 64, prefix_cache=False)
        self.scheduler = Scheduler(SchedulerConfig(cache, 8192, 256), DraftPlanner(config, 8192, 256))
        self.plain, self._draft_cost = 10.0, draft_cost
        self._pacer, self._random, self._launched, self._now = Pacer(self.scheduler), Random(0), deque(), 0.0

    def add(self, limit_ms=None, tokens=30_000, tpot_ms=None):
        slo = SloConfig(slo_ttft_ms=5000, slo_tpot_ms=tpot_ms, slo_itl_ms=limit_ms)
        request = SimpleNamespace(arrived_at=self._now, generated=1)
        limits = SloTargets.of(RoutingConfig(), slo).limits(request, self._now)
        self._pacer.has_limits |= bool(limits)
        self.scheduler.add(Sequence(Request(2, Sampling(tokens), self._now, limits), [1, 2]))

    def run(self, steps):
        """Each step's milliseconds and width."""
        scheduler, pacer, random, done = self.scheduler, self._pacer, self._random, []
        for _ in range(steps):
            scheduler.admit()
            while len(self._launched) < 2 and (step := scheduler.plan(pacer.budget(self._now))):
                pacer.launched(step, self._now)
                self._launched.append(step)
            step = self._launched.popleft()
            result, cost = StepResult([1] * (len(step.decode_slots) + len(step.chunks))), 1.0
            if step.round:
                cost += self._draft_cost * step.round.width
                if lacking := sum(len(chunk.tokens) for chunk in step.round.catch_up):
                    cost += 0.1 + 0.002 * lacking
                for slot, count in zip(step.decode_slots, step.round.counts, strict=True):
                    hits = next((index for index in range(count) if random.random() > 0.9), count)
                    result.accepted[slot] = AcceptedDrafts([1] * hits, [])
            result.seconds = self.plain / 1000 * cost * random.uniform(0.99, 1.01)
            self._now += result.seconds
            pacer.completed(self._now)
            scheduler.apply(result)
            done.append((1000 * result.seconds, step.round.width if step.round else 0))
        return done


def longest(steps):
    return max(ms for ms, _ in steps)


def usual_width(steps):
    return sorted(width for _, width in steps)[len(steps) // 2]


@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize("algorithm", ["EAGLE3", "STANDALONE"])
@pytest.mark.parametrize(("limit", "width"), [(11, 0), (16, 2), (18.5, 3), (100, 4)])
def test_rounds_are_the_widest_that_meet_the_tightest_limit(algorithm, adaptive, limit, width):
    worker = Worker(algorithm, adaptive)
    for each in (None, limit, 200):
        worker.add(each)
    steps = worker.run(400)
    assert longest(steps) < limit and usual_width(steps) == width


@pytest.mark.parametrize("adaptive", [True, False])
def test_rounds_narrow_as_steps_slow_down_and_widen_when_the_limit_leaves(adaptive):
    worker, steps = Worker(adaptive=adaptive), []
    worker.add()
    worker.add(22, tokens=1500)
    while worker.plain < 19:
        worker.plain *= 1.02
        steps += worker.run(10)
    assert longest(steps) < 22 and {width for _, width in steps} == {0, 1, 2, 3, 4}
    assert usual_width(worker.run(1000)[-100:]) == 4


def test_a_small_model_that_is_far_behind_catches_up_over_several_rounds():
    worker = Worker("STANDALONE")
    worker.add(25)
    worker.plain = 23
    assert usual_width(worker.run(2000)) == 0
    worker.plain = 10
    steps = worker.run(300)
    assert longest(steps) < 25 and usual_width(steps) == 4


def test_a_round_that_is_slower_than_guessed_is_tried_only_a_few_times():
    worker = Worker(adaptive=False, draft_cost=0.8)
    worker.add(16)
    assert sum(ms > 16 for ms, _ in worker.run(5000)) <= 3


def test_one_stalled_round_does_not_end_drafting():
    worker = Worker(adaptive=False)
    worker.add(16)
    while not (worker._launched and worker._launched[0].round):
        worker.run(1)
    worker.plain = 200
    worker.run(1)
    worker.plain = 10
    assert usual_width(worker.run(1500)[-100:]) == 2


def test_a_tpot_limit_does_not_hold_back_rounds_which_lower_tpot():
    worker = Worker()
    worker.add(100, tpot_ms=11)
    assert usual_width(worker.run(300)) == 4


def test_a_limit_that_plain_steps_miss_too_does_not_stop_rounds():
    worker = Worker()
    worker.add(5)
    assert usual_width(worker.run(300)) == 4

"""The cache index, the host tier, the learnt step times and the lease on roles, each by itself."""

import itertools
from random import Random
from types import SimpleNamespace

import pytest

from pdserve.cache import events
from pdserve.cache.events import KVEvents
from pdserve.cache.host_tier import HostTier
from pdserve.cache.manager import CacheConfig
from pdserve.cache.pool import PagePool
from pdserve.common.messages import SetRole
from pdserve.common.request import Limits, Sampling
from pdserve.common.stats import Counters
from pdserve.engine.execution.graphs import mixed_sizes
from pdserve.engine.scheduling.pacing import Pacer
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.scheduling.sequence import Request, Sequence
from pdserve.engine.scheduling.step_times import StepTimes
from pdserve.engine.step import Step, StepResult
from pdserve.router.workers import cache_index as index
from pdserve.router.workers.cache_index import CacheIndex
from pdserve.sim.profile import load_profile
from pdserve.worker.role import RoleKeeper

KEYS = [bytes([number]) for number in range(40)]


@pytest.mark.parametrize("seed", range(20))
def test_an_index_recovers_from_news_that_is_lost_repeated_late_or_forgotten(seed, monkeypatch):
    monkeypatch.setattr(events, "KEPT_CHANGES", 16)
    random, cache, changes, copy, under_way = Random(seed), set(), KVEvents(), CacheIndex(), []
    for _ in range(200):
        for key in random.choices(KEYS, k=random.choice([0, 1, 3, 30])):
            cache ^= {key}
            changes.record(key)
        if random.random() < 0.03:
            cache.clear()
            changes.reset()
        under_way = [*under_way[-3:], changes.since(copy.changes, [cache])]
        copy.update(random.choice([None, *under_way]), 0)
        if random.random() < 0.2:
            copy.update(changes.since(copy.changes, [cache]), 0)
            assert {key for key in KEYS if copy.match([key])} == cache


def test_an_index_is_bounded_and_forgets_pages_that_never_came(monkeypatch):
    monkeypatch.setattr(index, "MAX_INDEXED_PAGES", 10)
    copy, changes = CacheIndex(), KVEvents()
    copy.expect(KEYS[20:], until=5)
    changes.reset()
    copy.update(changes.since(0, [KEYS[:20]]), now=4)
    assert (len(copy), copy.match(KEYS[:20]), copy.match(KEYS[20:])) == (20, 10, 10)
    copy.update(None, now=6)
    assert (len(copy), copy.match(KEYS[20:])) == (10, 0)


def host_with(keys, pages, copy_seconds=1.0):
    pool = PagePool(40, KVEvents())
    host, held = HostTier(pages, pool, KVEvents(), Counters()), pool.take((), len(keys))
    for page, key in zip(held, keys, strict=True):
        host.save([page], [key])
    pool.release(held)
    assert pool.counts().used == min(len(keys), pages)
    (copy,) = host.take_copies()
    copy.report(copy_seconds * len(copy.pairs))
    assert pool.counts().used == 0
    return pool, host


def test_the_host_drops_the_end_of_a_prompt_first_and_never_a_page_being_read():
    pool, host = host_with(KEYS[:3], pages=3)
    host.save(pool.take((), 1), [b"new"])
    assert [key in host.cached for key in KEYS[:3]] == [True, True, False]
    host.load(KEYS[:2], pool.take((), 2), lambda: None)
    host.save(pool.take((), 1), [b"newer"])
    assert [key in host.cached for key in KEYS[:3]] == [True, True, False]


def test_pages_are_loaded_only_while_that_beats_computing_them():
    pool, host = host_with(KEYS[:8], pages=8)
    host.compute_seconds = 0.9
    assert not host.is_faster(8, 8)
    host.compute_seconds = 2
    assert host.is_faster(8, 8)
    host.load(KEYS[:8], pool.take((), 8), lambda: None)
    assert not host.is_faster(4, 4)  # they would wait behind that load
    host.take_copies()[0].report(8)
    assert host.is_faster(4, 4)


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_step_times_are_learnt_through_jitter_and_stalls(jitter):
    steps, random, times = load_profile("h100-8b").steps, Random(1), StepTimes(mixed_sizes(8448), 8448)

    def draw():
        rows = random.randint(1, 100)
        return rows, rows * random.randint(200, 4000), [(random.randint(64, 900), random.randint(0, 20000))]

    for _ in range(1000):
        step = draw()
        error = random.gauss(1, jitter) * (30 if jitter and random.random() < 0.01 else 1)
        times.learn(*step, steps.step_ms(*step) / 1000 * error, is_outlier=False)
    errors = sorted(
        abs(times.predict(*step) * 1000 / steps.step_ms(*step) - 1) for step in [draw() for _ in range(200)]
    )
    assert errors[100] < 0.03 and errors[-1] < 0.12
    assert times.cost.key == pytest.approx(steps.mixed_key_ns * 1e-9, rel=0.1)


def test_a_size_that_has_not_run_is_never_thought_cheaper_than_it_is():
    steps, times = load_profile("h100-8b").steps, StepTimes(mixed_sizes(8448), 8448)
    assert times.predict(0, 0, [(64, 0)]) is None
    times.learn(0, 0, [(64, 0)], steps.step_ms(0, 0, [(64, 0)]) / 1000, is_outlier=False)
    for size in (128, 512, 4096):
        assert times.predict(0, 0, [(size, 0)]) * 1000 > steps.step_ms(0, 0, [(size, 0)])


def test_only_the_leases_holder_or_an_operator_changes_a_role():
    keeper = RoleKeeper()
    assert keeper.decide(b"1", SetRole("decode")) is None
    keeper.hear(b"1", "b")
    keeper.hear(b"2", "a")
    assert [keeper.decide(session, SetRole("decode")) for session in (b"1", b"2")] == [None, "decode"]
    keeper.forget(b"2")
    assert keeper.decide(b"1", SetRole("decode")) == "decode"
    assert keeper.decide(b"3", SetRole("prefill", by_hand=True)) == "prefill"
    assert keeper.decide(b"1", SetRole("decode")) is None
    keeper.decide(b"3", SetRole(None, by_hand=True))
    assert keeper.decide(b"1", SetRole("decode")) == "decode"


def first_token_seconds(limit, slow_steps):
    """A prompt of 4,096 tokens comes beside one decode. Steps are the H100's, but for the first few."""
    steps = load_profile("h100-8b").steps
    scheduler = Scheduler(
        SchedulerConfig(CacheConfig(200, 64), 8192, 8, graph_sizes=tuple(mixed_sizes(8192)))
    )
    pacer, limits, now = Pacer(scheduler), Limits(5, 25, limit, 0.5), 0.0
    pacer.has_limits = True
    scheduler.add(Sequence(Request(4, Sampling(4000), 0, limits), [1] * 4))
    prompt = Sequence(Request(4096, Sampling(2), 0, limits), [2] * 4096)
    for number in itertools.count():
        if number == 20:
            prompt.request = Request(4096, Sampling(2), now, limits)
            scheduler.add(prompt)
        scheduler.admit()
        pacer.launched(step := scheduler.plan(pacer.budget(now)), now)
        chunks = [(len(chunk.tokens), chunk.position) for chunk in step.chunks]
        now += steps.step_ms(len(step.decode_slots), sum(step.decode_positions), chunks) / 1000
        pacer.completed(now := now + 0.04 * (number < slow_steps))
        rows = len(step.decode_slots) + sum(chunk.samples for chunk in step.chunks)
        if prompt in [each.seq for each in scheduler.apply(StepResult([0] * rows))]:
            return now - prompt.request.arrived_at


@pytest.mark.parametrize(("limit", "slow_steps"), [(0.025, 0), (0.025, 1), (0.025, 5), (0.011, 0)])
def test_neither_a_slow_start_nor_a_cautious_guess_keeps_chunks_small(limit, slow_steps):
    assert first_token_seconds(limit, slow_steps) < 0.5


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("late", range(8))
def test_steps_that_are_reported_together_do_not_make_prefill_look_cheap(depth, late):
    """Each step takes 1 ms and 20 us a token. The loop misses the end of one until all in flight are done."""
    scheduler = Scheduler(SchedulerConfig(CacheConfig(200, 16), 512, 8))
    pacer, now, device_free = Pacer(scheduler), 0.0, 0.0
    scheduler.add(Sequence(Request(2000, Sampling(1), 0), [2] * 2000))
    scheduler.admit()
    budgets, ends = [16, 16, 16, 32, 32, 32, 64, 64, 96, 128], []
    for number in range(len(budgets)):
        for tokens in budgets[len(ends) : number + depth]:
            pacer.launched(scheduler.plan(tokens), now)
            ends.append(device_free := max(device_free, now) + 0.001 + tokens * 20e-6)
        pacer.completed(now := max(now + 50e-6, ends[-1 if number == late else number]))
        scheduler.apply(StepResult([]))
        pacer.budget(now)
    assert 10e-6 < pacer.times.cost.token < 50e-6  # the fit may put up to half of it down to attention


def learnt_token_seconds(stages, steps):
    """Steps are launched together. Each is a chunk's tokens, or 0 for one decode, and when it is reported."""
    pacer = Pacer(Scheduler(SchedulerConfig(CacheConfig(200, 16), 512, 8, stages=stages)))
    for tokens, _ in steps:
        chunk = SimpleNamespace(tokens=[2] * tokens, position=0)
        pacer.launched(Step(chunks=[chunk]) if tokens else Step(decode_slots=[0], decode_positions=[9]), 0)
    for _, reported_at in steps:
        pacer.completed(reported_at)
    pacer.budget(reported_at)
    return pacer.times.cost.token


def test_a_decode_among_late_reports_does_not_hide_that_they_are_late():
    assert learnt_token_seconds(2, [(512, 0.02), (0, 0.02005), (256, 0.0201)]) > 10e-6


def test_a_deep_pipeline_learns_the_time_of_one_stage():
    steps = [(512, 0.01 * (8 + number)) for number in range(8)]
    assert learnt_token_seconds(8, steps) == pytest.approx(0.01 / 512, rel=0.2)


def paced_steps(slowness, count=4000):
    """Milliseconds of steps of one decode and endless prompts, under a limit of 25."""
    steps, limits, now, times = load_profile("h100-8b").steps, Limits(5, 25, 0.025, 0.5), 0.0, []
    scheduler = Scheduler(
        SchedulerConfig(CacheConfig(500, 64, False), 8192, 8, graph_sizes=tuple(mixed_sizes(8192)))
    )
    pacer = Pacer(scheduler)
    pacer.has_limits = True
    scheduler.add(Sequence(Request(4, Sampling(count + 1), 0, limits), [1] * 4))
    for number in range(count):
        if number and not scheduler.waiting:
            scheduler.add(Sequence(Request(4096, Sampling(1), now, limits), [2] * 4096))
        scheduler.admit()
        pacer.launched(step := scheduler.plan(pacer.budget(now)), now)
        chunks = [(len(chunk.tokens), chunk.position) for chunk in step.chunks]
        times.append(
            steps.step_ms(len(step.decode_slots), sum(step.decode_positions), chunks) * slowness(number)
        )
        pacer.completed(now := now + times[-1] / 1000)
        scheduler.apply(StepResult([0] * (len(step.decode_slots) + sum(c.samples for c in step.chunks))))
    return times


def test_the_gap_limit_holds_through_dips_in_power_and_a_steady_device_gets_the_time_back():
    assert max(paced_steps(lambda number: 1.17 if number % 400 > 395 else 1)) < 25
    steady = paced_steps(lambda number: 1)
    assert max(steady[:100]) + 1 < max(steady[-100:]) < 25


@pytest.mark.slow
@pytest.mark.parametrize(("period", "length"), [(100, 2), (150, 4), (100, 30)])
def test_dips_are_not_put_down_to_the_growing_context_of_a_long_reply(period, length):
    jitter = Random(period + length)

    def slowness(number):
        return (1.17 if number % period >= period - length else 1) * jitter.uniform(0.99, 1.01)

    assert max(paced_steps(slowness, 8000)) < 26

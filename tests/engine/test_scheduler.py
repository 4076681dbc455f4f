"""The scheduler and the pool by themselves, on the hashing model."""

from collections import Counter
from random import Random

import pytest

from pdserve.cache.events import KVEvents
from pdserve.cache.manager import CacheConfig
from pdserve.cache.pool import PagePool
from pdserve.common.layout import LayerGroups, request_pages
from pdserve.common.request import Grammar, Job, Sampling
from pdserve.engine.execution.graphs import is_launch_bound
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.scheduling.sequence import Request, Sequence, State
from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from tests.simulation.model import STOP_TOKENS, VOCAB_SIZE, Device, Expected

PAGE = 4


class Engine:
    def __init__(self, pages=100, chunk=16, running=8, windows=(None,), state=None, **options):
        cache = CacheConfig(pages, PAGE, windows=windows, **state or {})
        self.scheduler = Scheduler(SchedulerConfig(cache, chunk, running, **options))
        self.device = Device(pages, PAGE, windows=windows, state_cells=cache.state_pages * PAGE)
        self.window = windows[0]
        self.expected = {}

    def add(self, prompt, count, **sampling):
        job = Job(str(len(self.expected)), prompt, Sampling(count, **sampling))
        seq = Sequence(Request(len(prompt), job.sampling), list(prompt))
        self.expected[seq] = prompt + Expected(job, window=self.window).tokens
        self.scheduler.add(seq)
        return seq

    def step(self):
        """Keep two steps in flight and land one. Returns the sequences that gained a token."""
        scheduler = self.scheduler
        scheduler.admit()
        while len(scheduler.in_flight) < 2 and (step := scheduler.plan()):
            self.device.launch(step)
        return [each.seq for each in scheduler.apply(self.device.land())] if scheduler.in_flight else []

    def finish(self):
        """Returns the sequences in the order in which they ended."""
        ended = []
        for _ in range(5000):
            if self.scheduler.idle:
                break
            ended += [seq for seq in self.step() if seq.finish]
        assert self.scheduler.idle
        assert all(seq.tokens == tokens for seq, tokens in self.expected.items())
        assert not self.scheduler.cache.counts().used
        return ended


def prompt_of(seed, length):
    return Random(seed).choices(range(VOCAB_SIZE), k=length)


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_holds_exactly_the_pages_that_it_should(seed):
    random = Random(seed)
    engine = Engine(12, random.choice([2, 7, 64]), random.choice([2, 8]), reserved_tokens=seed % 3)
    cache = engine.scheduler.cache
    for _ in range(150):
        if random.random() < 0.15:
            prompt, samples = prompt_of(random.randrange(3), random.randint(1, 30)), random.choice([1, 3])
            count = random.randint(1, 12 * PAGE - len(prompt))
            for n in range(samples):
                engine.add(prompt, count, seed=n, has_siblings=samples > 1, stop_token_ids=STOP_TOKENS)
        live = [seq for seq in engine.expected if seq.state is not State.ENDED]
        if live and random.random() < 0.08:
            engine.scheduler.remove(seq := random.choice(live))
            engine.expected[seq] = engine.expected[seq][: len(seq.tokens)]
        engine.step()
        cache.check()
        caches = [seq.cache for seq in engine.expected]
        held = [pages for each in caches for pages in (each.sources, *(table.pages for table in each.tables))]
        assert cache.counts().used == len(set().union(*held))
        assert not any(seq.cache.tables for seq in engine.scheduler.waiting)
    engine.finish()


def test_a_short_prompts_first_token_does_not_wait_for_a_long_one_behind_it():
    engine = Engine(chunk=64)
    short, long = engine.add(prompt_of(1, 5), 4), engine.add(prompt_of(2, 300), 4)
    assert engine.step() == [short]
    assert long.computed == 0
    engine.finish()


def test_decoding_goes_on_beside_a_long_prompt():
    engine = Engine()
    running = engine.add(prompt_of(1, 5), 60)
    engine.step()
    long = engine.add(prompt_of(2, 300), 1)
    while not long.finish:
        assert running in engine.step()
    engine.finish()


@pytest.mark.parametrize("length", [3, 40, 41, 42])
def test_siblings_share_one_prefill(length):
    engine = Engine()
    for seed in range(4):
        engine.add(prompt_of(1, length), 6, seed=seed, has_siblings=True)
    engine.finish()
    assert engine.scheduler.counters.prompt_tokens_computed == length + 3  # each needs its own logits


def test_a_sibling_can_grow_into_the_whole_pool():
    engine = Engine(pages=5)
    for seed in range(2):
        engine.add(prompt_of(1, 7), 5 * PAGE - 7, seed=seed, has_siblings=True)
    assert len(engine.finish()) == 2


def test_higher_priority_runs_first_and_equals_keep_their_order():
    engine = Engine(running=1)
    added = [engine.add(prompt_of(n, 9), 3, priority=priority) for n, priority in enumerate([0, 5, 0, 9, 5])]
    assert engine.finish() == [added[index] for index in (3, 1, 4, 0, 2)]


def test_the_lowest_priority_is_preempted():
    engine = Engine(pages=8)
    low = engine.add(prompt_of(1, 4), 24)
    engine.step()
    high = engine.add(prompt_of(2, 4), 24, priority=1)
    assert engine.finish() == [high, low]
    assert engine.scheduler.counters.preemptions > 0


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_against_a_plain_count_of_references(seed):
    random, pool = Random(seed), PagePool(10, KVEvents())
    holders, named, quarantined = [], {}, []
    for _ in range(300):
        in_use = {page for pages in holders for page in pages}
        action = random.choice(["take", "take", "release", "release", "publish", "quarantine"])
        if action == "take":
            key, fresh = random.choice([b"unknown", *named]), random.randint(0, 4)
            shared = [page] if (page := pool.find(key)) else []
            assert shared == ([named[key]] if key in named else [])
            pages = pool.take(shared, fresh)
            assert (pages is None) == (len(in_use | set(shared)) + fresh > pool.total)
            new = (pages or [])[len(shared) :]
            assert not in_use & set(new) and max(Counter(pages).values(), default=1) == 1
            named = {key: page for key, page in named.items() if page not in new}
            holders += [pages] if pages else []
        elif holders and action == "release":
            pages = holders.pop(random.randrange(len(holders)))
            pool.release(pages)
            pool.release(pages)
        elif holders and action == "publish":
            key, page = random.randbytes(8), random.choice(random.choice(holders))
            pool.publish(page, key)
            named[key] = page
        elif holders and action == "quarantine":
            holders.append(list(random.choice(holders)))
            pool.quarantine(holders[-1])
            quarantined += holders[-1]
        in_use = {page for pages in holders for page in pages}
        quarantined = [page for page in quarantined if page in in_use]
        counts = pool.counts()
        assert counts.quarantined == len(set(quarantined))
        assert counts.used + counts.quarantined == len(in_use)
        assert counts.cached == len(set(named.values()) - in_use)
        pool.check()


WINDOWS = pytest.mark.parametrize("windows", [(None, 6, 6), (9,)], ids=str)


@WINDOWS
def test_a_long_request_keeps_only_its_windows(windows):
    pages = request_pages(windows, PAGE, 200)
    engine = Engine(pages, windows=windows)
    assert pages == (56 if None in windows else 3)
    engine.add(prompt_of(1, 150), 50)
    engine.finish()
    assert engine.scheduler.counters.prompt_tokens_computed == 150


@WINDOWS
def test_the_next_turn_and_a_shared_start_and_siblings_all_hit(windows):
    engine = Engine(300, windows=windows)
    first = engine.add(prompt_of(1, 40), 21)
    engine.finish()
    turn, fork = (
        engine.add(first.tokens + prompt_of(2, 7), 3),
        engine.add(first.tokens[:18] + prompt_of(3, 9), 3),
    )
    siblings = [engine.add(prompt_of(4, 31), 3, seed=seed, has_siblings=True) for seed in range(2)]
    engine.finish()
    assert [seq.cached_tokens for seq in (turn, fork, *siblings)] == [60, 16, 0, 30]


def test_a_prefix_whose_window_was_evicted_is_computed_again():
    engine = Engine(request_pages((None, 6), PAGE, 64), windows=(None, 6))
    first = engine.add(prompt_of(1, 60), 1)
    engine.finish()
    fork = engine.add(first.tokens[:18] + prompt_of(3, 2), 3)
    assert first.cache.hashes[3] in engine.scheduler.cache.keys[0]
    engine.finish()
    assert fork.cached_tokens == 0


@pytest.mark.parametrize(
    ("full", "windowed", "size", "groups"), [(12, 12, 12, 2), (10, 52, 10, 7), (28, 1, 4, 8), (0, 32, 32, 1)]
)
def test_layers_are_grouped_with_little_padding(full, windowed, size, groups):
    layers = [128] * windowed + [None] * full
    made = LayerGroups.of(dict(enumerate(layers)))
    assert (max(made.sizes), len(made.sizes), len({*made.places.values()})) == (size, groups, len(layers))
    assert [made.windows[made.places[layer][0]] for layer in range(len(layers))] == layers


@pytest.mark.parametrize(
    ("chunk", "decodes", "prompt", "expected", "if_bound"),
    [
        (512, 40, 2000, 472, 472),  # rather than 552 tokens in the graph of 640
        (512, 120, 2000, 512, 512),  # that graph is nearly full
        (512, 0, 2000, 512, 512),
        (512, 40, 500, 500, 500),  # a prompt that fits is not cut
        (20, 0, 2000, 20, 20),  # a step this short takes as long with fewer tokens
        (1024, 40, 2000, 984, 984),  # rather than no graph
        (1024, 120, 2000, 1024, 904),
        (1024, 120, 1000, 1000, 904),
        (1024, 120, 900, 900, 900),
        (2048, 40, 4000, 2048, 2048),  # it has no graph
    ],
)
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_chunk_is_trimmed_to_fit_a_graph(chunk, decodes, prompt, expected, if_bound, is_bound):
    sizes, expected = (16, 32, 448, 512, 640, 1024), if_bound if is_bound else expected
    engine = Engine(3000, chunk, 128, graph_sizes=sizes, is_launch_bound=is_bound)
    for seed in range(decodes):
        engine.add(prompt_of(seed, 2), 20)
    engine.step()
    engine.add(prompt_of(-1, prompt), 1)
    engine.step()
    step = engine.scheduler.in_flight[-1].step
    assert (len(step.decode_slots), len(step.chunks[0].tokens)) == (decodes, expected)
    engine.finish()


@pytest.mark.parametrize(("stages", "masked", "decodes"), [(2, 0, 40), (1, 50, 30)])
def test_a_trimmed_chunk_leaves_room_only_for_the_decodes_that_run(stages, masked, decodes):
    engine = Engine(3000, 512, 128, graph_sizes=(448, 512, 640), stages=stages)
    waiting = set()
    engine.scheduler = Scheduler(engine.scheduler.config, has_mask=lambda seq: seq not in waiting)
    added = [engine.add(prompt_of(seed, 2), 20, grammar=Grammar("regex", ".*")) for seed in range(80)]
    for _ in range(4):
        engine.step()
    waiting.update(added[:masked])
    engine.add(prompt_of(-1, 2000), 1)
    engine.step()
    step = engine.scheduler.in_flight[-1].step
    assert len(step.decode_slots) == pytest.approx(decodes, abs=1)
    assert len(step.decode_slots) + len(step.chunks[0].tokens) == 512


@pytest.mark.parametrize(("shape", "expected"), [("8b", False), ("8b-vl", False), ("20b-window", True)])
def test_only_the_experts_that_a_token_uses_hide_the_launches(shape, expected):
    spec = parse_spec(SHAPES[shape])
    assert is_launch_bound(spec.active_parameters // spec.layers) == expected

"""Which pool is the bottleneck, and which workers have died."""

import pytest

from pdserve.common.messages import Status
from pdserve.common.peers import WorkerInfo
from pdserve.common.stats import Counters, PageCounts, StepCost
from pdserve.router.dispatch.outbox import Note
from pdserve.router.metrics.departures import KEPT_SECONDS, Death, Departures
from pdserve.router.metrics.pools import PoolMeter
from pdserve.router.metrics.sizing import Sizing
from pdserve.router.metrics.tally import Tally
from pdserve.router.workers.state import Worker


def worker(name, role, pooling="none"):
    return Worker(WorkerInfo(name, "h:1", role, 0, "", {"pooling": pooling}, 99, 16, 1000, 256), 0, "ready")


def load(role, decodes=0, prompts=0, step_ms=20, pages=100, joins_at=0, cost=None):
    return (
        role,
        joins_at,
        lambda name, now: Status(
            name,
            PageCounts(1000, 1000 - pages, 0, pages),
            Counters(tokens_generated=int(now * decodes * 1000 / step_ms)),
            decodes + prompts,
            0,
            900 * prompts,
            decodes=decodes,
            decode_context=decodes * 20,
            cost=cost,
        ),
    )


def sized(*loads, placements=None, pooling="none", deaths=(), **delays):
    """After 30 s of these reports and 100 requests, under an ITL limit of 100 ms."""
    meter, workers = (
        PoolMeter(None, 100),
        [worker(f"w{n}", role, pooling) for n, (role, _, _) in enumerate(loads)],
    )
    for now in range(30):
        for each, (_, joins_at, report) in zip(workers, loads, strict=True):
            each.status = report(each.id, now) if now >= joins_at else None
        meter.sample(workers, now)
    recent = Tally(verdicts={"met": 100}, delays=delays, placements=placements or {})
    sizing = Sizing(meter, workers, recent, deaths)
    return {pool.role: pool.needed for pool in sizing.pools}, sizing.bottleneck


IDLE, BUSY, DECODING = load("prefill"), load("prefill", prompts=3), load("decode", 75)


def test_a_cluster_within_its_slos_has_no_bottleneck():
    assert sized(IDLE, DECODING, DECODING, decode=5) == ({"prefill": 1, "decode": 1}, None)


def test_an_embedding_model_needs_no_decode_pool():
    assert sized(IDLE) == ({"prefill": 1, "decode": 1}, None)
    assert sized(IDLE, pooling="mean") == ({"prefill": 1}, None)
    needed, bottleneck = sized(BUSY, pooling="mean", queue=50)
    assert needed == {"prefill": 2} and bottleneck.startswith("The prefill pool is the bottleneck")


def test_a_pool_that_misses_its_slo_needs_more_workers():
    assert sized(IDLE, DECODING, DECODING, decode=92) == (
        {"prefill": 1, "decode": 3},
        "The decode pool is the bottleneck: 92% of recent requests got their tokens too slowly. "
        "It needs 3 workers, and has 2.",
    )


@pytest.mark.parametrize(
    "slow",
    [load("decode", 75, step_ms=120), load("decode", 75, cost=StepCost(0.01, 0.001, 0, 0, 512))],
)
def test_slow_steps_count_before_any_request_has_ended(slow):
    assert sized(IDLE, slow, slow)[0]["decode"] == 3


def test_a_death_does_not_lower_what_a_full_pool_needs():
    deaths = [Death(worker("dead", "decode"), 0, "it broke")]
    assert sized(IDLE, DECODING, decode=92, deaths=deaths)[0]["decode"] == 3
    assert sized(IDLE, DECODING, deaths=deaths)[0]["decode"] == 1


def test_a_new_worker_is_not_blamed_for_earlier_misses():
    assert sized(IDLE, DECODING, DECODING, load("decode", pages=0, joins_at=25), decode=92)[0]["decode"] == 3


@pytest.mark.parametrize(
    ("loads", "counts", "needed", "words"),
    [
        ([BUSY, DECODING], {"queue": 50}, (2, 1), "The prefill pool is the bottleneck: 50%"),
        ([BUSY, DECODING], {}, (2, 1), "The prefill pool is the bottleneck: its load is 100%"),
        ([IDLE, load("decode", 75, pages=990)], {"queue": 50}, (1, 2), "The decode pool"),
        ([IDLE, load("decode", 75, pages=990)], {"transfer": 50}, (1, 2), "The decode pool"),
        ([IDLE, DECODING], {"transfer": 50}, (1, 1), "KV transfer is the bottleneck"),
        ([IDLE, load("decode", 1, step_ms=200)], {"decode": 99}, (1, 1), "too slow even with one request"),
        ([load("colocated", 75)], {"decode": 50}, (2,), "The co-located pool"),
        # Adaptive placement moves work to the other pool, which then shows the symptom.
        (
            [BUSY, load("decode", 30, prompts=1)],
            {"decode": 50, "placements": {"decode_slack": 40}},
            (3, 1),
            "The prefill pool is the bottleneck: 50% of recent requests got their tokens too slowly, and",
        ),
        (
            [load("decode", 75, prompts=1, step_ms=120)] * 3,  # every prefill worker has changed its role
            {"decode": 99, "placements": {"short_prompt": 100}},
            (1, 5),
            "The decode pool is the bottleneck: 99%",
        ),
        (
            [load("prefill", 128), load("decode", 250)],
            {"prefill": 50, "placements": {"decode_full": 40}},
            (1, 3),
            "The decode pool is the bottleneck: 50% of recent requests missed the TTFT limit, and prefill",
        ),
    ],
)
def test_the_bottleneck_is_named(loads, counts, needed, words):
    sizes, sentence = sized(*loads, **counts)
    assert tuple(sizes.values()) == needed
    assert words in sentence


def test_a_dead_worker_is_kept_for_a_while_and_a_drained_one_is_not():
    departures, workers = Departures(), {}

    def join(name, now, draining=False):
        workers[name] = worker(name, "decode")
        workers[name].status = Status(name, PageCounts(), Counters(), 0, 0, 0, draining=draining)
        departures.observe(workers, [], now)

    def leave(name, now):
        del workers[name]
        departures.observe(workers, [Note("left", f"worker {name} has left: it broke", name)], now)

    def dead(now):
        return [(each.worker.id, each.reason, each.is_replaced) for each in departures.deaths(now)]

    for name in ("killed", "drained", "back"):
        join(name, 0, draining=name == "drained")
    for name in list(workers):
        leave(name, 1)
    join("back", 2)
    assert dead(2) == [("killed", "it broke", False)]
    join("new", 3)
    assert dead(3) == [("killed", "it broke", True)]
    assert dead(1 + KEPT_SECONDS) == []

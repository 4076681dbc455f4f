"""The arithmetic: histograms, SLO verdicts, pool sizes and log lines."""

import json
import logging
import random
import statistics

import pytest

from pdserve.common.config.routing import SloConfig
from pdserve.common.messages import Status
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Failure, Job, Sampling, Timings
from pdserve.common.stats import Counters, PageCounts
from pdserve.common.system.logs import configure_logging
from pdserve.observe.metrics import BUCKETS
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.metrics.histogram import Histogram
from pdserve.router.metrics.pools import PoolMeter
from pdserve.router.metrics.recorder import Recorder
from pdserve.router.metrics.sizing import Sizing
from pdserve.router.metrics.tally import ProcessStats, Tally
from pdserve.router.workers.state import Worker

JOB = "my-id-0123456789ab-0"


def test_added_histograms_keep_quantiles_within_a_bucket():
    generator = random.Random(0)
    durations = [generator.lognormvariate(-3, 1.5) for _ in range(5000)]
    whole = Histogram.of(durations[:1000])
    whole.add(Histogram.of(durations[1000:]))
    exact = statistics.quantiles(durations, n=100)
    for percent in (10, 50, 90, 99):
        assert whole.quantile(percent / 100) == pytest.approx(exact[percent - 1], rel=0.06)
    assert whole.seconds / whole.count == pytest.approx(statistics.fmean(durations))
    assert [float(bound) for bound, _ in whole.cumulative()] == [*BUCKETS, float("inf")]
    for bound, count in whole.cumulative():
        assert count == sum(seconds <= float(bound) for seconds in durations)


def test_a_histogram_takes_the_extremes():
    histogram = Histogram.of([0, 0.1, 0.1, 1e9])
    buckets = dict(histogram.cumulative())
    assert (buckets["0.0001"], buckets["0.1"], buckets["1000.0"], buckets["+Inf"]) == (1, 3, 3, 4)
    assert histogram.quantile(1) == 1000
    assert Histogram().quantile(0.5) is None


def ended(ending="length", first=0.05, last=0.1, tokens=11, gap=0.01, arrived=0.0):
    request = RoutedRequest(Job(JOB, [1, 2, 3], Sampling(16)), 1, arrived, [7] * tokens, ending=ending)
    if tokens:
        request.first_token_at, request.last_token_at, request.max_itl = first, last, gap
    return request


@pytest.mark.parametrize(
    ("request_", "verdicts", "misses"),
    [
        (ended(), {"met": 1}, {}),
        (ended(first=0.101, last=0.15), {"missed": 1}, {"ttft": 1}),
        (ended(last=0.16, gap=0.051), {"missed": 1}, {"tpot": 1, "itl": 1}),
        (ended(tokens=1, last=0.05, gap=0), {"met": 1}, {}),
        (ended("failed"), {"missed": 1}, {"failed": 1}),
        (ended("cancelled"), {"met": 1}, {}),
        (ended("cancelled", tokens=0), {"missed": 1}, {"ttft": 1}),
        (ended("cancelled", tokens=0, arrived=4.95), {}, {}),
    ],
)
def test_verdicts(request_, verdicts, misses):
    recorder = Recorder(
        SloConfig(slo_ttft_ms=100, slo_tpot_ms=10, slo_itl_ms=50), False, lambda: 5.0, ProcessStats()
    )
    recorder.observe([request_], [], [])
    assert (recorder.stats.total.verdicts, recorder.stats.total.misses) == (verdicts, misses)


@pytest.mark.parametrize(
    ("times", "timings", "retries", "stages"),
    [
        ({"first": 0.2, "last": 0.25}, Timings(150, 50), 0, ["queue"]),
        ({"first": 0.2, "last": 0.25}, Timings(1, 199), 0, ["prefill"]),
        ({"gap": 0.06}, Timings(1, 40, 2), 0, ["decode"]),
        ({"gap": 0.06}, Timings(1, 40, 55), 0, ["transfer"]),
        ({"gap": 0.06}, Timings(1, 40, 2), 1, []),
    ],
)
def test_a_miss_is_put_down_to_a_stage(times, timings, retries, stages):
    request = ended(**times)
    request.timings, request.retries = timings, retries
    recorder = Recorder(SloConfig(slo_ttft_ms=100, slo_itl_ms=50), False, lambda: 5.0, ProcessStats())
    recorder.observe([request], [], [])
    assert list(recorder.stats.total.delays) == stages


def test_a_failure_is_not_also_a_refusal():
    recorder = Recorder(SloConfig(), False, lambda: 0.0, ProcessStats())
    for request_id, status in (("my-id", 503), ("full", 429), ("malformed", 400)):
        recorder.answered_with_error(request_id, status)
    recorder.observe([ended("failed")], [], [Note("failover", "text", "w", JOB), Note("left", "text", "w")])
    total = recorder.stats.total
    assert (total.refusals, total.misses) == ({429: 1, 400: 1}, {"failed": 1, "refused": 1})
    assert (total.events, total.attainment) == ({"failover": 1}, 0)


def pools_after(seconds, roles, report, tpot_ms=None):
    """`report(t)` gives pages used, requests running, the prompt backlog and the tokens made so far."""
    meter = PoolMeter(tpot_ms)
    workers = [
        Worker(WorkerInfo(f"w{n}", "h:1", role, 0, "", {}, 99, 16, 100, 50), 0, "ready")
        for n, role in enumerate(roles)
    ]
    for tick in range(seconds * 4):
        used, running, backlog, tokens = report(tick / 4)
        for worker in workers:
            pages = PageCounts(100, 100 - used, 0, used)
            worker.status = Status(worker.id, pages, Counters(tokens_generated=tokens), running, 0, backlog)
        meter.sample(workers, tick / 4)
    return {pool.role: pool.needed for pool in Sizing(meter, workers, Tally()).pools}


@pytest.mark.parametrize(
    ("role", "report", "needed"),
    [
        ("prefill", lambda t: (0, 0, 0, 0), 1),
        ("prefill", lambda t: (5, 1, 900, 0), 6),
        ("prefill", lambda t: (5, 1, 900 * (t % 1 < 0.5), 0), 3),
        ("prefill", lambda t: (5, 1, 900 * (t < 25), 0), 1),  # the burst is out of the window
        ("decode", lambda t: (70, 1, 0, int(t * 100)), 4),
        ("decode", lambda t: (10, 45, 0, int(t * 4500)), 6),
        ("decode", lambda t: (10, 10, 0, int(t * 1000)), 2),
        ("decode", lambda t: (10, 10, 0, int(t * 400)), 6),  # 25 ms a token
        ("decode", lambda t: (10, 1, 0, int(t * 10)), 1),  # slow even alone: more workers would not help
    ],
)
def test_workers_needed_by_a_pool_of_four(role, report, needed):
    other = "decode" if role == "prefill" else "prefill"
    assert pools_after(60, [role] * 4, report, tpot_ms=20) == {role: needed, other: 1}


def test_a_colocated_cluster_has_one_pool():
    assert pools_after(5, ["colocated"], lambda t: (10, 1, 900, 0)) == {"colocated": 2}


@pytest.fixture
def log():
    root, ours = logging.getLogger(), logging.getLogger("pdserve")
    handlers, root_level, our_level = root.handlers[:], root.level, ours.level
    root.handlers.clear()  # configure_logging would close them
    yield ours
    logging.captureWarnings(False)
    root.handlers[:] = handlers
    root.setLevel(root_level)
    ours.setLevel(our_level)


def test_a_text_line_cannot_be_forged(log, capsys):
    configure_logging("router", "text", "warning")
    log.info("hidden")
    log.warning("peer says %s", "x\n12:00:00 router \x1b[2J", extra={"fields": {"status": 400, "gone": None}})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r"warning: peer says x\n12:00:00 router \x1b[2J status=400")


@pytest.mark.parametrize(("status", "is_quoted"), [(502, True), (400, False)])
def test_a_failed_requests_line_has_the_reason_unless_it_may_quote_the_client(log, capsys, status, is_quoted):
    configure_logging("router", "json")
    request = ended("failed")
    request.failure = Failure(status, "The cause.")
    recorder = Recorder(SloConfig(), True, lambda: 0.0, ProcessStats())
    recorder.observe([request], [], [])
    reason = json.loads(capsys.readouterr().err)["reason"]
    assert ("The cause." in reason) == is_quoted
    assert recorder.stats.events[0].text.endswith(reason)


def test_a_json_line_has_the_request_id_and_the_exception(log, capsys):
    configure_logging("router", "json")
    log.error("request %s leaves decode-0a1b2c3d", JOB, exc_info=ValueError("two\nlines"))
    line = json.loads(capsys.readouterr().err)
    assert (line["request_id"], line["process"], line["level"]) == ("my-id", "router", "error")
    assert line["exception"] == "ValueError: two\nlines"

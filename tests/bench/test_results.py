"""The arithmetic, on records whose times are exact."""

import random

import pytest

from pdserve.bench.results.format import Record, Run, Slo
from pdserve.bench.results.steadiness import find_growth
from pdserve.bench.results.summary import summarise
from pdserve.bench.results.sweep import Experiment
from pdserve.bench.results.table import describe_sweep
from pdserve.bench.workload.config import LoadConfig, SweepConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError


def test_goodput_counts_requests_that_meet_every_limit():
    def record(**fields):
        good = {"ttft_ms": 100, "tpot_ms": 10, "max_gap_ms": 20, "e2e_ms": 2000, "output_tokens": 4}
        return Record(0, 0, 3.0, 10, 4, **{**good, **fields})

    records = [
        record(),
        record(tpot_ms=None, max_gap_ms=None, output_tokens=1),
        record(ttft_ms=101),
        record(tpot_ms=11, max_gap_ms=3000),
        record(status="refused", ttft_ms=None),
        record(status="failed", ttft_ms=1),
    ]
    summary = summarise(records, Slo(100, 10, 20))
    assert (summary.completed, summary.failed, summary.refused) == (4, 2, 1)
    assert (summary.attainment, summary.goodput_rps, summary.output_tokens_per_s) == (2 / 6, 1, 6.5)
    assert summary.misses == {"ttft_ms": 1, "tpot_ms": 1, "max_gap_ms": 1, "refused": 1, "failed": 1}
    assert (summary.ttft_ms.p50, summary.max_gap_ms.max) == (100, 3000)


def sweep(limit, start, stop_after=None):
    slo, seen = Slo(ttft_ms=100), []

    def run(schedule):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.append(schedule.rate)
        ttft = 50 if schedule.rate <= limit else 500
        records = [Record(0, 0, each.at, 1, 1, ttft_ms=ttft, e2e_ms=1000) for each in schedule.conversations]
        return Run(rate=schedule.rate, summary=summarise(records, slo))

    experiment = Experiment(Workload(WorkloadConfig(), LoadConfig(rate=start)), slo, SweepConfig(sweep=True))
    return experiment.perform(run, label="", simulated=True, settings={})


@pytest.mark.parametrize("start", [0.5, 13, 100])
def test_a_sweep_finds_the_limit_from_either_side(start):
    result = sweep(13.7, start)
    assert 13.7 / 1.05 <= result.sweep.max_rate == result.rate <= 13.7
    assert result.sweep.bracketed


def test_a_sweep_says_when_it_found_no_limit():
    assert sweep(0, 1).sweep.max_rate is None
    endless = sweep(1e9, 100)
    assert not endless.sweep.bracketed
    assert "too short" in endless.warnings[0]


def test_an_interrupted_sweep_keeps_its_runs():
    assert [run.rate for run in sweep(13.7, 1, stop_after=3).sweep.runs] == [1, 2, 4]


def served(schedule, ttft_ms, capacity, error=None):
    status = "failed" if error else "ok"
    records = [
        Record(
            n,
            0,
            each.at,
            1,
            1,
            1,
            status=status,
            error=error,
            ttft_ms=ttft_ms,
            e2e_ms=(n / capacity - each.at) * 1e3,
        )
        for n, each in enumerate(schedule.conversations)
    ]
    for record in records:
        record.e2e_ms = max(record.e2e_ms, 1)
    return Run(rate=schedule.rate, concurrency=None, summary=summarise(records, Slo(100)), requests=records)


def swept(run):
    experiment = Experiment(Workload(WorkloadConfig(), LoadConfig(rate=4)), Slo(100), SweepConfig(sweep=True))
    return experiment.perform(run, label="", simulated=True, settings={})


def test_a_sweep_warns_of_a_rate_above_the_throughput_that_was_ever_reached():
    over = swept(lambda schedule: served(schedule, 1 if schedule.rate < 12 else 999, capacity=10))
    under = swept(lambda schedule: served(schedule, 1 if schedule.rate < 9 else 999, capacity=10))
    assert "too short" in over.warnings[0]
    assert not under.warnings


def test_a_sweep_stops_and_says_so_when_the_server_dies():
    result = swept(
        lambda schedule: served(schedule, 1, 100, "connection refused" if schedule.rate > 4 else None)
    )
    assert [run.rate for run in result.sweep.runs] == [4, 8]
    assert "connection refused" in result.warnings[-1]


def test_a_file_that_cannot_give_the_load_says_so(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text('{"timestamp": 0, "input_length": 5, "output_length": 5}\n' * 3)
    with pytest.raises(UsageError, match="all arrive at once"):
        Workload(WorkloadConfig(trace=str(path)), LoadConfig(rate=1)).schedule()
    short = Workload(WorkloadConfig(trace=str(path)), LoadConfig(rate=1, arrivals="poisson", duration=60))
    assert (short.schedule().requests, short.ran_out) == (3, True)


def queued(schedule, capacity, slo):
    """One request at a time, in order of arrival."""
    records, free = [], 0.0
    for number, each in enumerate(schedule.conversations):
        free = max(free, each.at) + 1 / capacity
        ms = (free - each.at) * 1000
        records.append(Record(number, 0, each.at, 1, 1, 1, ttft_ms=ms, e2e_ms=ms))
    return Run(rate=schedule.rate, summary=summarise(records, slo), requests=records)


def perform(run, slo, load, save=lambda result: None, **search):
    experiment = Experiment(Workload(WorkloadConfig(), load), slo, SweepConfig(**search))
    return experiment.perform(run, label="", simulated=True, settings={}, save=save)


def test_a_growing_queue_is_not_a_pass_and_the_advised_run_shows_it():
    slo = Slo(ttft_ms=5000)

    def measure(seconds):
        load = LoadConfig(arrivals="uniform", duration=seconds)
        return perform(lambda schedule: queued(schedule, 24, slo), slo, load, sweep_rates="20,23,26")

    short = measure(8)
    assert [run.summary.attainment for run in short.sweep.runs] == [1, 1, 1]
    assert (short.sweep.max_rate, short.sweep.bracketed) == (23, True)
    needed = short.sweep.runs[2].growth.needed_s
    assert 60 < needed < 120  # the wait grows by 1/12 s each second, so it reaches the SLO after 60 s
    assert f"--duration {needed}" in short.warnings[0]
    assert measure(needed).sweep.runs[2].summary.attainment < 0.9


def test_a_run_of_a_few_requests_lifetimes_is_too_short_to_judge():
    short, long = (perform(lambda s: judged(s, 1), Slo(100), LoadConfig(rate=rate)) for rate in (100, 10))
    assert "--duration 15" in short.warnings[0]
    assert not long.warnings


@pytest.mark.parametrize(("capacity", "flagged"), [(40, 0), (28, 0), (16, 20)])
def test_random_arrivals_alone_are_not_growth(capacity, flagged):
    slo, found = Slo(ttft_ms=5000), 0
    for seed in range(20):
        schedule = Workload(WorkloadConfig(num_requests=400, seed=seed), LoadConfig(rate=20)).schedule()
        found += find_growth(queued(schedule, capacity, slo).requests, slo) is not None
    assert found == flagged


@pytest.mark.parametrize(
    ("tpot_ms", "grows"),
    [
        (lambda at: 10 + at, True),
        (lambda at: 10 + min(at, 10), False),  # it filled up, and stayed there
        (lambda at: 200 if at > 52 else 10, False),  # one stall
    ],
)
def test_a_batch_that_keeps_growing_is_a_growing_queue(tpot_ms, grows):
    noise = random.Random(0)
    times = [(n / 10, tpot_ms(n / 10) + noise.random()) for n in range(600)]
    records = [Record(0, 0, at, 1, 100, 100, ttft_ms=30, tpot_ms=ms, e2e_ms=100 * ms) for at, ms in times]
    growth = find_growth(records, Slo(tpot_ms=500))
    assert (growth and growth.latency) == ("tpot_ms" if grows else None)


def judged(schedule, share):
    """A run in which that share of the requests meet a TTFT limit of 100 ms."""
    count = len(schedule.conversations)
    records = [
        Record(n, 0, each.at, 1, 1, 1, ttft_ms=50 if n >= count * (1 - share) - 1e-6 else 500, e2e_ms=500)
        for n, each in enumerate(schedule.conversations)
    ]
    summary = summarise(records, Slo(100))
    return Run(rate=schedule.rate, concurrency=schedule.concurrency, summary=summary, requests=records)


@pytest.mark.parametrize("start", [1, 40])
def test_a_sweep_finds_the_highest_concurrency(start):
    result = perform(
        lambda s: judged(s, s.concurrency <= 13), Slo(100), LoadConfig(concurrency=start), sweep=True
    )
    assert (result.sweep.max_concurrency, result.concurrency, result.sweep.max_rate) == (13, 13, None)
    assert describe_sweep(result.sweep, result.slo).endswith("met the SLOs: 13.")


def test_a_concurrency_sweep_sends_enough_requests_for_each_stream():
    result = perform(lambda s: judged(s, 1), Slo(100), LoadConfig(), sweep_concurrency="64,2")
    assert [(run.concurrency, run.summary.requests) for run in result.sweep.runs] == [(2, 200), (64, 640)]
    assert "the limit was not found" in describe_sweep(result.sweep, result.slo)


def test_attainment_that_rises_with_the_load_gets_a_warning():
    shares = {1: 1, 2: 0.8, 3: 0.95, 4: 0.5}
    result = perform(lambda s: judged(s, shares[s.rate]), Slo(100), LoadConfig(), sweep_rates="1,2,3,4")
    assert result.sweep.max_rate == 1
    (warning,) = result.warnings
    assert "not monotonic: 80.0% at 2.00/s, but 95.0% at 3.00/s" in warning


def test_repeats_have_their_own_arrivals_and_give_intervals():
    shares, schedules, saved = iter([0.88, 0.9, 0.92]), [], []

    def run(schedule):
        schedules.append(schedule)
        return judged(schedule, next(shares))

    result = perform(run, Slo(100), LoadConfig(rate=5), saved.append, repeats=3)
    assert len(set(schedules)) == 3
    assert [each.summary.requests for each in saved] == [200, 400, 600]
    assert (result.summary.attainment, [each.attainment for each in result.repeats]) == (
        0.9,
        [0.88, 0.9, 0.92],
    )
    assert result.intervals["attainment"] == pytest.approx((0.8503, 0.9497), abs=1e-4)
    assert result.summary.throughput_rps == pytest.approx(result.repeats[0].throughput_rps)
    assert "cannot tell" in result.warnings[0]

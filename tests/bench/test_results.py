"""The arithmetic, on streams and records whose times are exact."""

import json

import pytest

from pdserve.bench.load.protocol import BadReply, StreamedReply
from pdserve.bench.results.format import Record, Run, Slo
from pdserve.bench.results.summary import summarise
from pdserve.bench.results.sweep import Experiment
from pdserve.bench.workload.config import LoadConfig, SweepConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError


def text(words, finish=None):
    return {"choices": [{"text": words, "finish_reason": finish}]}


def chat(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


def generated(tokens, finish=None):
    return {"text": "", "meta_info": {"completion_tokens": tokens, "finish_reason": finish}}


def read(events, wanted=3):
    reply, record = StreamedReply(), Record(0, 0, 1.0, 10, wanted)
    for now, event in events:
        for byte in f": ping\r\ndata: {json.dumps(event)}\r\n\r\n".encode():
            reply.feed(bytes([byte]), now)
    reply.close(9.0)
    reply.fill(record, 9.0)
    return record.output_tokens, record.ttft_ms, record.second_token_ms, record.tpot_ms, record.max_gap_ms


@pytest.mark.parametrize(
    "events",
    [
        [(2, text("a")), (3, text("b")), (6, text("c", "length"))],
        [(2, text("a")), (3, text("b")), (6, text("c")), (7, text("", "length")), (8, usage(3))],
        [(1.5, text("")), (2, text("a")), (3, text("b")), (6, text("c", "length")), (8, usage(3))],
        [(2, text("")), (3, text("")), (6, text("", "length")), (8, usage(3))],
        [(2, text("")), (3, text("")), (6, text("", "length"))],
        [(2, text("")), (3, text("é")), (6, text("c")), (7, text("", "length")), (8, usage(3))],
        [
            (1.1, chat(role="assistant", content="")),
            (2, chat(reasoning_content="a")),
            (3, chat(content="b")),
            (6, chat(content="c")),
            (7, chat("stop")),
        ],
        [(2, generated(1)), (3, generated(2)), (6, generated(3)), (7, generated(3, {"type": "length"}))],
    ],
)
def test_only_events_with_tokens_are_timed(events):
    assert read(events) == (3, 1000, 1000, 2000, 3000)


def test_several_tokens_in_an_event_share_its_time():
    assert read([(2, text("a")), (6, text("b c d e", "length")), (7, usage(5))], 5) == (
        5,
        1000,
        4000,
        1000,
        4000,
    )


@pytest.mark.parametrize(
    "events",
    [
        [],
        [(2, text("a"))],
        [(2, text("a")), (3, {"error": {"message": "no"}})],
        [(2, generated(1, {"type": "abort", "message": "no"}))],
        [(2, {"choices": 5})],
    ],
)
def test_a_broken_stream_is_not_a_success(events):
    with pytest.raises(BadReply):
        read(events)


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

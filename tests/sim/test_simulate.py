import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from pdserve.bench.results.format import Slo, read_result
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.errors import UsageError
from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Hardware, Layout, PoolConfig
from pdserve.sim.replay import Simulation
from tests.bench.made_up import made_up_profile
from tests.sim import prediction
from tests.sim.suite import estimated_worker


def schedule(rate=None, concurrency=None, **config):
    return Workload(WorkloadConfig(**config), LoadConfig(rate=rate, concurrency=concurrency)).schedule()


def simulate(setup, layout, traffic):
    return Simulation(setup, layout, Slo()).run(traffic)


def plain(**fields):
    """Attention is free, and a message takes 1 ms."""
    return ClusterSpec(
        made_up_profile(key_ns=0, request_ms=3), Hardware(link_gbps=8, link_latency_ms=1), **fields
    )


def test_a_lone_request_takes_its_steps_and_its_messages():
    traffic = schedule(num_requests=1, input_len=1000, output_len=101)
    (record,) = simulate(plain(), Layout(colocated=1, chunked_prefill_size=500), traffic).requests
    assert record.ttft_ms == 3 + 1 + 2 * (5 + 10) + 1
    assert (record.output_tokens, record.tpot_ms, record.max_gap_ms, record.e2e_ms) == (101, 5, 5, 535)


def test_a_hand_off_delays_the_second_token_by_the_last_chunks_bytes():
    traffic = schedule(num_requests=1, input_len=64, output_len=10)
    (record,) = simulate(plain(), Layout(prefill=1, decode=1), traffic).requests
    # 8 MB at 1 GB/s and its acknowledgement, the commit, and a step.
    assert record.second_token_ms == record.max_gap_ms == 8 + 2 + 1 + 5
    assert record.timings.transfer_ms == pytest.approx(10)
    assert (record.timings.prefill_worker, record.timings.decode_worker) == ("prefill-0", "decode-0")


def test_a_long_chunk_stalls_its_neighbours_and_a_short_one_does_not():
    traffic = schedule(rate=2, num_requests=2, input_len=8000, output_len=200)
    gaps = [
        simulate(plain(), Layout(colocated=1, chunked_prefill_size=size), traffic).requests[0].max_gap_ms
        for size in (8192, 500)
    ]
    assert gaps == [5 + 8001 * 0.02, 5 + 501 * 0.02]


def test_next_turns_and_shared_prefixes_hit_the_real_cache():
    traffic = schedule(
        concurrency=1, num_requests=4, turns=2, shared_prefix_len=640, input_len=64, output_len=65
    )
    run = simulate(plain(), Layout(colocated=1), traffic)
    assert [record.cached_tokens for record in run.requests] == [0, 768, 640, 768]


def test_refused_and_oversized_requests_are_misses():
    crowded = plain(routing=RoutingConfig(max_queued_requests=3))
    summary = simulate(crowded, Layout(colocated=1), schedule(num_requests=10)).summary
    assert (summary.completed, summary.refused, summary.attainment) == (3, 7, 0.3)
    small = plain(pool=PoolConfig(max_total_tokens=512))
    (record,) = simulate(small, Layout(colocated=1), schedule(num_requests=1)).requests
    assert (record.status, "limit is 512" in record.error) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(14), 28, 32])
def test_jumping_gives_the_same_records_as_stepping(seed, monkeypatch):
    rng = random.Random(seed)
    prefill, decode, colocated = [(0, 0, 1), (1, 1, 0), (2, 2, 1), (0, 0, 3)][seed % 4]
    layout = Layout(prefill, decode, colocated, rng.choice([64, 512, 8192]))
    pool = PoolConfig(
        max_total_tokens=rng.choice([3000, 50_000]),
        page_size=rng.choice([16, 64]),
        max_running_requests=rng.choice([4, 256]),
        num_reserved_decode_tokens=rng.choice([0, 128]),
    )
    load = rng.choice([{"rate": 2}, {"rate": 30}, {"concurrency": 9}])
    traffic = schedule(
        **load,
        num_requests=30,
        input_len=300,
        output_len=150,
        length_spread=1,
        shared_prefix_len=rng.choice([0, 200]),
        turns=rng.choice([1, 2]),
        seed=seed,
    )
    skipped, skip = [], Scheduler.fast_forward
    monkeypatch.setattr(
        Scheduler, "fast_forward", lambda core, *args: skipped.append(args[0]) or skip(core, *args)
    )
    jumped, stepped = (
        simulate(ClusterSpec(made_up_profile(), pool=pool, jump=jump), layout, traffic)
        for jump in (True, False)
    )
    assert sum(skipped) > 100
    assert jumped.summary.completed == 30
    assert jumped == stepped


@pytest.mark.slow
def test_the_command_writes_a_result_marked_as_simulated(pdserve, tmp_path):
    flags = "--prefill 1 --decode 2 --num-requests 40 --output-len 20 --slo-ttft-ms 100 --sweep --rate 10"
    (profile := tmp_path / "profile").write_bytes(msgspec.json.encode(made_up_profile()))
    printed = pdserve("simulate --profile", profile, flags)["printed"]
    result = read_result(str(tmp_path / "result.json"))
    assert result.simulated and "(simulated)" in printed
    assert result.sweep.bracketed and 10 < result.sweep.max_rate < 50
    assert [worker.role for worker in result.workers] == ["prefill", "decode", "decode"]
    for words, message in [
        (["--profile nonesuch"], "there is no profile"),
        (["--profile", tmp_path / "result.json"], "is not a profile"),
        (["--profile", profile, "--chunked-prefill-size 0"], "makes no sense"),
        (["--profile", profile, "--max-total-tokens 5"], "less than one page"),
    ]:
        with pytest.raises(UsageError, match=message):
            pdserve("simulate", *words)


@pytest.mark.slow
def test_the_shipped_profile_predicts_real_h100_runs():
    measured = json.loads(Path(__file__).with_name("h100_runs.json").read_text())
    pairs = list(prediction.compare("h100-8b", measured))
    assert len(pairs) == 9
    for real, simulated in pairs:
        assert simulated["throughput_rps"] == pytest.approx(real["throughput_rps"], rel=0.10)
        for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
            assert (simulated[name] or 0) == pytest.approx(real[name] or 0, rel=0.15)


def test_unpaced_workers_share_the_replies_evenly_long_before_they_are_full():
    worker = estimated_worker("8b")
    setup = ClusterSpec(worker.profile, models={"colocated": worker})
    traffic = schedule(rate=40, num_requests=900, input_len=1200, output_len=250, length_spread=0.9)
    run = simulate(setup, Layout(colocated=8, chunked_prefill_size=2048), traffic)
    counts = Counter(record.timings.decode_worker for record in run.requests)
    assert len(counts) == 8 and max(counts.values()) < 1.3 * min(counts.values())

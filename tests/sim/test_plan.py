import math
import time

import msgspec
import pytest

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError
from pdserve.sim import planner
from pdserve.sim.arithmetic import Arithmetic
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Hardware, Layout
from pdserve.sim.parallel import shard_profile
from pdserve.sim.planner import Outcome, probe
from pdserve.sim.profile import ModelShape
from pdserve.sim.replay import Simulation
from pdserve.sim.verdict import conclude
from tests.bench.made_up import made_up_profile

SETUP = ClusterSpec(made_up_profile())


def workload(**config):
    return Workload(WorkloadConfig(**config), LoadConfig())


@pytest.mark.parametrize(
    ("layout", "link_gbps", "stage"),
    [
        (Layout(1, 1), 400, "prefill"),
        (Layout(1, 1), 10, "link"),
        (Layout(colocated=1, chunked_prefill_size=512), 400, "step time"),
    ],
)
def test_a_ceiling_is_just_above_what_a_saturated_cluster_serves(layout, link_gbps, stage):
    setup = ClusterSpec(made_up_profile(), Hardware(link_gbps=link_gbps))
    traffic = workload(num_requests=200, input_len=2000, output_len=8).schedule()
    ceiling = Arithmetic(setup, traffic, Slo(), layout.workers).ceiling(layout)
    assert ceiling.stage == stage
    assert (
        0.85 * ceiling.rate
        < Simulation(setup, layout, Slo()).run(traffic).summary.throughput_rps
        < ceiling.rate
    )


@pytest.mark.parametrize(
    ("layout", "rate", "slo", "stage"),
    [
        (Layout(1, 1), 100, Slo(ttft_ms=200), "prefill"),
        (Layout(1, 1), 10, Slo(itl_ms=10), "hand-off gap"),
        (Layout(1, 1), 15, Slo(tpot_ms=5.5), "decode"),
        (Layout(colocated=1), 10, Slo(itl_ms=20), "chunks stall decodes"),
    ],
)
def test_a_failed_trial_names_the_limiting_stage(layout, rate, slo, stage):
    traffic = workload(num_requests=60, input_len=2000, output_len=100).schedule(rate)
    assert probe(SETUP, layout, traffic, slo) == Outcome(False, stage)


@pytest.mark.parametrize(
    ("split_limit", "command"),
    [
        (40.0, "pdserve up m --prefill 3 --decode 1 --chunked-prefill-size 2048"),
        pytest.param(20.0, "pdserve up m --colocated 4 --chunked-prefill-size 384", marks=pytest.mark.slow),
    ],
)
def test_the_search_finds_the_best_of_each_kind(monkeypatch, split_limit, command):
    limits = {Layout(0, 0, 4, 384): 30.0, Layout(0, 0, 4, 512): 26.0, Layout(3, 1, 0, 2048): split_limit}

    def known(setup, layout, schedule, slo):
        return Outcome(schedule.rate <= limits.get(layout, 11.0), "made up")

    monkeypatch.setattr(planner, "probe", known)
    slo = Slo(ttft_ms=1000)
    search = planner.CapacityPlanner(SETUP, workload(num_requests=100), slo, gpus=4, seconds=200, jobs=2)
    search.run(time.monotonic(), print)
    plan = conclude(search, slo, "profile", "m", [])
    assert (plan.command, plan.warnings) == (command, [])
    for candidate in plan.candidates:
        truth, found = limits.get(candidate.layout, 11.0) / 4, candidate.short_run
        assert found.at_least <= truth < found.below
    assert plan.goodput_per_gpu >= max(limits.values()) / 4 / 1.03


def test_long_runs_overrule_short_ones(monkeypatch):
    def known(setup, layout, schedule, slo):
        limits = {512: 20.0 if schedule.requests <= 100 else 10.0, 256: 15.0} if layout.colocated else {}
        return Outcome(schedule.rate <= limits.get(layout.chunked_prefill_size, 0), "made up")

    monkeypatch.setattr(planner, "probe", known)
    monkeypatch.setattr(planner, "MOST_REQUESTS", 100)
    monkeypatch.setattr(planner, "COLOCATED_CHUNKS", (256, 512))
    slo = Slo(ttft_ms=1000)
    search = planner.CapacityPlanner(SETUP, workload(), slo, gpus=1, seconds=200, jobs=1)
    search.run(time.monotonic(), print)
    plan = conclude(search, slo, "profile", "m", [])
    assert (plan.best.chunked_prefill_size, plan.goodput_per_gpu) == (256, pytest.approx(15, rel=0.03))


@pytest.mark.slow
def test_one_failure_speaks_for_weaker_layouts(monkeypatch):
    def known(setup, layout, schedule, slo):
        if layout.colocated or schedule.rate > 6 * layout.prefill:
            return Outcome(False, "prefill")
        return Outcome(schedule.rate <= 2 * layout.decode, "decode")

    monkeypatch.setattr(planner, "probe", known)
    monkeypatch.setattr(planner, "ROUGH_TOLERANCE", math.inf)
    search = planner.CapacityPlanner(
        SETUP, workload(num_requests=100), Slo(ttft_ms=1000), 8, seconds=200, jobs=1
    )
    search.run(time.monotonic(), print)
    splits = [each for each in search.screened if each.layout.prefill]
    best = max(splits, key=lambda each: each.low)
    assert (best.layout.prefill, best.low) == (2, pytest.approx(12, rel=0.03))
    assert sum(not each.probes for each in splits) > 3


@pytest.fixture
def plan(pdserve, tmp_path):
    (tmp_path / "profile").write_bytes(msgspec.json.encode(made_up_profile()))
    return lambda flags: pdserve("plan --profile", tmp_path / "profile", flags)


def test_a_slow_link_means_do_not_split(plan):
    result = plan("--gpus 2 --link-gbps 2 --num-requests 30 --output-len 8 --slo-ttft-ms 200 --slo-itl-ms 30")
    assert result["verdict"].startswith("Do not split")
    assert result["printed"].splitlines()[-1] == result["command"]
    assert result["command"].startswith("pdserve up made-up --colocated 2 --chunked-prefill-size")
    assert result["command"].endswith(" --device cuda")
    splits = [each for each in result["candidates"] if each["layout"]["prefill"]]
    assert all(each["ceiling_per_gpu"] == pytest.approx(250e6 / 128e6 / 2) for each in splits)


def test_an_slo_that_an_idle_cluster_misses_needs_no_simulation(plan):
    result = plan("--gpus 64 --input-len 8000 --slo-ttft-ms 100")
    assert result["command"] is None
    assert "prefill, even when idle" in result["verdict"]
    with pytest.raises(UsageError, match="needs an SLO"):
        plan("--gpus 2")


@pytest.mark.parametrize("rate", [1, 50])
def test_an_excerpt_has_both_loads_of_a_slow_swing(rate):
    swinging = workload(input_len=800, swing_input_len=20, swing_seconds=3600)
    lengths = [each.turns[0].new_tokens for each in swinging.excerpt(200).schedule(rate).conversations]
    assert 80 < lengths.count(20) < 120 and lengths.count(20) + lengths.count(800) == 200
    assert {each.turns[0].new_tokens for each in swinging.schedule(rate).conversations} == {800}


def test_an_excerpt_draws_on_the_whole_trace(tmp_path):
    rows = (f'{{"timestamp": {n * 1000}, "input_length": {n + 1}, "output_length": 1}}\n' for n in range(800))
    (tmp_path / "trace").write_text("".join(rows))
    taken = workload(trace=str(tmp_path / "trace")).excerpt(16).schedule().conversations
    assert [each.at for each in taken] == list(range(16))
    assert [each.turns[0].new_tokens for each in taken[::2]] == list(range(50, 800, 100))


def test_a_tensor_parallel_worker_divides_the_work_and_pays_for_its_collectives():
    shape = ModelShape(layers=10, heads=8, kv_heads=2, hidden_bytes=10_000, weight_bytes=10**10)
    hardware = Hardware(tp_size=4, collective_gbps=800, collective_us=20)
    sharded = shard_profile(made_up_profile(shape=shape), hardware)
    collectives = 2 * 10 * (0.02 + 256 * 1.5 * 10_000 / 100e6)
    # Two KV heads are read by four ranks no faster than by two.
    assert sharded.steps.step_ms(256, 10**5, []) == pytest.approx(0.26 + 4.74 / 4 + collectives + 4 / 2)
    assert sharded.pool_tokens == 2 * (400_000 + 0.75 * 10**10 / 125_000)
    with pytest.raises(UsageError, match="does not divide 8 heads"):
        shard_profile(made_up_profile(shape=shape), Hardware(tp_size=3))
    with pytest.raises(UsageError, match="not a multiple of --tp-size 4"):
        planner.CapacityPlanner(ClusterSpec(sharded, hardware), workload(), Slo(ttft_ms=1), 6, 1, 1)

    slo = Slo(ttft_ms=100)
    search = planner.CapacityPlanner(
        ClusterSpec(sharded, hardware), workload(num_requests=100, output_len=8), slo, 4, 200, 1
    )
    search.run(time.monotonic(), lambda line: None)
    plan = conclude(search, slo, "made-up", "MODEL", sharded.worker_flags)
    assert "--colocated 1 " in plan.command and plan.command.endswith("--tp-size=4")
    assert 4 * plan.goodput_per_gpu == max(bracket.low for bracket in search.screened) > 0

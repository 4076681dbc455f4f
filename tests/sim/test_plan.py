import time

import msgspec
import pytest

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.errors import UsageError
from pdserve.sim.catalog import Catalog
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Hardware, Layout, Parallel, PoolConfig
from pdserve.sim.parallel import shard_profile
from pdserve.sim.planning import trials
from pdserve.sim.planning.candidates import Candidates, Family, Kind
from pdserve.sim.planning.planner import Planner, PlanQuestion
from pdserve.sim.planning.search import finalists
from pdserve.sim.planning.trials import Outcome, cell_of, probe
from pdserve.sim.planning.verdict import choose
from pdserve.sim.profile import ModelShape
from pdserve.sim.replay import Simulation
from pdserve.sim.sources import Sources
from tests.bench.made_up import made_up_profile
from tests.sim.estimated import catalog_of

SETUP, ONE = ClusterSpec(made_up_profile()), Parallel()
SLO = Slo(ttft_ms=1000)


def workload(**config):
    return Workload(WorkloadConfig(**config), LoadConfig())


def made_up(**hardware):
    return Catalog(Sources("m", Hardware(**hardware), {ONE: made_up_profile()}), PoolConfig())


def saturate(catalog, family, layout, traffic):
    """The ceiling of a deployment, and what it serves when every request comes at once."""
    layouts = [family.ranks, family.prefill_ranks or family.ranks]
    candidates = Candidates(catalog, HostCacheConfig(), layouts, traffic, Slo(), 8)
    sets = layout.in_sets(family.parallel)
    run = Simulation(candidates.setup(family), sets, Slo()).run(traffic)
    return candidates.bound(family, sets), run.summary.throughput_rps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "link_gbps", "stage"),
    [
        (Layout(1, 1), 400, "prefill"),
        (Layout(1, 1), 10, "link"),
        (Layout(colocated=1, chunked_prefill_size=512), 400, "step time"),
    ],
)
def test_a_ceiling_is_just_above_what_a_saturated_cluster_serves(layout, link_gbps, stage):
    family = Family(ONE, ONE if layout.prefill else None, layout.chunked_prefill_size, "fixed")
    traffic = workload(num_requests=200, input_len=2000, output_len=8).schedule()
    bound, served = saturate(made_up(link_gbps=link_gbps), family, layout, traffic)
    assert bound.stage == stage
    assert 0.85 * bound.ceiling < served < bound.ceiling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks"),
    [("9b-hybrid", ONE), ("20b-window", ONE), ("8b", Parallel(pp_size=2)), ("30b-a3b", Parallel(2, 2, 2))],
)
def test_so_it_is_for_other_caches_and_layouts(model, ranks):
    traffic = workload(num_requests=120, input_len=3000, output_len=3).schedule()
    bound, served = saturate(
        catalog_of(model), Family(ONE, ranks, 2048, "fixed"), Layout(1, 1, 0, 2048), traffic
    )
    assert 0.85 * bound.ceiling < served < 1.02 * bound.ceiling


def test_a_layout_with_no_pipeline_is_always_a_finalist():
    """The pipeline has the higher ceiling, but misses this ITL limit at nearly any rate."""
    traffic = Workload(WorkloadConfig(8192, 256, num_requests=1), LoadConfig()).schedule()
    layouts = [Parallel(tp_size=8, ep_size=8, pp_size=2), Parallel(tp_size=16, ep_size=16)]
    found = Candidates(catalog_of("671b"), HostCacheConfig(), layouts, traffic, Slo(5000, None, 100), 16)
    assert [each.family.ranks for each in finalists(found, Kind(False, "adaptive"), 16, 1)] == layouts


@pytest.mark.parametrize("itl_ms", [15, 22, 30])
def test_pacing_has_a_ceiling_as_high_as_any_fixed_chunk_sizes(itl_ms):
    """A lower one would rule co-located workers out with no simulation."""
    traffic = workload(num_requests=1, output_len=256).schedule()
    found = Candidates(catalog_of("8b"), HostCacheConfig(), [ONE], traffic, Slo(itl_ms=itl_ms), 1)
    fixed = max(found.capacity(ONE, chunk, "colocated", False).ceiling for chunk in range(128, 1025, 32))
    assert found.capacity(ONE, 8192, "colocated", True).ceiling >= 0.99 * fixed


@pytest.mark.parametrize(
    ("layout", "rate", "slo", "stage"),
    [
        (Layout(1, 1), 100, Slo(ttft_ms=200), "prefill"),
        (Layout(1, 1), 10, Slo(itl_ms=10), "hand-off gap"),
        (Layout(1, 1), 15, Slo(tpot_ms=5.5), "decode"),
        (Layout(colocated=1), 10, Slo(itl_ms=20), "chunks stall decodes"),
        (Layout(1, 1), 40, Slo(ttft_ms=60_000), "a growing queue"),
    ],
)
def test_a_failed_trial_names_the_limiting_stage(layout, rate, slo, stage):
    traffic = workload(num_requests=60, input_len=2000, output_len=100).schedule(rate)
    assert probe(SETUP, layout, traffic, slo) == Outcome(False, stage)


@pytest.mark.parametrize(
    ("sets", "decoding", "cell"),
    [
        (Layout(3, 5), 100, Layout(3, 5)),
        (Layout(32, 64), 4.5, Layout(2, 4)),
        (Layout(2, 14), 2, Layout(1, 7)),
        (Layout(96, 32), 0.3, Layout(9, 3)),
        (Layout(colocated=500), 100, Layout(colocated=16)),
        (Layout(colocated=1), 0.3, Layout(colocated=1)),
    ],
)
def test_a_cell_keeps_the_pools_ratio(sets, decoding, cell):
    assert cell_of(sets, decoding) == cell


def plan_with(monkeypatch, passes, traffic=None, jobs=2, **question):
    """`passes` stands in for the simulations, which get the whole cluster."""

    def known(setup, sets, schedule, slo, is_steady):
        return Outcome(passes(sets, setup.routing.placement, schedule), "made up", lifetimes=99)

    monkeypatch.setattr(trials, "probe", known)
    monkeypatch.setattr(trials, "cell_of", lambda sets, decoding: sets)
    asked = PlanQuestion(traffic or workload(num_requests=100), SLO, **question)
    return Planner(made_up(), HostCacheConfig(), asked, 200, jobs).plan(time.monotonic(), [], print)


@pytest.mark.parametrize(
    ("best", "command"),
    [
        (
            (Layout(3, 1, 0, 2048), "fixed"),
            "--prefill 3 --decode 1 --chunked-prefill-size 2048 --placement fixed",
        ),
        ((Layout(0, 0, 4), "adaptive"), "--colocated 4 --chunked-prefill-size 8192 --placement adaptive"),
    ],
)
def test_the_search_finds_the_best_of_every_kind(monkeypatch, best, command):
    limits = {(Layout(0, 0, 4, 1024), "fixed"): 100.0, best: 110.0}
    plan = plan_with(
        monkeypatch, lambda sets, mode, schedule: schedule.rate <= limits.get((sets, mode), 90), gpus=4
    )
    assert plan.command == f"pdserve up m {command} --slo-ttft-ms 1000"
    assert len({(bool(each.prefill_ranks), each.placement) for each in plan.candidates if each.seen}) == 4
    for each in plan.candidates:
        truth, found = limits.get((each.layout, each.placement), 90) / 4, each.short_run
        assert found.at_least <= min(truth, each.ceiling_per_gpu) <= found.below
    assert plan.goodput_per_gpu >= 110 / 4 / 1.03


@pytest.mark.slow
def test_a_search_that_ran_out_of_time_does_not_advise_against_what_it_never_tried(monkeypatch):
    plan = plan_with(monkeypatch, lambda sets, mode, schedule: schedule.rate < 10 * sets.colocated, gpus=2)
    assert plan.verdict.startswith("Do not split")
    for each in plan.candidates:
        each.short_run.below = each.ceiling_per_gpu
    choose(plan, is_complete=False)
    assert plan.verdict.startswith("Best so far")
    plan.candidates = [each for each in plan.candidates if not each.seen]
    choose(plan, is_complete=False)
    assert plan.verdict.startswith("No answer: time ran out")


@pytest.mark.slow
def test_long_runs_overrule_short_ones(monkeypatch):
    def passes(sets, mode, schedule):
        limits = {2048: 30.0 if schedule.requests <= 100 else 20.0, 1024: 25.0}
        return schedule.rate <= limits.get(sets.chunked_prefill_size, 0)

    monkeypatch.setattr(trials, "MOST_REQUESTS", 100)
    plan = plan_with(monkeypatch, passes, workload(), gpus=1, placement="fixed")
    assert (plan.best.chunked_prefill_size, plan.goodput_per_gpu) == (1024, pytest.approx(25, rel=0.03))


def test_one_failure_speaks_for_weaker_layouts(monkeypatch):
    def known(setup, sets, schedule, slo, is_steady):
        return Outcome(schedule.rate <= 30 * (sets.chunked_prefill_size / 8192) ** 0.1, "prefill")

    monkeypatch.setattr(trials, "probe", known)
    asked = PlanQuestion(workload(num_requests=100), SLO, gpus=1, placement="fixed")
    lines = []
    plan = Planner(made_up(), HostCacheConfig(), asked, 200, 1).plan(time.monotonic(), [], lines.append)
    assert (plan.best.chunked_prefill_size, plan.goodput_per_gpu) == (8192, pytest.approx(30, rel=0.03))
    assert len({line.partition(", at ")[0] for line in lines}) < len(plan.candidates)


@pytest.mark.slow
@pytest.mark.parametrize(("each", "needed"), [(20, 15), (34, 9)])
def test_the_gpus_for_a_rate_are_the_fewest_that_pass(monkeypatch, each, needed):
    def passes(sets, mode, schedule):
        return schedule.rate <= each * sets.colocated + 0.7 * each * (sets.prefill + sets.decode)

    plan = plan_with(monkeypatch, passes, rate=300, placement="fixed")
    assert (plan.gpus, plan.best.colocated) == (needed, needed)
    assert f"serves 300 requests/s on {needed} GPUs. The best split needs " in plan.verdict


@pytest.fixture
def plan(pdserve, tmp_path):
    (tmp_path / "profile").write_bytes(msgspec.json.encode(made_up_profile()))
    return lambda *flags: pdserve("plan --profile", tmp_path / "profile", *flags)


@pytest.mark.slow
def test_a_slow_link_means_do_not_split(plan, tmp_path):
    flags = "--gpus 2 --link-gbps 2 --num-requests 30 --output-len 8 --slo-ttft-ms 200 --slo-itl-ms 30"
    result = plan(flags, "--placement fixed --plot", tmp_path / "plan.png")
    assert result["verdict"].startswith("Do not split")
    assert result["printed"].splitlines()[-1] == result["command"]
    assert result["command"].startswith("pdserve up made-up --colocated 2 --chunked-prefill-size")
    assert " --device cuda" in result["command"]
    splits = [each for each in result["candidates"] if each["layout"]["prefill"]]
    assert splits and all(each["ceiling_per_gpu"] == pytest.approx(250e6 / 128e6 / 2) for each in splits)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    # A lone user's steps take 5 ms and a little more.
    assert all(190 < side[0]["user_tokens_per_s"] < 200 for side in [result["frontier"]["split"]])


def test_an_slo_that_an_idle_cluster_misses_needs_no_simulation(plan):
    for question in ("--gpus 64", "--rate 5"):
        result = plan(question, "--input-len 8000 --slo-ttft-ms 100")
        assert result["command"] is None
        assert "prefill, even when idle" in result["verdict"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 2", "needs an SLO"),
        ("--gpus 2 --rate 3 --slo-ttft-ms 9", "no --gpus"),
        ("--rate nan --slo-ttft-ms 9", "positive number"),
        ("--gpus 2 --tp-size 4 --slo-ttft-ms 9", "more than 2 GPUs"),
        (
            "--gpus 4 --model-path 671b --slo-ttft-ms 9",
            "does not fit a worker of up to 4 x H100: give at least 16",
        ),
        ("--tp-size 8 --model-path 671b --slo-ttft-ms 9", "leaves no room for KV on the H100"),
        ("--model-path 20b-window --moe-a2a-backend nixl --slo-ttft-ms 9", "not compiled for the sizes"),
        ("--tp-size 1 --max-total-tokens 9000000 --slo-ttft-ms 9", "no layout has memory"),
    ],
)
def test_a_question_with_no_answer_is_refused(pdserve, flags, message):
    with pytest.raises(UsageError, match=message):
        pdserve("plan", flags)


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
    hardware, profile = Hardware(collective_gbps=800, collective_us=20), made_up_profile(shape=shape)
    sharded = shard_profile(profile, 4, hardware)
    collectives = 2 * 10 * (0.02 + 256 * 1.5 * 10_000 / 100e6)
    # Two KV heads are read by four ranks no faster than by two.
    assert sharded.steps.step_ms(256, 10**5, []) == pytest.approx(0.26 + 4.74 / 4 + collectives + 4 / 2)
    assert sharded.pool_tokens == 2 * (400_000 + 0.75 * 10**10 / 125_000)
    with pytest.raises(UsageError, match="does not divide 8 heads"):
        shard_profile(profile, 3, hardware)

    catalog = Catalog(Sources("m", hardware, {ONE: profile}), PoolConfig())
    asked = PlanQuestion(
        workload(num_requests=100, output_len=8), Slo(ttft_ms=100), 4, ranks=Parallel(4), is_quick=True
    )
    plan = Planner(catalog, HostCacheConfig(), asked, 200, 1).plan(time.monotonic(), [], print)
    assert plan.command.startswith("pdserve up m --colocated 1 --tp-size 4 ")
    assert "the step times of TP4, scaled from those of one GPU" in plan.assumed

"""Simulated workers with several ranks, other caches, or drafts."""

from dataclasses import replace
from statistics import fmean

import pytest
from msgspec import structs

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout, Parallel
from pdserve.sim.estimate.efficiency import Efficiency, load_calibration
from pdserve.sim.replay import Simulation
from tests.sim.estimated import catalog_of

ONE = Parallel()


def simulate(model, sets, parallel=ONE, slo=None, jump=True, load=None, **traffic):
    catalog = catalog_of(model) if isinstance(model, str) else model
    worker = catalog.worker(parallel, sets.chunked_prefill_size)
    routing = RoutingConfig(placement="adaptive" if slo else "fixed")
    models = dict.fromkeys(sets.pools, worker)
    setup = ClusterSpec(worker.profile, catalog.sources.hardware, routing=routing, jump=jump, models=models)
    schedule = Workload(WorkloadConfig(**traffic), LoadConfig(**load or {})).schedule()
    return Simulation(setup, sets, slo or Slo()).run(schedule)


def test_a_prompt_in_one_attention_set_stalls_the_other():
    traffic = {"num_requests": 2, "input_len": 8000, "output_len": 150, "load": {"rate": 2}}
    apart, together = (
        simulate("30b-a3b", Layout(colocated=2), each, **traffic) for each in (ONE, Parallel(2, 2, 2))
    )
    assert len({record.timings.decode_worker for record in together.requests}) == 2
    assert apart.requests[0].max_gap_ms < 10 and together.requests[0].max_gap_ms > 80


def test_pacing_keeps_the_other_sets_decodes_within_their_limit(monkeypatch):
    """With the measured host, no step with a chunk would be short enough, so this host is a fast one."""
    measured = load_calibration()
    launches = {name: 1.0 for name in Efficiency.__struct_fields__ if name.startswith("launch_")}
    fast = structs.replace(measured, efficiency=structs.replace(measured.efficiency, **launches))
    monkeypatch.setattr("pdserve.sim.catalog.load_calibration", lambda: fast)
    traffic = {"num_requests": 24, "input_len": 8000, "output_len": 100, "load": {"rate": 3}}
    run = simulate("30b-a3b", Layout(colocated=2), Parallel(2, 2, 2), Slo(5000, None, 70), **traffic)
    assert run.summary.attainment > 0.8


def test_adaptive_placement_gives_no_prompt_to_a_decode_worker_with_attention_sets():
    traffic = {"num_requests": 24, "input_len": 100, "output_len": 50, "load": {"rate": 3}}
    run = simulate("30b-a3b", Layout(2, 2), Parallel(2, 2, 2), Slo(5000, None, 70), **traffic)
    assert all(record.timings.prefill_worker.startswith("prefill") for record in run.requests)
    assert run.summary.attainment == 1


def test_sets_that_are_left_out_still_delay_the_others():
    def tpot(sets):
        traffic = {"num_requests": 16 * sets, "output_len": 40, "input_len": 2000, "load": {"rate": 2 * sets}}
        return simulate("30b-a3b", Layout(colocated=sets), Parallel(8, 8, 8), **traffic).summary.tpot_ms.mean

    alone = catalog_of("30b-a3b").worker(Parallel(8, 8, 8), 8192).step_ms(2, 4000, [])
    whole = tpot(8)
    assert whole > 1.4 * alone and tpot(2) == pytest.approx(whole, rel=0.35)


def test_a_pipeline_overlaps_one_prompts_chunks_but_not_one_requests_tokens():
    traffic = {"num_requests": 1, "input_len": 32768, "output_len": 5}
    whole, staged = (
        simulate("9b-hybrid", Layout(0, 0, 1, 2048), each, **traffic).requests[0]
        for each in (ONE, Parallel(pp_size=4))
    )
    assert 2.5 < whole.ttft_ms / staged.ttft_ms < 4
    assert staged.tpot_ms == pytest.approx(whole.tpot_ms, rel=0.05)


@pytest.mark.parametrize(
    ("model", "megabytes"),
    [
        ("8b", 4096 * 0.131072),
        ("20b-window", (4096 + 128) * 0.024576),  # only the window of every other layer
        ("9b-hybrid", 4096 * 0.032768 + 52.7),  # a quarter of the layers, and the state
    ],
)
def test_a_hand_off_carries_what_the_cache_keeps(model, megabytes):
    run = simulate(
        catalog_of(model, link_gbps=0.8), Layout(1, 1), num_requests=1, input_len=4096, output_len=2
    )
    seconds = run.workers[0].link_busy_share * run.summary.duration_s
    assert 100 * seconds == pytest.approx(megabytes, rel=0.02)


def test_a_jump_stops_where_a_window_fills():
    traffic = {"num_requests": 3, "input_len": 10, "output_len": 600}
    jumped, stepped = (
        simulate("20b-window", Layout(colocated=1), jump=each, **traffic) for each in (True, False)
    )
    for name in "e2e_ms", "max_gap_ms":  # the two round differently, by up to a microsecond
        found, expected = ([getattr(each, name) for each in run.requests] for run in (jumped, stepped))
        assert found == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_speculation_gains_what_its_acceptance_says(algorithm):
    config = SpeculationConfig(algorithm, speculative_num_draft_tokens=3)

    def tpot(acceptance, config):
        catalog = catalog_of("9b-hybrid", config, serving={"speculative_acceptance": acceptance})
        run = simulate(catalog, Layout(1, 1), num_requests=4, input_len=64, output_len=500)
        return fmean(record.tpot_ms for record in run.requests), catalog.worker(ONE, 8192)

    plain, _ = tpot(None, None)
    drafting, model = tpot(0.7, replace(config, disable_adaptive_speculation=True))
    assert drafting == pytest.approx(model.step_ms(4, 1200, [], 3) / (1 + 0.7 + 0.49 + 0.343), rel=0.06)
    assert drafting < 0.75 * plain
    assert tpot(0.0, config)[0] == pytest.approx(plain, rel=0.06)  # the real policy stops drafting


def test_the_command_gives_each_pool_its_layout(pdserve):
    sizes = "--tp-size 16 --ep-size 16 --decode-attn-dp-size 16 --two-batch-overlap-in decode"
    result = pdserve("simulate --model-path 671b --gpu h200 --num-requests 2 --output-len 2", sizes)
    assert result["label"].startswith("1 prefill (TP16 EP16) + 1 decode (TP16 DP16 EP16 overlap)")
    assert (len(result["workers"]), result["summary"]["completed"]) == (17, 2)
    assert "Measured: our kernels' efficiency" in result["printed"]
    assert "collectives between hosts of 40 us" in result["settings"]["assumed"]

"""Step times and memory from a config alone."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.models.experts.sizes import rank_share
from pdserve.models.shapes import SHAPES
from pdserve.sim.config import Hardware, Parallel, PoolConfig
from pdserve.sim.estimate import calibration
from pdserve.sim.estimate.cards import CARDS, card_of, load_card
from pdserve.sim.estimate.collectives import Collectives
from pdserve.sim.estimate.efficiency import load_calibration
from pdserve.sim.estimate.work import RankWork
from pdserve.sim.profile import load_profile
from tests.sim import suite
from tests.sim.estimated import catalog_of

CALIBRATION, ONE = load_calibration(), Parallel()
DECODE_72 = Parallel(72, 72, 72, ep_num_redundant_experts=32, enable_two_batch_overlap=True)


def worker(model, parallel=ONE, **flags):
    return catalog_of(model, **flags).worker(parallel, 8192)


def estimated(model, parallel=ONE, **flags):
    """Also where a profile comes with pdserve."""
    catalog = catalog_of(model, **flags)
    catalog.sources.profiles.clear()
    return catalog.worker(parallel, 8192)


@pytest.mark.parametrize("measured", CALIBRATION.measurements, ids=lambda each: each.case)
def test_estimates_are_within_a_fifth_of_every_measured_step(measured):
    found = calibration.errors(measured, calibration.work_of(measured), CALIBRATION.efficiency)
    assert len(found) >= 12 and max(map(abs, found)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("case", suite.MEASURED)
def test_the_standard_suite_was_not_in_the_fit_and_is_within_a_fifth(case):
    assert max(map(abs, suite.errors(case))) < 0.2


def test_the_estimated_pool_is_near_the_real_one():
    tokens = suite.estimated_worker("8b").cache(PoolConfig()).tokens
    assert tokens == pytest.approx(load_profile("h100-8b").pool_tokens, rel=0.03)


def test_the_script_compares_a_deployment_with_the_estimate(tmp_path, capsys):
    row = {"id": "a_c1_b", "model_path": "meta-llama/Llama-3.1-8B-Instruct", "system": "h100_sxm"}
    row |= {"mode": "agg", "isl": 128, "osl": 512, "silicon_ttft_ms": 9, "silicon_tpot_ms": 10.5}
    blanks = ("precision", "tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size", "decode_num_workers")
    row |= dict.fromkeys(blanks, "")
    (path := tmp_path / "runs.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/check-planner.py"))["deployments_table"](path)
    assert re.search(r"H100, dense \| 1 \| -[45]\d%", capsys.readouterr().out)  # its step takes about 5.4 ms


def test_sglangs_deepseek_deployment_is_matched_given_its_dispatch():
    """lmsys.org/blog/2025-05-05-large-scale-ep measured 2,785 and 6,288 tokens/s a GPU."""
    catalog = catalog_of("671b", assume_deepep=True)
    decode, prefill = (catalog.worker(each, 512) for each in (DECODE_72, Parallel(32, 32, 32, 1, 32, True)))
    assert 256e3 / decode.step_ms(256, 256 * 2000, []) == pytest.approx(2785, rel=0.35)
    assert 16384e3 / prefill.step_ms(0, 0, [(4096, 0)] * 4) == pytest.approx(6288, rel=0.35)


def test_each_kind_of_cache_grows_as_it_should(tmp_path):
    indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    sparse = SHAPES["671b"] | indexer | {"architectures": ["DeepseekV32ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(sparse))

    def growth(model, parallel=ONE):
        """What a token of context costs far out, over what it costs at the start."""
        step = worker(model, parallel).profile.steps.step_ms
        return (step(1, 60_100, []) - step(1, 60_000, [])) / (step(1, 100, []) - step(1, 0, []))

    assert growth("16b-mla") == pytest.approx(1)
    assert growth("20b-window") == pytest.approx(0.5)  # every other layer has a window
    assert growth(tmp_path, Parallel(32, 32, 32)) < 0.25  # only the indexer reads on
    hybrid = worker("9b-hybrid")
    assert hybrid.cache(PoolConfig()).layout.state_pages == pytest.approx(52.7 / 2.1, rel=0.1)  # MB each
    # 24 layers read 2 MB of state each, and write it every fourth token, at no more than 3.35 TB/s.
    assert 0.019 < hybrid.profile.steps.mixed_row_us / 1000 < 0.04


def test_packed_weights_take_less_memory_and_less_time(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPES["8b"] | {"quantization_config": {"quant_method": "awq"}})
    )
    models = [estimated("8b"), estimated("8b", serving={"quantization": "fp8"}), estimated(tmp_path)]
    steps, pages = zip(
        *((each.step_ms(1, 100, []), each.cache(PoolConfig()).pages) for each in models), strict=True
    )
    assert steps[0] > 1.3 * max(steps[1:]) and pages[0] < pages[1] < pages[2]


@pytest.mark.parametrize("parallel", [Parallel(16), Parallel(32, 8, 32), DECODE_72])
def test_a_ranks_weights_are_those_that_a_worker_counts(parallel):
    model = catalog_of("671b").sources.model
    config = EngineConfig(**vars(parallel))
    counted = model.shape.weight_bytes * rank_share(ModelConfig(), model.spec, config)
    assert RankWork(model, parallel).weight_bytes == pytest.approx(counted, rel=0.03)


def test_latents_are_copied_on_each_rank_and_heads_are_divided():
    assert worker("671b", Parallel(16)).cache(PoolConfig()).rank_share == 1
    assert worker("8b", Parallel(4, pp_size=2)).cache(PoolConfig()).rank_share == 1 / 8
    assert worker("8b", Parallel(16)).cache(PoolConfig()).rank_share == 1 / 8  # it has 8 KV heads


def test_collectives_follow_the_given_figures():
    hardware = Hardware(collective_gbps=800, collective_us=10, link_gbps=80, network_collective_us=50)
    dense, size = catalog_of("8b").sources.model, 1000 * 8192

    def of_chunks(parallel):
        return Collectives(RankWork(dense, parallel), hardware).of_chunks(1000)

    assert of_chunks(ONE) == 0
    assert of_chunks(Parallel(4)) == pytest.approx(65 * 0.01 + 64 * 1.5 * size / 100e6)
    assert of_chunks(Parallel(16)) == pytest.approx(65 * 0.05 + 64 * (1.75 * size / 100e6 + size / 8 / 10e6))
    # In a graph, each of a rank's rows goes to all 64 ranks on other hosts in fp8, and comes back in bf16.
    wide = RankWork(catalog_of("671b").sources.model, DECODE_72)
    padded = Collectives(wide, hardware).of_decodes(128)
    assert padded == pytest.approx(58 * (0.1 + 128 * 64 * (7168 * 3 + 224) / 10e6))
    nixl = Collectives(wide, replace(hardware, moe_a2a_backend="nixl"))
    assert nixl.of_decodes(128) == pytest.approx(58 * (0.1 + 128 * 8 * 64 / 72 * (7168 * 3 + 224) / 10e6))
    assert nixl.of_chunks(4096) == Collectives(wide, hardware).of_chunks(4096)


def test_kernels_that_the_fit_has_not_seen_are_named(monkeypatch):
    dense = msgspec.structs.replace(CALIBRATION, measurements=CALIBRATION.measurements[:1])
    monkeypatch.setattr("pdserve.sim.catalog.load_calibration", lambda: dense)
    catalog = catalog_of("20b-window")
    rough = [each for each in catalog.basis([catalog.worker(ONE, 512)])[1] if "rough" in each]
    assert rough == ["a rough efficiency for 4bit weights", "a rough efficiency for experts"]


def test_a_faster_card_is_faster_and_says_what_was_assumed():
    catalogs = [catalog_of("9b-hybrid", gpu=name) for name in ("l40s", "a100", "h100", "h200", "B200")]
    workers = [each.worker(ONE, 8192) for each in catalogs]
    steps = [each.step_ms(16, 16_000, []) for each in workers]
    assert steps == sorted(steps, reverse=True)
    assert (
        "that the B200 reaches the same shares of its data sheet as the H100"
        in catalogs[-1].basis(workers[-1:])[1]
    )
    assert catalogs[0].sources.hardware.collective_gbps == 160
    assert catalog_of("8b", gpu="l40s", collective_gbps=2400.0).sources.hardware.collective_gbps == 2400
    assert [card_of(name) for name in ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe")] == [CARDS["a100"], None]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffname: mine\r\nmemory_gib: 24\r\nmemory_tb_s: 1.0 # measured\r\nbf16_tflops: 165\r\n",
        '{"name": "mine", "memory_gib": 24, "memory_tb_s": 1, "bf16_tflops": 165, "fp8_tflops": null}',
    ],
)
def test_a_card_comes_from_a_file(tmp_path, text):
    (path := tmp_path / "card").write_bytes(text.encode())
    assert load_card(str(path)).memory_gib == 24
    assert 16 < worker("8b", gpu=str(path)).step_ms(1, 100, []) < 21  # 15 GB at 1 TB/s


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: mine\nmemory_gib: 24\nmemory_tb_s: 1", "missing required field `bf16_tflops`"),
        ("name: mine\nmemory_gib: 24\nmemory_tb_s: 0\nbf16_tflops: 9", "memory_tb_s"),
        ("name: mine\nmemory_gb: 24", "unknown field `memory_gb`"),
        ("- h100", "`name: value` lines"),
        ("h100", "`name: value` lines"),
        ("", "`name: value` lines"),
    ],
)
def test_a_bad_card_file_is_named(tmp_path, text, message):
    (path := tmp_path / "card").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_card(str(path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h800", "is not known: give a100"),
        ("--gpu a100 --kv-cache-dtype fp8_e4m3", "has no fp8"),
        ("--gpu h200 --profile h100-8b", "was measured on NVIDIA H100"),
        ("--profile h100-8b --quantization fp8", "was measured without --quantization fp8"),
        ("--profile h100-8b,h100-8b", "same layout"),
        ("--model-path 671b", "no room for KV"),
        ("--model-path 671b --tp-size 72 --attn-dp-size 72 --ep-size 72", "--ep-num-redundant-experts 32"),
        ("--tp-size 2 --attn-dp-size 2", "is for mixtures of experts"),
        ("--pp-size 64", "cannot be cut into 64 stages"),
        ("--speculative-acceptance 0.5", "go together"),
        ("--speculative-algorithm NEXTN --speculative-acceptance 0.5", "has no multi-token head"),
    ],
)
def test_what_no_worker_could_do_is_refused(pdserve, flags, message):
    with pytest.raises(UsageError, match=message):
        pdserve("simulate", flags)


@pytest.mark.slow
def test_a_plan_imports_no_torch():
    flags = "plan --model-path 9b-hybrid --gpus 1 --slo-ttft-ms 1 --speculative-algorithm NEXTN"
    code = "import sys; sys.modules['torch'] = None; from pdserve.cli.main import main; main()"
    command = [sys.executable, "-c", code, *flags.split(), "--speculative-acceptance=0.8"]
    assert "even when idle" in subprocess.run(command, capture_output=True, text=True, check=True).stdout

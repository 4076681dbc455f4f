"""`pdserve bench compare`. Only the last test runs vLLM, if VLLM_PYTHON names a Python that has it."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import msgspec
import psutil
import pytest
from typer.testing import CliRunner

from pdserve.bench.compare import power
from pdserve.bench.compare.folder import shape_config
from pdserve.bench.compare.format import (
    CompareResult,
    Machine,
    NumberFormats,
    PowerUse,
    SideResult,
    SuiteRow,
    SweepOutcome,
    SweepPoint,
)
from pdserve.bench.compare.in_vllm import offline_suite
from pdserve.bench.compare.process import EngineProcess
from pdserve.bench.compare.sides import IN_VLLM
from pdserve.bench.compare.table import print_comparison
from pdserve.bench.results.format import Slo, read_result
from pdserve.cli.main import build_app
from pdserve.common.errors import UsageError
from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from tests.support.cluster import has_gone, wait_for

BF16 = NumberFormats("bfloat16", "bfloat16", "none")
SMALL = "--row 2x8/3 --row 1x20/1 --context-length 256 --max-running-requests 8 --pdserve-flags=--device=cpu"
SWEEP = "--sweep-rates 4,8 --num-requests 4 --input-len 16 --output-len 3 --slo-ttft-ms 200000 --processes 1"


def run(line):
    return CliRunner().invoke(build_app(), f"bench compare {line}".split(), catch_exceptions=False)


def measure(flags, folder):
    output = run(f"{flags} {SMALL} --output-dir {folder} --json {folder}/out").output
    print(output)
    return output, msgspec.json.decode((folder / "out").read_bytes(), type=CompareResult)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def side(*rates, precision=BF16, device="CPU", limit=None, bracketed=True):
    rows = [SuiteRow(f"{n}x8/3", "output tok/s", each, 1, *[None] * 3) for n, each in enumerate(rates, 1)]
    sweep = limit and SweepOutcome("requests/s", Slo(), limit, bracketed, [], [])
    return SideResult("1", "2", device, precision, [], 0, rows, sweep)


def compared(ours, theirs):
    result = CompareResult(
        started_at="", model="", machine=Machine(2), sides={"pdserve": ours, "vLLM": theirs}
    )
    result.add_ratios()
    return result


def test_a_row_that_is_lost_is_printed_and_marked(capsys):
    result = compared(side(300, 997, limit=20), side(200, 1000, limit=16))
    assert result.ratios == {"1x8/3": 1.5, "2x8/3": 0.997, "sweep": 1.25}
    print_comparison(result)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"1x8/3 output tok/s 300 200 1.500", "2x8/3 output tok/s 997 1,000 0.997 slower"} <= set(lines)
    assert "Highest requests/s within the SLOs: pdserve 20.0, vLLM 16.0; ratio 1.250" in lines
    assert "sweep" not in compared(side(1, limit=20), side(1, limit=16, bracketed=False)).ratios


@pytest.mark.parametrize(
    ("theirs", "named"),
    [
        (side(1, device="NVIDIA H100"), "vLLM on NVIDIA H100"),
        (msgspec.structs.replace(side(1), ranks=2), "pdserve had 1 ranks, and vLLM 2"),
        (side(1, precision=NumberFormats("float16", "bfloat16", "none")), "vLLM in float16"),
        (side(1, precision=NumberFormats("bfloat16", "float8_e4m3fn", "none")), "float8_e4m3fn KV"),
        (side(1, precision=NumberFormats("bfloat16", "bfloat16", "fp8")), "fp8 weights"),
    ],
)
def test_unlike_runs_get_no_ratios(theirs, named):
    result = compared(side(1), theirs)
    assert not result.ratios and named in result.problems[0]


@pytest.mark.parametrize("shape", sorted(set(SHAPES) - {"8b-vl"}))
def test_transformers_reads_a_shapes_config_as_the_same_model(shape, tmp_path):
    """vLLM reads it through Transformers, which fills what is left out with defaults of its own."""
    import transformers

    (tmp_path / "config.json").write_text(json.dumps(shape_config(shape)))
    filled = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    written, built_in = parse_spec(shape_config(shape)), parse_spec(SHAPES[shape])
    assert parse_spec(filled) == written and replace(written, rope=built_in.rope) == built_in
    assert written.rope.items() >= built_in.rope.items()


def test_the_cards_readings_are_averaged_over_a_measurement(tmp_path, monkeypatch):
    card, reading = "H100, 580.1, 700.00, 1980", "650.5, 1755, [N/A]"
    program(tmp_path / "nvidia-smi", f'case "$*" in --id=3*name*) echo "{card}";; *) echo "{reading}";; esac')
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    monkeypatch.setattr(power, "PERIOD_SECONDS", 0.01)
    began = time.time()
    with power.PowerMeter() as meter:
        use = wait_for(lambda: meter.between(began, time.time()))
    assert msgspec.structs.astuple(meter.machine)[1:] == ("H100", "580.1", 700, 1980)
    assert use == PowerUse(use.readings, 650.5, 1755, None) and meter.between(0, began) is None
    (tmp_path / "nvidia-smi").unlink()
    assert power.PowerMeter().machine.card is None


def test_a_crash_is_named_by_its_first_error_and_leaves_no_process(tmp_path):
    errors = "echo 'WARNING KeyError: 1'; echo '(core) ValueError: no room'; echo 'OSError: gone'"
    command = ["sh", "-c", f"sleep 600 & echo $! >{tmp_path}/pid; {errors}; exit 3"]
    with EngineProcess("vLLM", command, dict(os.environ), tmp_path / "log") as process:
        with pytest.raises(UsageError, match=r"vLLM exited with status 3 \(ValueError: no room\): see .*log"):
            process.finish()
        orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    wait_for(lambda: has_gone(orphan))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--row 2x8", "REQUESTSxINPUT/OUTPUT"),
        ("--row 1x1/1 --vllm-python /absent/python", "--vllm-python cannot be run"),
        ("--row 1x1/1 --vllm-python /bin/true", "has no vLLM"),
        ("--row 1x1/1 --vllm-python /bin/false", "cannot import vLLM"),
        ("--row 1x1/1 --shape 8b-vl", "give a text model"),
        ("--row 1x1/1 --pdserve-flags=--model-path=other", "cannot take --model-path=other"),
        ("--row 1x1/1 --pdserve-flags=--single-rank", "cannot take --single-rank"),
        (
            "--row 1x1/1 --pdserve-flags=--top-p=1 --sweep --slo-ttft-ms 5",
            "`pdserve up` does not take --top-p",
        ),
        ("--row 1x1/1 --sweep-rates 1,2", "needs an SLO"),
        ("--row 1x1/1 --slo-ttft-ms 5", "add --sweep-rates"),
        ("--row 1x1/1 --output-dir /dev/null/x", "another --output-dir"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(line, named, tmp_path):
    with pytest.raises(UsageError, match=named):
        run(f"--output-dir {tmp_path} {line}")


def test_a_mistake_in_vllms_flags_is_named_before_pdserve_runs(tmp_path):
    python = program(tmp_path / "python", '[ "$1" = -c ] && echo 0.26.0 || ! echo "error: no such flag"')
    with pytest.raises(UsageError, match="no such flag"):
        run(f"--row 1x1/1 --shape 0.6b --output-dir {tmp_path} --vllm-python {python} --vllm-flags=--typo")
    assert not (tmp_path / "pdserve-suite.log").exists()


def test_an_earlier_runs_file_is_not_read(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("pdserve.bench.compare.run.vllm_version", lambda python: None)
    (tmp_path / "pdserve-suite.json").write_text('{"rows": [{"requests": 1, "input": 1, "output": 1}]}')
    with pytest.raises(UsageError, match="did not run the rows"):
        run(f"--row 1x1/1 --model {tiny_model} --output-dir {tmp_path} --pdserve-flags=--help")


@pytest.mark.parametrize(
    ("failed", "refused", "compiled", "named"),
    [(3, 0, 0, "vLLM answered requests with errors"), (0, 0, 9, "vLLM compiled 9 kernels"), (3, 3, 0, None)],
)
def test_a_sweep_that_ends_in_a_fault_gets_no_ratio(failed, refused, compiled, named):
    theirs, summary = side(1, limit=16), SimpleNamespace(failed=failed, refused=refused)
    theirs.sweep.points.append(SweepPoint(20, False, summary, None, compiled))
    result = compared(side(1, limit=20), theirs)
    assert ("sweep" in result.ratios) == (not named)
    assert [named in problem for problem in result.problems] == ([True] if named else [])


def test_a_row_in_which_vllm_compiled_gets_no_ratio(capsys):
    theirs = side(100, 100)
    theirs.rows[1].compiled_kernels = 2
    result = compared(side(150, 150), theirs)
    assert result.ratios == {"1x8/3": 1.5}
    print_comparison(result)
    assert "No ratio for 2x8/3: vLLM compiled 2 kernels" in capsys.readouterr().out


@pytest.mark.parametrize(("compiling_runs", "runs", "compiled"), [(0, 1, 0), (1, 2, 0), (9, 3, 1)])
def test_vllm_repeats_a_row_until_it_compiles_nothing(compiling_runs, runs, compiled, tmp_path, monkeypatch):
    timed = []

    def generate(prompts, sampling, use_tqdm):
        if sampling.max_tokens == 9:  # the warm-ups are shorter
            timed.append(kernel := tmp_path / "cache" / str(len(timed)))
            if len(timed) <= compiling_runs:
                kernel.mkdir(parents=True)
                (kernel / "topk.cubin").touch()
                time.sleep(0.2)
        return [
            SimpleNamespace(outputs=[SimpleNamespace(token_ids=[1] * sampling.max_tokens)]) for _ in prompts
        ]

    vllm = MagicMock(SamplingParams=SimpleNamespace)
    llm = vllm.LLM.from_engine_args.return_value
    llm.generate, config = generate, llm.llm_engine.vllm_config
    config.model_config = SimpleNamespace(get_vocab_size=lambda: 9, dtype="bfloat16", quantization=None)
    config.cache_config.cache_dtype, config.parallel_config.world_size_across_dp = "auto", 1
    for name in "vllm", "vllm.platforms", "vllm.utils.argparse_utils":
        monkeypatch.setitem(sys.modules, name, vllm)
    monkeypatch.syspath_prepend(IN_VLLM)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    offline_suite.main(str(tmp_path / "out"), "[[2, 8, 9]]")
    [row] = json.loads((tmp_path / "out").read_text())["rows"]
    assert (len(timed), row["compiled_kernels"]) == (runs, compiled)


@pytest.mark.slow
def test_without_vllm_it_says_so_and_measures_pdserve(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("pdserve.bench.compare.run.vllm_version", lambda python: None)
    monkeypatch.setenv("PDSERVE_TP_SIZE", "3")  # which this model cannot take
    output, result = measure(f"--model {tiny_model} {SWEEP}", tmp_path)
    assert "vLLM is not installed" in output and (result.version, result.ratios) == (1, {})
    ours = result.sides["pdserve"]
    assert ours.precision == BF16 and [row.tok_s * row.seconds for row in ours.rows] == pytest.approx([6, 20])
    assert [(point.load, point.summary.completed) for point in ours.sweep.points] == [(4, 4), (8, 4)]
    assert len(read_result(str(tmp_path / "pdserve-sweep.json")).runs) == 2


@pytest.mark.slow
def test_the_suite_needs_no_tokenizer(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("pdserve.bench.compare.run.vllm_version", lambda python: None)
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert len(measure(f"--model {bare}", tmp_path)[1].sides["pdserve"].rows) == 2


@pytest.mark.soak
def test_a_vllm_that_fails_is_named_and_pdserves_figures_are_kept(tiny_model, tmp_path):
    python = program(tmp_path / "python", '[ "$1" = -c ] && echo 0.26.0 || ! echo "ImportError: libcuda"')
    with pytest.raises(UsageError, match="ImportError: libcuda"):
        measure(f"--model {tiny_model} --vllm-python {python}", tmp_path)
    result = json.loads((tmp_path / "out").read_text())
    assert list(result["sides"]) == ["pdserve"] and "Unfinished: vLLM exited" in result["problems"][0]


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs VLLM_PYTHON, with vLLM for CPUs")
def test_beside_real_vllm(tmp_path, monkeypatch):
    small = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    monkeypatch.setitem(SHAPES, "small", SHAPES["8b"] | small | {"num_attention_heads": 8})
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    vllm = f"--vllm-python {os.environ['VLLM_PYTHON']} --vllm-flags=--enforce-eager"
    _, result = measure(f"--shape small {SWEEP} {vllm}", tmp_path)
    assert list(result.ratios) == ["2x8/3", "1x20/1"] and not result.problems
    assert [point.summary.completed for point in result.sides["vLLM"].sweep.points] == [4, 4]
    assert "NormalWeights" in (tmp_path / "vLLM-suite.log").read_text()

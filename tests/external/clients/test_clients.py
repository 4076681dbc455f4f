"""Other people's tools, unchanged, against the router of a split cluster. Run `make test-clients`."""

import json
import shutil

import pytest

from tests.external.clients.tools import AIPERF, GUIDELLM, LM_EVAL, SCHEMATHESIS, SGLANG
from tests.support.cluster import Cluster
from tests.support.models import SMOL, random_prompt, smol_folder

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]  # the first run installs each tool

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 48, 12
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}


def test_guidellm(split, tmp_path):
    GUIDELLM.run(
        *("guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={split.url}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--output", "kind=json,path=result.json"),
        cwd=tmp_path,
    )
    (metrics,) = [run["metrics"] for run in json.loads((tmp_path / "result.json").read_text())["benchmarks"]]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (REQUESTS, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == OUTPUT_TOKENS
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0


def test_aiperf(split, tiny_model, tmp_path):
    # Offline, aiperf takes a tokenizer only by name, from the hub's cache.
    cached, commit = tmp_path / "hub" / "models--local--tiny", "0" * 40
    shutil.copytree(tiny_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    AIPERF.run(
        *("aiperf", "profile", "--url", split.url, "--model", tiny_model, "--tokenizer", "local/tiny"),
        *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
        *("--isl", PROMPT_TOKENS, "--osl", OUTPUT_TOKENS, "--extra-inputs", "ignore_eos:true"),
        *("--request-count", REQUESTS, "--concurrency", 2, "--goodput", "time_to_first_token:60000"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui", "none", "--artifact-dir", tmp_path),
        cwd=tmp_path,
    )
    result = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert result["request_count"]["avg"] == result["good_request_count"]["avg"] == REQUESTS
    assert result["output_sequence_length"]["avg"] == OUTPUT_TOKENS


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_sglang_serving_benchmark(split, tmp_path, backend):
    SGLANG.run(
        *("python", "-m", "sglang.benchmark.serving", "--backend", backend, "--base-url", split.url),
        *("--dataset-name", "random-ids", "--num-prompts", REQUESTS, "--random-range-ratio", 1),
        *("--random-input-len", PROMPT_TOKENS, "--random-output-len", OUTPUT_TOKENS),
        *("--flush-cache", "--output-file", "result.jsonl"),
        cwd=tmp_path,
    )
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (REQUESTS, REQUESTS * OUTPUT_TOKENS)
    assert result["median_ttft_ms"] > 0


def write_tasks(folder):
    rows = [
        {"country": country, "city": city, "label": i} for i, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of Spain is Madrid. The capital of {{country}} is",
    }
    tasks = {
        "capitals_choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": list(CAPITALS.values()),
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        "capitals_write": {
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    return ",".join(tasks)


@pytest.fixture(scope="module")
def smol():
    with Cluster.up(SMOL, "--max-total-tokens", 8192) as cluster:
        yield cluster


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_lm_eval(smol, smol_reference, tmp_path, tokenizer):
    from tokenizers import Tokenizer

    settings = (
        f"model={SMOL},base_url={smol.url}/v1/completions,num_concurrent=2,tokenizer_backend={tokenizer}"
    )
    settings += f",tokenizer={smol_folder()}" if tokenizer == "huggingface" else ""
    LM_EVAL.run(
        *("lm_eval", "--model", "local-completions", "--model_args", settings, "--batch_size", 2),
        *(
            "--include_path",
            tmp_path,
            "--tasks",
            write_tasks(tmp_path),
            "--output_path",
            "out",
            "--log_samples",
        ),
        cwd=tmp_path,
    )
    (results,) = [json.loads(path.read_text())["results"] for path in tmp_path.glob("out/*/results_*.json")]
    assert results["capitals_choose"]["acc,none"] == results["capitals_write"]["exact_match,none"] == 1
    (samples,) = tmp_path.glob("out/*/samples_capitals_choose_*.jsonl")
    encode = Tokenizer.from_file(str(smol_folder() / "tokenizer.json")).encode
    for sample in map(json.loads, samples.read_text().splitlines()):
        context = encode(sample["arguments"]["gen_args_0"]["arg_0"]).ids
        reference = smol_reference.logits(context)[-1].log_softmax(-1)
        expected = [reference[encode(f" {city}").ids].item() for city in CAPITALS.values()]
        assert [float(score) for score, _ in sample["filtered_resps"]] == pytest.approx(expected, abs=1e-3)


def test_schemathesis(tiny_model, tiny_reference, tmp_path):
    """No input gives a 500, a reply that the OpenAPI page does not describe, or harms a worker."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Cluster.up(tiny_model, "--context-length", 96, "--max-samples-per-request", 4) as cluster:
        workers = {worker["id"] for worker in cluster.workers()}
        SCHEMATHESIS.run(
            *("schemathesis", "run", f"{cluster.url}/openapi.json", "--checks", checks, "--seed", 1),
            *("--max-examples", 100, "--phases", "coverage,fuzzing", "--suppress-health-check", "all"),
            *(
                "--exclude-path-regex",
                "drain$",
                "--max-time",
                120,
                "--request-timeout",
                120,
                "--continue-on-failure",
            ),
            cwd=tmp_path,
        )
        cluster.wait_clean()
        assert cluster.counter("decode", "tokens_generated") > 100  # the inputs reached the engine
        assert {worker["id"] for worker in cluster.workers()} == workers
        assert "Traceback" not in cluster.processes[0].log
        prompt = random_prompt("afterwards", 20)
        assert cluster.generate(prompt, 8) == tiny_reference.greedy(prompt, 8)

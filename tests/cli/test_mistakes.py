"""A mistake on the command line gets one line, with its cause and its remedy."""

import socket

import pytest
from typer.testing import CliRunner

from pdserve.api.config import ApiConfig
from pdserve.cli.launch.front import HttpFront
from pdserve.cli.main import build_app
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.config.worker import WorkerConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.secret import AccessConfig
from pdserve.observe.config import ObserveConfig
from pdserve.router.server.spec import RouterSpec

SETTINGS = RoutingConfig(), ApiConfig(), AccessConfig(), ObserveConfig(), SloConfig()


def run(line):
    return CliRunner().invoke(build_app(), line.split(), prog_name="pdserve", catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m", "no command serve: did you mean `pdserve up MODEL`"),
        ("bench sevre", "did you mean `pdserve bench serve`"),
        ("simulate --speculative-algorithm NGRAM", "--speculative-acceptance go together"),
        ("up m -tp 2", "has no -tp: use --tp-size"),
        ("up m --enable-expert-parallel", "use --ep-size"),
        ("up m --speculative-config {}", "use --speculative-algorithm"),
        ("worker --kv-transfer-config {}", "use --disaggregation-transfer-backend"),
        ("up m --max-model-len=4096", "has no --max-model-len: use --context-length"),
        ("up m --page-sise 16", "did you mean --page-size"),
        ("up m --enable-warp-drive", "has no --enable-warp-drive: leave it out"),
        ("up m --disaggregation-mode prefill", "--prefill, --decode and --colocated"),
        ("router --model-path m", "give it to `pdserve worker`"),
        ("router --page-size 16", "only for `up`, `worker`"),
        ("worker org/model", "did you mean --model-path org/model"),
        ("up m --dtype bf16", "--dtype is not valid.*bfloat16"),
        ("up m --port", "--port.* requires an argument"),
        ("worker 8b", "did you mean --model-path 8b"),
        ("--bogus", "has no --bogus: name a command first"),
        ("bench --url x serve", "has no --url: name a command first"),
        ("up m --enable-cuda-graph", "on by default"),
        ("up m --no-disable-radix-cache", "on by default"),
        ("up m --enable-prefix-caching", "on by default"),
        ("up m --disable-hierarchical-cache", "off by default"),
        ("router --api-key=", "--api-key is empty"),
        ("router --admin-api-key=", "--admin-api-key is empty"),
        ("up m --colocated 1 --prefill-tp-size 2", "no prefill worker: use --tp-size"),
        ("up m --max-total-tokens 10", "less than one page"),
        ("up m --chunked-prefill-size 0", "give a positive size"),
        ("drain", "ID is missing: see `pdserve drain --help`"),
    ],
)
def test_the_cause_and_the_remedy_are_named(line, message):
    with pytest.raises(UsageError, match=message):
        run(line)


@pytest.mark.parametrize("line", ["--help", "bench --help", "-h"])
def test_no_summary_is_cut_short(line):
    summaries = run(line).output.partition("Commands:")[2]
    assert summaries and "..." not in summaries


def test_a_worker_that_finds_its_port_taken_is_told_of_the_registry():
    with socket.create_server(("127.0.0.1", 0)) as router, pytest.raises(UsageError, match="give --registry"):
        HttpFront(WorkerConfig("colocated", port=router.getsockname()[1]), RouterSpec(*SETTINGS, 1.0))


def test_a_shared_model_path_does_not_get_in_the_way_of_a_refit(monkeypatch, tmp_path):
    monkeypatch.setenv("PDSERVE_MODEL_PATH", "org/model")
    assert "8b on NVIDIA H100" in run(f"bench profile --refit h100-8b --json {tmp_path}/p.json").output

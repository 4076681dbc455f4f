"""A mistake on the command line gets one line, with its cause and its remedy."""

import pytest
from typer.testing import CliRunner

from pdserve.cli.main import build_app
from pdserve.common.errors import UsageError


def run(line):
    return CliRunner().invoke(build_app(), line.split(), prog_name="pdserve", catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m", "no command serve: did you mean `pdserve up MODEL`"),
        ("bench sevre", "did you mean `pdserve bench serve`"),
        ("simulate --speculative-algorithm NGRAM", "speculation is not simulated"),
        ("up m --max-model-len=4096", "has no --max-model-len: use --context-length"),
        ("up m --page-sise 16", "did you mean --page-size"),
        ("up m --enable-lora", "has no --enable-lora: leave it out"),
        ("up m --disaggregation-mode prefill", "--prefill, --decode and --colocated"),
        ("router --model-path m", "give it to `pdserve worker`"),
        ("router --page-size 16", "only for `up`, `worker`"),
        ("worker org/model", "did you mean --model-path org/model"),
        ("up m --dtype bf16", "--dtype is not valid.*bfloat16"),
        ("up m --port", "--port.* requires an argument"),
        ("drain", "ID is missing: see `pdserve drain --help`"),
    ],
)
def test_the_cause_and_the_remedy_are_named(line, message):
    with pytest.raises(UsageError, match=message):
        run(line)


@pytest.mark.parametrize("line", ["--help", "bench --help"])
def test_no_summary_is_cut_short(line):
    assert "..." not in run(line).output.partition("Commands:")[2]

"""`pdserve bench engine`, on a small model."""

import gc
import json

import pytest
import torch
from typer.testing import CliRunner

from pdserve.bench.micro import engine
from pdserve.bench.micro import vllm_figures as peer
from pdserve.cli.main import build_app
from pdserve.common.errors import UsageError
from pdserve.models.shapes import SHAPES
from tests.support.models import make_model


def run(line):
    return CliRunner().invoke(
        build_app(), f"bench engine --device cpu {line}".split(), catch_exceptions=False
    )


def test_rows_are_printed_and_saved_in_a_new_folder(tmp_path):
    model, path = make_model(tmp_path / "model"), tmp_path / "new" / "result.json"
    output = run(f"--model {model} --skip-tokenizer-init --row 2x8/3 --row 1x20/1 --json {path}").output
    assert "2x8/3" in output and "input tok/s" in output
    result = json.loads(path.read_text())
    assert (result["version"], result["device"], result["setup"]["torch"]) == (1, "CPU", torch.__version__)
    assert [(row["requests"], row["input"], row["output"]) for row in result["rows"]] == [
        (2, 8, 3),
        (1, 20, 1),
    ]
    first = result["rows"][0]
    assert first["input_tok_s"] / first["output_tok_s"] == pytest.approx(8 / 3)
    assert gc.get_freeze_count() == 0  # or Triton ends the output with a list of leaks


def test_dummy_weights_spread_a_step_over_the_experts(tmp_path):
    """Even routing touches 28 of these 32 experts. With embeddings as small as other weights, few are."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 8, "vocab_size": 4096}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_experts": 32, "num_experts_per_tok": 2}
    small = {"num_hidden_layers": 6, "head_dim": 64, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["30b-a3b"] | sizes | heads | small))
    flags = f"--model {tmp_path} --load-format dummy --skip-tokenizer-init --max-total-tokens 256"
    output = run(f"{flags} --row 1x32/1 --json {tmp_path}/result.json").output
    touched = json.loads((tmp_path / "result.json").read_text())["rows"][0]["experts_touched"]
    # The last of the six layers runs for one token, which touches two.
    assert 25 < (6 * touched - 2) / 5 <= 32 and "experts touched" in output and f"{touched:.1f}" in output


def test_the_shape_wins_over_a_shared_model_path(monkeypatch):
    monkeypatch.setenv("PDSERVE_MODEL_PATH", "/absent")
    with pytest.raises(UsageError, match="beyond this model's 131072"):
        run("--shape 8b --context-length 999999 --row 1x4/2")


@pytest.mark.parametrize(
    ("flags", "precision", "figure"),
    [
        ("", "bf16", 100),
        ("--quantization fp8 --kv-cache-dtype fp8_e4m3", "fp8 weights and KV", 200),
        ("--quantization fp8", None, None),
        ("--kv-cache-dtype fp8_e4m3", None, None),
        ("--dtype float32", None, None),
        ("--temperature 0.7", None, None),
        ("--max-running-requests 8", None, None),
        ("--speculative-algorithm NGRAM", None, None),
    ],
)
def test_a_run_is_compared_only_with_a_like_run_of_the_peer(tmp_path, monkeypatch, flags, precision, figure):
    model, path = str(make_model(tmp_path / "model")), tmp_path / "result.json"
    monkeypatch.setattr(engine, "SUITE", (engine.BatchShape(1, 8, 2),))
    monkeypatch.setattr(peer, "CARD", "CPU")
    monkeypatch.setattr(peer, "FIGURES", {(model, "bf16"): (100,), (model, "fp8 weights and KV"): (200,)})
    output = run(f"--model {model} --skip-tokenizer-init --dtype bfloat16 {flags} --json {path}").output
    result = json.loads(path.read_text())
    assert (result["rows"][0]["peer_tok_s"], "vLLM" in output) == (figure, bool(figure))
    assert result["peer"].startswith(f"vLLM 0.26.0, {precision},") if figure else result["peer"] is None

"""Flags, the published forms of a head, and what is refused."""

import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from pdserve import LLM
from pdserve.cli.main import build_app
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.request import Sampling
from tests.engine.driving import start_engine
from tests.engine.speculation.driving import complete, drafting, prompt_of
from tests.engine.speculation.heads import random_head
from tests.engine.speculation.recording import on_drafts
from tests.support.models import edit_config

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def as_speculators(head, folder):
    """Its own embedding, other names, and the layer's config inside another."""
    head.embed = head.embed.roll(1, 0)
    weights = {name.replace("midlayer", "layers.0"): value for name, value in head.state_dict().items()}
    save_file(weights | {"embed_tokens.weight": head.embed}, folder / "model.safetensors")
    config = {"transformer_layer_config": head.config, "draft_vocab_size": 4, "norm_before_residual": True}
    (folder / "config.json").write_text(json.dumps(config | {LAYER_IDS: [1, 2, 4]}))


@pytest.mark.parametrize("form", ["state dict", "SpecForge", "speculators"])
def test_the_published_forms_of_a_head(models, form, tmp_path, monkeypatch):
    target, made, prompt = models.reference.model, [], prompt_of(0, 20)
    head = random_head(target, [1, 4, 8, 9], seed=1, norm_before_residual=form == "speculators")
    if form == "speculators":
        as_speculators(head, tmp_path)
    else:
        named = {"eagle_config": {LAYER_IDS: [0, 1, 3]}} if form == "SpecForge" else {}
        head.save(tmp_path, state_dict=form == "state dict", **named)
    on_drafts(monkeypatch.setattr, lambda *row: made.append(row))
    engine = drafting(models, "EAGLE3", speculative_draft_model_path=str(tmp_path))
    tokens = prompt + complete(engine, [(prompt, Sampling(12))])[0][0]
    taps = None if form == "state dict" else (1, 2, 4)
    assert made and all(
        head.drafts(target, tokens[:at], len(drafts), taps) == drafts for _, at, drafts in made
    )


@pytest.mark.parametrize(
    ("algorithm", "source", "changes", "message"),
    [
        ("EAGLE3", "STANDALONE", {}, "not an EAGLE-3 head"),
        ("STANDALONE", "EAGLE3", {}, "not a full model"),
        ("EAGLE3", "EAGLE3", {"hidden_size": 128}, "hidden size of 128, and the target needs 64"),
        ("EAGLE3", "EAGLE3", {"vocab_size": 99}, "vocabulary of 99, and the target needs 12"),
        ("EAGLE3", "EAGLE3", {LAYER_IDS: [1, 2, 30]}, r"reads layers \[1, 2, 30\], and the target has 6"),
        ("EAGLE3", "EAGLE3", {"fc_norm": True}, "fc_norm are not supported"),
        ("EAGLE3", "EAGLE3", {"intermediate_size": "wide"}, "bad value"),
        ("STANDALONE", "STANDALONE", {"vocab_size": 5000}, "5000 tokens, and the target 12"),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused(models, algorithm, source, changes, message, tmp_path):
    folder = shutil.copytree(models.paths[source], tmp_path / "drafter")
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=f"--speculative-draft-model-path .*{message}"):
        drafting(models, algorithm, speculative_draft_model_path=str(folder))


def test_a_small_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "small")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UsageError, match="numbers tokens differently"):
        LLM(tiny_model, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))


def test_a_state_dict_with_objects_is_not_loaded(models, tmp_path):
    models.head.save(tmp_path, state_dict=True)
    torch.save({"fc.weight": Sampling(1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="more than plain tensors"):
        drafting(models, "EAGLE3", speculative_draft_model_path=str(tmp_path))


def test_only_dummy_weights_come_with_a_head(models):
    with pytest.raises(UsageError, match="EAGLE3 needs a head"):
        start_engine(models.target, speculative_algorithm="EAGLE3")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("worker --speculative-algorithm EAGLE3 --speculative-eagle-topk 8", "tree of drafts"),
        (
            "up m --speculative-num-draft-tokens 4",
            "--speculative-num-draft-tokens needs --speculative-algorithm",
        ),
        ("up m --speculative-algorithm STANDALONE", "name it in --speculative-draft-model-path"),
        (
            "bench engine --speculative-algorithm NGRAM --speculative-draft-model-path m",
            "drafts with no model",
        ),
        ("bench speculation --model 8b", "nothing to compare"),
        ("bench speculation --speculative-algorithm NEXTN --batch-size 65", "at most 64 requests"),
    ],
)
def test_flags_that_cannot_work_together(line, message):
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(build_app(), line.split(), catch_exceptions=False)


def test_sglangs_flags_for_a_chain_give_its_length():
    assert (
        SpeculationConfig("EAGLE3", speculative_num_steps=3, speculative_num_draft_tokens=4).most_drafts == 3
    )


def test_a_stop_string_inside_an_accepted_run(tiny_model):
    small = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_model}
    llm = LLM(tiny_model, disable_adaptive_speculation=True, **small)
    (whole,) = llm.generate("Once", max_new_tokens=12, temperature=0)
    head, longer = (llm.generate("Once", max_new_tokens=count, temperature=0)[0] for count in (3, 4))
    stop = longer.text[len(head.text) :][:3]  # it ends within the fourth token
    (cut,) = llm.generate("Once", max_new_tokens=12, temperature=0, stop=stop)
    assert (cut.text, cut.finish_reason) == (head.text, "stop")
    assert cut.token_ids == whole.token_ids[:4]


@pytest.mark.slow
def test_the_benchmark_with_a_config_file(models, device, tmp_path):
    (tmp_path / "c.yaml").write_text("speculative-algorithm: EAGLE3\nload-format: dummy\ndtype: float32\n")
    line = f"bench speculation --model {models.target} --tokens 12 --repeats 2 --max-running-requests 2"
    files = f" --device {device} --max-total-tokens 1024 --config {tmp_path}/c.yaml --json {tmp_path}/r.json"
    assert CliRunner().invoke(build_app(), (line + files).split(), catch_exceptions=False).exit_code == 0
    rows = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert [row["workload"] for row in rows] == ["round", "miss", "full"]
    assert all(row["identical"] and len(row["turn_ratios"]) == 2 for row in rows) and rows[0]["accept_length"]
    assert gc.get_freeze_count() == 0

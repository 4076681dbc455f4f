"""One rank's weights: after any update, the engine must equal one that started with the new ones."""

import os
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve.common.updates import DryRun, FromDisk, FromTrainer, JoinGroup, SetMemory, Settle, TensorInfo
from pdserve.engine.weights import live
from pdserve.models.loading.units import Units
from tests.engine.driving import run, start_engine
from tests.engine.speculation.mtp_heads import model_with_head
from tests.models.compressed.models import make_v4
from tests.models.quantized import quantize_model, writers
from tests.models.test_architectures import VARIANTS
from tests.models.test_families import make_variant
from tests.models.test_formats import with_key_scales
from tests.support.models import edit_config, make_model, random_prompt

PROMPT = random_prompt("updates", 60, 64)
EVERYTHING, NOTHING = SetMemory(frozenset(["weights", "kv_cache"])), SetMemory(frozenset())
GPU_SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
Q, K, NORM = (
    f"model.layers.1.{name}.weight" for name in ("self_attn.q_proj", "self_attn.k_proj", "input_layernorm")
)


class Reply(list):
    """Log-probabilities. Whether a step verified drafts changes their rounding."""

    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=1e-4)

    def __ne__(self, other):
        return not self == other


def reply(engine):
    engine.scheduler.cache.flush()
    return Reply(each.value for delta in run(engine, [PROMPT], 4, logprobs=0)[0] for each in delta.logprobs)


def do(engine, task):
    report = engine.weights.run(task)
    assert not report.error, report.error
    return report


def assert_equal(engine, report, fresh):
    assert not report.problem
    assert report.checksums.items() <= fresh.fingerprint.items()
    assert reply(engine) == reply(fresh)


def tensors_of(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def changed(folder, target, change):
    shutil.copytree(folder, target)
    for path in target.glob("*.safetensors"):
        save_file(change(load_file(path)), path)
    return str(target)


def trained(tensors):
    """Every weight moves a little. Gemma's layer scalars are not trained."""
    moves = {
        name: each for name, each in tensors.items() if each.is_floating_point() and "scalar" not in name
    }
    noise = torch.Generator().manual_seed(1)
    return tensors | {n: t * (1 + 0.3 * torch.rand(t.shape, generator=noise)) for n, t in moves.items()}


class Trainer:
    """In place of the process group, which the cluster's tests have for real."""

    members = ("worker",)

    def __init__(self, engine, monkeypatch):
        self._engine, self._tensors = engine, {}
        monkeypatch.setattr(live, "TrainerGroup", lambda join, device: self)
        self.join()

    def join(self):
        do(self._engine, JoinGroup("group", "", 0, 2, "gloo", {}))

    def describe(self, tensors):
        self._tensors = tensors
        return FromTrainer("group", [TensorInfo(n, str(t.dtype), tuple(t.shape)) for n, t in tensors.items()])

    def send(self, tensors, dies_at=None):
        self._dies_at = dies_at
        assert not do(self._engine, DryRun(self.describe(tensors))).unknown
        return self._engine.weights.run(self.describe(tensors))

    def send_in_buckets(self, tensors, seed=0):
        names = Random(seed).sample(list(tensors), len(tensors))
        for start in range(0, len(names), 7):
            report = self.send({name: tensors[name] for name in names[start : start + 7]})
            assert not report.error, report.error
        return report

    def receive(self, broadcast):
        for index, (name, tensor) in enumerate(self._tensors.items()):
            if index == self._dies_at:
                raise RuntimeError("Connection closed by peer")
            yield name, tensor.to(self._engine.device, copy=True)

    def close(self):
        pass


def check_every_way(old, new, monkeypatch, device="cpu", **settings):
    engine = start_engine(old, device, enable_memory_saver=True, **settings)
    before, fresh = reply(engine), start_engine(new, device, **settings)
    assert before != reply(fresh)
    assert_equal(engine, do(engine, FromDisk(str(new))), fresh)
    do(engine, EVERYTHING)
    assert not do(engine, NOTHING).problem and reply(engine) == reply(fresh)
    trainer = Trainer(engine, monkeypatch)
    report = trainer.send_in_buckets(tensors_of(old))
    assert report.checksums.items() <= engine.fingerprint.items() and reply(engine) == before
    do(engine, EVERYTHING)
    assert "incomplete" in do(engine, NOTHING).problem
    assert_equal(engine, trainer.send_in_buckets(tensors_of(new), seed=1), fresh)
    return engine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    old = make_model(tmp_path_factory.mktemp("old"))
    new = changed(old, tmp_path_factory.mktemp("new") / "model", trained)
    return old, new, start_engine(new)


def tier(variant):
    """Variants of a family differ little in how they are built, so most are left to the soak tests."""
    families = (
        "gpt-oss",
        "deepseek v3.2",
        "gemma 4 moe with a tower",
        "minimax m2",
        "qwen3 next",
        "glm4 moe",
    )
    is_distinct = variant in families or variant.startswith("nemotron 3")
    return [] if variant == "qwen3.5 moe" else pytest.mark.slow if is_distinct else pytest.mark.soak


@pytest.mark.parametrize("variant", [pytest.param(name, marks=tier(name)) for name in VARIANTS])
def test_every_architecture(variant, tmp_path, monkeypatch):
    kind, overrides = VARIANTS[variant]
    old = make_model(tmp_path / "old", kind, **overrides)
    check_every_way(old, changed(old, tmp_path / "new", trained), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*writers(32, 32), "fp8 at load"])
def test_every_packed_format(pair, name, tmp_path, monkeypatch):
    if name == "fp8 at load":
        check_every_way(*pair[:2], monkeypatch, quantization="fp8", kv_cache_dtype="fp8_e4m3")
        return
    for index in range(2):
        quantize_model(pair[index], tmp_path / str(index), writers(32, 32)[name])
    check_every_way(tmp_path / "0", tmp_path / "1", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_graphs_serve_the_new_weights_and_survive_a_release(tmp_path, monkeypatch, quantization):
    old = make_model(tmp_path / "old", **GPU_SIZES)
    new = changed(old, tmp_path / "new", trained)
    settings = {"dtype": "bfloat16", "quantization": quantization, "mem_fraction_static": 0.1}
    engine = check_every_way(old, new, monkeypatch, "cuda", **settings)
    before = reply(engine)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    do(engine, FromDisk(old))
    assert reply(engine) != before


@pytest.mark.slow
def test_a_multi_token_head_is_updated_with_its_model_or_else_stays(tmp_path, monkeypatch):
    old = model_with_head(tmp_path / "old", "deepseek v3", vocab_size=64).target
    new = changed(old, tmp_path / "new", trained)
    engine = check_every_way(old, new, monkeypatch, speculative_algorithm="NEXTN")
    head = do(engine, FromDisk(new)).checksums["draft model"]
    assert head != engine.fingerprint["draft model"]
    headless = changed(
        old, tmp_path / "bare", lambda ts: {n: t for n, t in ts.items() if "layers.3." not in n}
    )
    assert do(engine, FromDisk(headless)).checksums == {
        "weights": engine.fingerprint["weights"],
        "draft model": head,
    }


@pytest.mark.slow
def test_deepseek_v4(tmp_path, monkeypatch):
    old = make_v4(tmp_path / "old")
    check_every_way(old, changed(old, tmp_path / "new", trained), monkeypatch)


@pytest.mark.parametrize("kind", ["GPT2", pytest.param("Olmo2", marks=pytest.mark.slow)])
def test_transformers_layers(tmp_path, monkeypatch, kind):
    old = make_model(tmp_path / "old", kind)
    check_every_way(old, changed(old, tmp_path / "new", trained), monkeypatch, model_impl="transformers")


def test_adapters_stay_in_place(pair, monkeypatch):
    check_every_way(*pair[:2], monkeypatch, enable_lora=True)


@pytest.mark.slow
def test_a_kv_scale_that_adapters_have_folded_in_cannot_change(tmp_path):
    folder = make_variant(tmp_path / "model", "deepseek v3")
    old, new = (str(with_key_scales(folder, tmp_path / str(scale), scale)) for scale in (0.25, 4.0))
    engine = start_engine(old, enable_lora=True, kv_cache_dtype="fp8_e4m3")
    before, report = reply(engine), engine.weights.run(FromDisk(new))
    assert "from 0.25 to 4.0" in report.error and not report.problem and reply(engine) == before
    do(start_engine(old, kv_cache_dtype="fp8_e4m3"), FromDisk(new))


def test_a_draft_model_stays_and_comes_back_after_a_release(pair):
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": pair[0]}
    engine = start_engine(pair[0], enable_memory_saver=True, **drafting)
    do(engine, EVERYTHING)
    do(engine, NOTHING)
    reply(engine)
    counters = engine.scheduler.counters
    assert counters.draft_tokens_accepted > 0
    assert list(do(engine, FromDisk(pair[1])).checksums) == ["weights"]
    assert reply(engine) == reply(pair[2])


def test_a_trainers_fused_experts_fill_a_model_that_started_with_dummy_weights(tmp_path, monkeypatch):
    import transformers

    kind, overrides = VARIANTS["qwen3 moe"]
    folder = make_model(tmp_path, kind, **overrides)
    parameters = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in parameters)
    engine, fresh = start_engine(folder, load_format="dummy", enable_memory_saver=True), start_engine(folder)
    before = reply(engine)
    do(engine, EVERYTHING)
    assert not do(engine, NOTHING).problem and reply(engine) == before
    assert_equal(engine, Trainer(engine, monkeypatch).send_in_buckets(parameters), fresh)
    assert_equal(engine, do(engine, FromDisk(folder)), fresh)


def test_frozen_tensors_come_from_the_checkpoint_only_while_it_has_the_served_ones(
    pair, tmp_path, monkeypatch
):
    new, engine = tensors_of(pair[1]), start_engine(pair[0])
    trainer = Trainer(engine, monkeypatch)
    fresh = start_engine(changed(pair[0], tmp_path / "q", lambda tensors: tensors | {Q: new[Q]}))
    for _ in range(2):
        assert_equal(engine, trainer.send({Q: new[Q]}), fresh)
        do(engine, Settle())
    assert Q in trainer.send({K: new[K]}).problem
    assert not trainer.send({Q: new[Q]}).problem

    engine = start_engine(folder := changed(pair[0], tmp_path / "overwritten", dict))
    save_file(new, Path(folder) / "model.safetensors")
    assert "incomplete" in Trainer(engine, monkeypatch).send({Q: new[Q]}).problem


def test_a_whole_update_mends_one_that_lacked_a_tensor(pair, monkeypatch):
    engine, new = start_engine(pair[0]), tensors_of(pair[1])
    trainer = Trainer(engine, monkeypatch)
    trainer.send(tensors_of(pair[0]))
    do(engine, Settle())
    assert trainer.send({name: tensor for name, tensor in new.items() if name != Q}).problem
    assert "layers.1" in do(engine, Settle()).problem
    trainer.send({Q: new.pop(Q)})
    assert_equal(engine, trainer.send(new), start_engine(pair[1]))


def test_a_failed_broadcast_leaves_the_old_weights_or_none(pair, monkeypatch):
    new, engine = tensors_of(pair[1]), start_engine(pair[0])
    trainer, before = Trainer(engine, monkeypatch), reply(engine)
    report = trainer.send({Q: new[Q], K: new[K]}, dies_at=1)
    assert "broadcast failed" in report.error and not report.problem and reply(engine) == before
    assert not do(engine, DryRun(trainer.describe(new))).members
    trainer.join()
    assert not trainer.send({NORM: tensors_of(pair[0])[NORM]}).problem and reply(engine) == before

    assert "incomplete" in trainer.send(new, dies_at=len(new) - 3).problem
    trainer.join()
    assert trainer.send({NORM: new[NORM]}).problem
    assert_equal(engine, trainer.send(new), pair[2])


def test_a_load_that_fails_half_way_is_undone_if_the_old_files_are_there(pair, tmp_path, monkeypatch):
    folder = changed(pair[0], tmp_path / "old", dict)
    engine, replace = start_engine(folder), Units.replace
    before, calls = reply(engine), []

    def failing(units, unit, source):
        calls.append(unit)
        if len(calls) == 4:
            raise torch.OutOfMemoryError
        return replace(units, unit, source)

    monkeypatch.setattr(Units, "replace", failing)
    report = engine.weights.run(FromDisk(pair[1]))
    assert "out of memory" in report.error and not report.problem and reply(engine) == before
    assert report.checksums["weights"] == engine.fingerprint["weights"]
    calls.clear()
    os.remove(Path(folder) / "model.safetensors")
    assert "incomplete" in engine.weights.run(FromDisk(pair[1])).problem
    assert_equal(engine, do(engine, FromDisk(pair[1])), pair[2])


def test_the_backup_brings_back_a_trainers_weights(pair, monkeypatch):
    engine = start_engine(pair[0], enable_weights_cpu_backup=True)
    Trainer(engine, monkeypatch).send(tensors_of(pair[1]))
    assert do(engine, EVERYTHING).released == EVERYTHING.released
    assert not (engine.pool.any() or engine.runner.model.embedding.any())
    assert "resume" in engine.weights.run(DryRun(FromDisk(pair[1]))).error
    assert not do(engine, NOTHING).problem and reply(engine) == reply(pair[2])


def test_what_does_not_fit_is_refused_before_anything_changes(pair, tmp_path, monkeypatch):
    def error(task):
        return pair[2].weights.run(DryRun(task)).error

    def checkpoint(name, change=dict):
        return FromDisk(changed(pair[0], tmp_path / name, change))

    edit_config((other := checkpoint("other")).path, rms_norm_eps=1e-3)
    assert "norm epsilon" in error(other)
    assert f"lacks {K}" in error(checkpoint("less", lambda ts: {n: t for n, t in ts.items() if n != K}))
    assert "[31, 64]" in error(checkpoint("shape", lambda ts: ts | {K: ts[K][1:]}))
    assert "int8" in error(checkpoint("dtype", lambda ts: ts | {K: ts[K].to(torch.int8)}))
    os.truncate(Path((cut := checkpoint("cut")).path) / "model.safetensors", 9000)
    assert "cannot read" in error(cut)
    assert "--enable-memory-saver" in error(EVERYTHING)
    trainer = Trainer(pair[2], monkeypatch)
    assert "[3]" in error(trainer.describe({K: torch.zeros(3)}))
    assert "torch's" in error(FromTrainer("group", [TensorInfo(K, "load", (1,))]))
    assert do(pair[2], DryRun(trainer.describe({f"module.{K}": torch.zeros(3)}))).unknown == [f"module.{K}"]

"""The engine's features against plain recomputation."""

import functools
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve.engine.execution.graphs import CudaGraphs
from pdserve.kernels import vector_math
from pdserve.kernels.cpu import CpuKernels
from pdserve.kernels.interface import Linear
from pdserve.kernels.reference.linear import quantize_rows
from pdserve.models.loading.weights import DummyWeights
from tests.engine.driving import record_logits, replies, run, start_engine
from tests.models.test_architectures import VARIANTS
from tests.support.models import Reference, edit_config, make_model, random_prompt

PROMPTS = [random_prompt(index, 20 + 9 * index) for index in range(12)]
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@functools.cache
def lone_replies(folder, device):
    plain = start_engine(folder, device)
    return [replies(plain, [prompt], 40, **SAMPLED)[0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "settings",
    [
        {"disable_overlap_schedule": True},
        {"disable_radix_cache": True, "disable_cuda_graph": True},
        {"chunked_prefill_size": -1, "page_size": 64},
        pytest.param({"chunked_prefill_size": 1, "max_running_requests": 3}, marks=pytest.mark.slow),
        {"max_total_tokens": 256, "num_reserved_decode_tokens": 0},
    ],
    ids=str,
)
def test_settings_do_not_change_replies(llama, device, settings):
    other = start_engine(llama, device, **settings)
    assert replies(other, PROMPTS, 40, **SAMPLED) == lone_replies(llama, device)
    assert (other.scheduler.counters.preemptions > 0) == ("max_total_tokens" in settings)
    assert other.scheduler.cache.counts().used == 0


def test_the_first_cosine_is_too_small_to_be_shared_between_threads(llama, monkeypatch):
    """The race itself is lost in one start of 200, so this checks the order that prevents it."""
    sizes, cos = [], torch.cos

    def counted(tensor):
        sizes.append(tensor.numel())
        return cos(tensor)

    functions = [counted if function is cos else function for function in vector_math.FUNCTIONS]
    monkeypatch.setattr(vector_math, "FUNCTIONS", functions)
    monkeypatch.setattr(torch.Tensor, "cos", counted)
    start_engine(llama, "cpu")
    assert sizes[0] == 1 < sizes[-1]


@pytest.mark.gpu
def test_a_small_models_full_steps_run_as_graphs(llama, monkeypatch):
    prompts = [random_prompt(index, 290 + index) for index in range(12)]
    engine, replayed = start_engine(llama, "cuda", chunked_prefill_size=1100, max_total_tokens=8192), []
    replay, owners = CudaGraphs.replay, set()
    monkeypatch.setattr(
        CudaGraphs,
        "replay",
        lambda self, shape: (replayed.append(shape), owners.add(self), replay(self, shape)),
    )
    assert replies(engine, prompts, 8) == [Reference(llama).greedy(prompt, 8) for prompt in prompts]
    assert max(shape.tokens for shape in replayed) == 1108
    assert replayed[-1] == replayed[-2] and len(owners) == 2, "a small step's sampling is a graph too"


def test_the_last_layer_runs_only_for_the_tokens_that_sample(llama, device):
    prompts = [random_prompt(index, 50) for index in range(3)]
    engine = start_engine(llama, device, chunked_prefill_size=128, disable_cuda_graph=True)
    layers, rows = engine.runner.model.layers, []
    attend, feed_forward = layers[-1]
    layers[-1] = attend, lambda hidden: (rows.append(len(hidden)), feed_forward(hidden))
    assert replies(engine, prompts, 4) == [Reference(llama).greedy(prompt, 4) for prompt in prompts]
    assert sum(rows) == 3 * 4


@pytest.mark.gpu
def test_a_second_engine_does_not_count_the_firsts_memory(llama):
    settings = {"max_total_tokens": None, "mem_fraction_static": 0.02}
    first, second = (start_engine(llama, "cuda", **settings) for _ in range(2))
    assert second.scheduler.cache.config.total_pages == pytest.approx(
        first.scheduler.cache.config.total_pages, rel=0.2
    )


def test_penalties_bias_and_minimum_length(llama, device):
    prompt, reference, expected = PROMPTS[0], Reference(llama), []
    for index in range(30):
        logits = reference.logits(prompt + expected)[-1].clone()
        for token in set(prompt + expected):
            logits[token] = logits[token] / 1.2 if logits[token] > 0 else logits[token] * 1.2
        for token, count in Counter(expected).items():
            logits[token] -= -0.3 * count + 0.7
        logits[5] += 3
        logits[9] += 50 if index >= 29 else -torch.inf
        expected.append(int(logits.argmax()))
    options = {
        "repetition_penalty": 1.2,
        "frequency_penalty": -0.3,
        "presence_penalty": 0.7,
        "min_tokens": 29,
    }
    options |= {"logit_bias": ((5, 3.0), (9, 50.0)), "stop_token_ids": frozenset([9])}
    [deltas] = run(start_engine(llama, device), [prompt], 100, **options)
    assert [delta.tokens[0] for delta in deltas] == expected
    assert deltas[-1].finish == "stop"


@pytest.mark.parametrize("length", [2, 16, 17, 30, 100])
def test_siblings_share_one_prefill(llama, device, length):
    engine, prompt = start_engine(llama, device), random_prompt("siblings", length)
    assert replies(engine, [prompt] * 4, 20, has_siblings=True) == [Reference(llama).greedy(prompt, 20)] * 4
    assert engine.scheduler.counters.prompt_tokens_computed == length + 3


def test_dummy_weights_are_equal_everywhere_and_normal(device):
    name, shape = "model.layers.0.mlp.up_proj.weight", (3000, 256)
    weights = DummyWeights(torch.device(device)).read(name, shape).cpu()
    assert torch.equal(weights, DummyWeights(torch.device("cpu")).read(name, shape))
    assert float(weights.float().std()) == pytest.approx(0.02, rel=0.02)
    assert len(weights.float().unique(dim=0)) == 3000


def test_the_fingerprint_sees_one_changed_weight(llama, tmp_path):
    folder = make_model(tmp_path)
    assert start_engine(folder).fingerprint == start_engine(llama).fingerprint
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][17, 3] += 1e-3
    save_file(weights, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    assert start_engine(folder).fingerprint["weights"] != start_engine(llama).fingerprint["weights"]


def first_logits(engine):
    rows = record_logits(engine)
    replies(engine, [PROMPTS[3]], 1)
    return rows[0]


@pytest.mark.parametrize("per_tensor", [False, True])
def test_fp8_checkpoints_load_as_they_are(llama, device, tmp_path, per_tensor):
    make_model(tmp_path)
    weights = load_file(f"{llama}/model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        values, scale = quantize_rows(weights[name].view(1, -1) if per_tensor else weights[name])
        weights[name], weights[name + "_scale"] = values.view(weights[name].shape), scale[:, None].clone()
    save_file(weights, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    exact = Reference(llama).logits(PROMPTS[3])[-1]
    loaded = first_logits(start_engine(tmp_path, device, dtype="bfloat16"))
    assert torch.cosine_similarity(loaded, exact, 0) > 0.9
    if not per_tensor:
        assert torch.equal(
            loaded, first_logits(start_engine(llama, device, dtype="bfloat16", quantization="fp8"))
        )


def test_an_fp8_cache_halves_the_pages(llama, device):
    wide, narrow = (
        start_engine(llama, device, dtype="bfloat16", kv_cache_dtype=k) for k in ("auto", "fp8_e4m3")
    )
    assert narrow.regions["kv"].page_bytes * 2 == wide.regions["kv"].page_bytes
    assert 0.9 < torch.cosine_similarity(first_logits(narrow), first_logits(wide), 0) < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_cpu_products_equal_the_reference(dtype, rows):
    torch.manual_seed(rows)
    x, linear = (
        torch.randn(rows, 700).to(dtype),
        Linear(torch.randn(1900, 700).to(dtype), torch.randn(1900).to(dtype)),
    )
    exact = x.double() @ linear.weight.double().t() + linear.bias
    got = CpuKernels().project(x, linear)
    assert got.dtype == dtype
    assert (got - exact).norm() / exact.norm() < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_block_scaled_checkpoints_load(device, tmp_path, quantization):
    kind, overrides = VARIANTS["deepseek v3"]
    blocked, plain = (make_model(tmp_path / name, kind, **overrides) for name in ("blocked", "plain"))
    stored, restored = load_file(f"{plain}/model.safetensors"), {}
    for name in [name for name in stored if "proj" in name]:
        rows, columns = stored[name].shape
        scales = (0.5 + torch.rand(-(-rows // 24), -(-columns // 24), generator=torch.manual_seed(0))) / 100
        each = scales.repeat_interleave(24, 0).repeat_interleave(24, 1)[:rows, :columns]
        stored[name], stored[name + "_scale_inv"] = (stored[name] / each).to(torch.float8_e4m3fn), scales
        restored[name] = stored[name].float() * each
    save_file(stored, f"{blocked}/model.safetensors")
    save_file(
        {n: restored.get(n, t) for n, t in stored.items() if "_inv" not in n}, f"{plain}/model.safetensors"
    )
    edit_config(blocked, quantization_config={"quant_method": "fp8", "weight_block_size": [24, 24]})
    expected = Reference(plain).logits(PROMPTS[3])[-1]
    if quantization:
        logits = first_logits(start_engine(blocked, device, quantization="fp8", dtype="bfloat16"))
        assert torch.cosine_similarity(logits, expected, 0) > 0.8
    else:
        assert (first_logits(start_engine(blocked, device)) - expected).abs().max() < 2e-3


def test_the_fingerprint_names_rope_settings_however_they_are_spelt(llama, tmp_path):
    folder = make_model(tmp_path)
    edit_config(folder, rope_parameters=None, rope_theta=10000)
    assert start_engine(folder).fingerprint == start_engine(llama).fingerprint
    edit_config(folder, rope_theta=50000)
    assert start_engine(folder).fingerprint["rope"] == "rope_theta=50000.0,rope_type=default"

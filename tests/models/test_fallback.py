"""--model-impl transformers: small random models on the paged cache against Transformers, and refusals."""

import importlib.util
import json
import logging
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from pdserve import LLM
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.models.loading.files import describe_model
from tests.conftest import SMALL_PAGES
from tests.engine.driving import record_logits, replies, run, start_engine
from tests.models.test_architectures import DEEPSEEK, GEMMA, TOLERANCE, VARIANTS
from tests.models.test_checkpoints import weights_of, with_tensors
from tests.support.cluster import Cluster, wait_for
from tests.support.models import Reference, edit_config, make_model, random_prompt

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
MIXED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "gpt-2, with learned positions and a scale for each layer": (
        "GPT2",
        {"scale_attn_by_inverse_layer_idx": True},
    ),
    "cohere 2, with windows and a logit scale": ("Cohere2", MIXED | {"logit_scale": 0.5}),
    "granite with experts": (
        "GraniteMoe",
        {"num_local_experts": 4, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "minicpm 3, whose keys and values differ in size": (
        "MiniCPM3",
        {key: value for key, value in DEEPSEEK.items() if "dim" in key or "heads" in key}
        | {"kv_lora_rank": 32, "q_lora_rank": 48, "dim_model_base": 32},
    ),
    "sinks": VARIANTS["gpt-oss"],
    "soft caps": ("Gemma2", GEMMA | {"attn_logit_softcapping": 3.0}),
}
SLOW_FAMILIES = {
    "phi-3 with longrope": (
        "Phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "olmo 2": ("Olmo2", {}),
    "gpt-neox": ("GPTNeoX", {}),
    "starcoder 2": ("Starcoder2", {"sliding_window": 37}),
    "opt, whose body is nested": ("OPT", {"ffn_dim": 128, "word_embed_proj_dim": 32}),
    "gemma 4, whose layers differ in their heads": (
        "Gemma4Text",
        {"num_hidden_layers": 4, "global_head_dim": 32, "sliding_window": 21}
        | {"layer_types": MIXED["layer_types"] * 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8},
    ),
    "a vision tower": VARIANTS["qwen2.5 vl"],
}


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("olmo"), "Olmo3", **MIXED)


def logprob_error(engine, reference, prompts, count=6):
    """The largest, over every token of the prompts and their replies, which all run at once."""
    errors = []
    for prompt, deltas in zip(
        prompts, run(engine, prompts, count, logprobs=1, score_prompt_from=1), strict=True
    ):
        tokens = prompt + [token for delta in deltas for token in delta.tokens]
        expected = reference.logits(tokens[:-1]).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        got = deltas[0].prompt.logprobs + [each for delta in deltas for each in delta.logprobs]
        errors.append((torch.tensor([each.value for each in got]) - expected).abs().max())
    return float(torch.stack(errors).max())


def describe(folder, kind, model=None, **settings):
    """From a config.json alone, as before any weights are fetched."""
    config = json.loads(getattr(transformers, f"{kind}Config")().to_json_string(use_diff=False))
    (folder / "config.json").write_text(json.dumps(config | settings))
    own = {"model_impl": "transformers", "skip_tokenizer_init": True} | (model or {})
    return describe_model(ModelConfig(str(folder), **own))


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_FAMILIES)]
)
def test_logprobs_equal_transformers(family, device, tmp_path):
    kind, overrides = (FAMILIES | SLOW_FAMILIES)[family]
    folder = make_model(tmp_path, kind, **overrides)
    engine = start_engine(folder, device, model_impl="transformers")
    prompts = [random_prompt(family, length) for length in (2, 17, 49, 140)]
    assert logprob_error(engine, Reference(folder), prompts) < TOLERANCE


def test_prefix_hits_preemption_and_ngram_drafts(olmo, device):
    drafts = {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}
    engine = start_engine(olmo, device, max_total_tokens=256, num_reserved_decode_tokens=0, **drafts)
    reference, prompts = Reference(olmo), [random_prompt(n, 6) * 4 for n in range(6)]
    steps, launch = [], engine.runner.launch
    engine.runner.launch = lambda step: steps.append(step) or launch(step)
    assert logprob_error(engine, reference, prompts, 40) < TOLERANCE
    assert any(step.round for step in steps)
    assert sum(len(step.starts) for step in steps) > len(prompts), "none was preempted"
    long = random_prompt("cached", 100)
    [cold], [warm] = (run(engine, [long], 1) for _ in range(2))
    assert (warm[0].prompt.cached_tokens, warm[0].tokens) == (96, cold[0].tokens)


@pytest.mark.slow
def test_a_native_draft_model_and_an_fp8_cache(olmo, tmp_path):
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": make_model(tmp_path)}
    engine, reference = start_engine(olmo, disable_adaptive_speculation=True, **drafts), Reference(olmo)
    assert logprob_error(engine, reference, [random_prompt(0, 60)], 20) < TOLERANCE
    narrow = start_engine(olmo, kv_cache_dtype="fp8_e4m3")
    assert TOLERANCE < logprob_error(narrow, reference, [random_prompt(0, 60)]) < 1


def test_auto_says_that_it_falls_back_and_native_refuses(olmo, caplog):
    with caplog.at_level(logging.WARNING):
        llm = LLM(olmo, device="cpu", skip_tokenizer_init=True, max_total_tokens=256)
    assert "Olmo3ForCausalLM has no native implementation" in caplog.text
    [output] = llm.generate([5, 6, 7], max_tokens=4, temperature=0, ignore_eos=True)
    assert output.token_ids == Reference(olmo).greedy([5, 6, 7], 4)
    with pytest.raises(UsageError, match="Olmo3ForCausalLM is not supported: use one of"):
        LLM(olmo, model_impl="native")


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_without_the_extra_the_error_says_how_to_get_it(olmo, monkeypatch, implementation):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pdserve\[transformers\] with pip install 'transformers>="):
        describe_model(ModelConfig(olmo, model_impl=implementation))


@pytest.mark.parametrize(
    ("settings", "is_encoder"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, True),
        ({"model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"]}, True),
        ({"model_type": "mpnet"}, True),
        ({"model_type": "esm", "architectures": ["EsmForMaskedLM"]}, True),
        ({"model_type": "t5", "is_encoder_decoder": True}, True),
        ({"model_type": "bert", "is_decoder": True}, False),
        ({"model_type": "modernbert-decoder"}, False),
    ],
)
def test_nobody_is_told_to_install_transformers_for_an_encoder(tmp_path, monkeypatch, settings, is_encoder):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match="only decoders are served" if is_encoder else "pip install"):
        describe_model(ModelConfig(str(tmp_path)))


def test_the_fingerprint_covers_weights_config_and_implementation(olmo, tmp_path):
    def differences(first, second):
        return {name for name, _ in first.items() ^ second.items()}

    usual, name = start_engine(olmo).fingerprint, "model.layers.1.mlp.up_proj.weight"
    changed = with_tensors(olmo, tmp_path / "weights", {name: weights_of(olmo)[name].flip(0)})
    assert differences(usual, start_engine(changed).fingerprint) == {"weights"}
    copy = shutil.copytree(olmo, tmp_path / "copy")
    edit_config(copy, transformers_version="5.0.0", use_cache=False)
    assert start_engine(copy).fingerprint == usual
    edit_config(copy, rms_norm_eps=1e-3)
    assert differences(usual, start_engine(copy).fingerprint) == {"config_digest"}
    llama = make_model(tmp_path / "llama")
    native, ours = (start_engine(llama, model_impl=each).fingerprint for each in ("auto", "transformers"))
    assert native["implementation"] == "native"
    assert ours["implementation"] == f"transformers {transformers.__version__}"


def test_dummy_weights_in_16_bits_are_equal_on_every_worker(olmo, device, tmp_path):
    shutil.copy(Path(olmo) / "config.json", tmp_path)
    engines = [start_engine(tmp_path, device, load_format="dummy", dtype="bfloat16") for _ in range(2)]
    rows = [record_logits(engine) for engine in engines]
    for engine in engines:
        replies(engine, [random_prompt(0, 20)], 2)
    assert engines[0].fingerprint == engines[1].fingerprint
    assert torch.equal(rows[0][1], rows[1][1]) and rows[0][1].std() > 0.01


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("Jamba", {}, "recurrent layers"),
        ("Lfm2", {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}, "convolution layers"),
        ("T5", {}, "an encoder"),
        ("Bert", {"num_hidden_layers": 1}, "bidirectional attention"),
        ("Olmo2", {"is_causal": False, "num_hidden_layers": 1}, "bidirectional attention"),
        ("Llama4Text", {}, "chunked attention"),
        ("Falcon", {"alibi": True}, "ALiBi"),
        ("Bloom", {}, "do not use Transformers' attention interface"),
        ("Gemma3nText", {}, "KV that is shared between layers"),
        ("DeepseekV32", {}, "sparse attention"),
        ("Doge", {"num_hidden_layers": 1}, "changes the attention mask"),
        ("Olmo2", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("Olmo2", {"architectures": ["Olmo2ForSequenceClassification"]}, "is Olmo2ForCausalLM"),
        ("Olmo2", {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "own code is never run"),
        ("Olmo2", {"hidden_size": "wide"}, "rejects its config.json"),
        ("Olmo2", {"num_hidden_layers": 10**8}, "more than 1024 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_named_before_weights_are_fetched(tmp_path, kind, settings, named):
    with pytest.raises(UsageError, match=f"cannot be served with --model-impl transformers, .*{named}"):
        describe(tmp_path, kind, **settings)


def test_a_mask_that_is_not_causal_only_in_long_sequences_is_refused(olmo, monkeypatch):
    module = transformers.models.olmo3.modeling_olmo3
    in_chunks = partial(
        module.create_causal_mask, and_mask_function=lambda b, h, q, k: q // 2048 == k // 2048
    )
    monkeypatch.setattr(module, "create_causal_mask", in_chunks)
    with pytest.raises(UsageError, match="chunked or sparse attention"):
        describe_model(ModelConfig(olmo))


def test_settings_that_cannot_work_are_named(olmo):
    with pytest.raises(UsageError, match="leave out --quantization"):
        start_engine(olmo, quantization="fp8")
    with pytest.raises(UsageError, match=r"EAGLE3 head .*use --speculative-algorithm NGRAM"):
        start_engine(olmo, speculative_algorithm="EAGLE3", load_format="dummy")
    with pytest.raises(UsageError, match="leave out --tp-size"):
        describe_model(ModelConfig(olmo, skip_tokenizer_init=True)).spec.check_sizes(2, 1)


def test_longrope_is_served_only_while_cached_keys_stay_right(tmp_path):
    phi = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}
    phi |= {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}
    assert describe(tmp_path, "Phi3", **phi).card.context_length == 256
    with pytest.raises(UsageError, match=r"longrope.*lower --context-length to 256"):
        describe(tmp_path, "Phi3", {"context_length": 257}, **phi)


def test_a_model_far_larger_than_memory_is_described(tmp_path):
    sizes = {"hidden_size": 2**15, "intermediate_size": 2**22, "num_hidden_layers": 2}
    spec = describe(tmp_path, "Olmo2", num_attention_heads=256, num_key_value_heads=8, **sizes).spec
    assert (spec.layers, spec.kv_heads, spec.head_dim) == (2, 8, 128)
    assert spec.layer_parameters == pytest.approx(2 * 3 * 2**37, rel=0.01)


def test_no_code_that_a_config_names_is_run(olmo, tmp_path):
    folder = shutil.copytree(olmo, tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "mine.Mine")
    edit_config(folder, auto_map=classes, attn_implementation="mine", experts_implementation="mine")
    assert start_engine(folder).fingerprint == start_engine(olmo).fingerprint
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_finds_a_layer_that_mixes_tokens_by_itself(olmo, monkeypatch, dtype):
    mlp = transformers.models.olmo3.modeling_olmo3.Olmo3MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x + 0.002 * x.cumsum(1)))
    with pytest.raises(UsageError, match="logits on the paged cache differ from its own"):
        start_engine(olmo, dtype=dtype)


def test_weights_that_do_not_fit_the_config_are_named(olmo, tmp_path):
    folder = shutil.copytree(olmo, tmp_path / "model")
    edit_config(folder, intermediate_size=96)
    with pytest.raises(UsageError, match=r"is \[64, 128\] .* config.json implies \[64, 96\]"):
        start_engine(folder)
    edit_config(folder, intermediate_size=128, attention_bias=True)
    with pytest.raises(UsageError, match=r"lacks model.layers.0.self_attn.k_proj.bias"):
        start_engine(folder)
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    with pytest.raises(UsageError, match=r"quantised \(it has .*weight_scale"):
        start_engine(with_tensors(olmo, tmp_path / "scaled", scale))


@pytest.mark.slow
def test_through_the_split_with_a_host_cache_and_a_failover(olmo):
    reference, long = Reference(olmo), random_prompt("split", 400)
    pool = ("--max-total-tokens", 1024, "--enable-hierarchical-cache", "--hicache-ratio", 8)
    flags = ("--model-impl", "transformers", "--skip-tokenizer-init", *SMALL_PAGES, *pool)

    def check(prompts, answers):
        assert answers == [reference.choices(*pair) for pair in zip(prompts, answers, strict=True)]

    with Cluster() as cluster:
        cluster.add_router()
        _, decode = (cluster.add_worker(olmo, mode, *flags) for mode in ("prefill", "decode"))
        cluster.wait_ready(workers=2)
        check([long], cluster.generate_all([long], 20))
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
        others = [random_prompt("others", length) for length in (1, 20, 300, 450, 600)]
        check(others, cluster.generate_all(others, 12))
        fork = long[:200] + others[1]
        check([fork], cluster.generate_all([fork], 8))
        wait_for(lambda: cluster.counter("prefill", "host_pages_loaded"))
        for ids in cluster.stream(others[1], 300):
            if len(ids) > 3:
                decode.popen.kill()
        assert len(ids) == 300
        check([others[1]], [ids])
        wait_for(lambda: " leaves decode-" in cluster.processes[0].log)

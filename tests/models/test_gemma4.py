"""Gemma 4's published configs, its pages, and what it refuses. Its logits are in test_architectures.py."""

import json
from dataclasses import replace

import pytest

from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import request_pages
from pdserve.models.architectures import parse_spec
from pdserve.models.drafts.files import describe_drafter
from pdserve.models.loading.files import describe_model
from pdserve.models.loading.fingerprint import describe_spec
from pdserve.sim.matching import profile_for
from pdserve.sim.profile import load_profile
from tests.conftest import SMALL_PAGES
from tests.models.test_architectures import GEMMA4, GEMMA4_EXPERTS, GEMMA4_SMALL, TOLERANCE
from tests.models.test_families import PROMPT, sharded_logits
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import Reference, make_model, random_prompt

KIB, MIB = 1 << 10, 1 << 20
LARGE = {
    "model_type": "gemma4_text",
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


def sizes(layers, hidden, intermediate, heads, kv_heads, full_kv_heads):
    counts = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    counts |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return LARGE | counts | {"num_global_key_value_heads": full_kv_heads}


DENSE_31B = sizes(60, 5376, 21504, 32, 16, 4)
EXPERTS_26B = sizes(30, 2816, 2112, 16, 8, 2) | {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}


def spec_of(text):
    return parse_spec({"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text})


@pytest.mark.parametrize(
    ("config", "parameters", "token_bytes", "window_bytes", "padding"),
    [
        (DENSE_31B, 30_696_013_824, 80 * KIB, 800 * MIB, 0),
        (EXPERTS_26B, 25_221_627_904, 20 * KIB, 200 * MIB, 60 * MIB),
    ],
    ids=["31b", "26b"],
)
def test_the_published_sizes(config, parameters, token_bytes, window_bytes, padding):
    spec = spec_of(config)
    assert spec.layer_parameters + spec.embedding_parameters == parameters  # Transformers' matrices
    groups = spec.cache_groups()
    page = spec.pool_layout(groups, 1, 2).page_bytes
    for tokens in (1024, 32768):  # only the window's pages have padding, so it does not grow
        taken = request_pages(groups.windows, 1, tokens) * page
        assert taken == tokens * token_bytes + window_bytes + padding


def test_both_spellings_of_the_full_layers_sizes_give_one_fingerprint():
    def by_layer(kv_heads):
        heads = {"head_dim": 512, "num_key_value_heads": kv_heads}
        return DENSE_31B | {"per_layer_config": {f"{layer:02}": heads for layer in range(5, 60, 6)}}

    published, same, other = (describe_spec(spec_of(each)) for each in (DENSE_31B, by_layer(4), by_layer(8)))
    assert same == published
    assert [name for name in published if other[name] != published[name]] == ["full_attention.kv_heads"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"per_layer_config": {"59": {"head_dim": 512}}}, "per_layer_config .* layer 5"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config .* layer 0"),
        ({"num_global_key_value_heads": 5}, "cannot have 5 KV heads"),
        ({"num_kv_shared_layers": 56}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 60}, "num_kv_shared_layers"),
        ({"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "lacks 'num_experts'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_named(changes, named):
    with pytest.raises(UsageError, match=named):
        spec_of(DENSE_31B | changes)


def test_a_parallel_size_must_suit_every_layer():
    with pytest.raises(UsageError, match="3 KV heads: use one of 1, 3, 6, 12, 24"):
        spec_of(sizes(6, 48, 48, 24, 12, 3)).check_sizes(2, 1)
    with pytest.raises(UsageError, match="MLP width of 2114"):  # of the MLP beside the experts
        spec_of(EXPERTS_26B | {"intermediate_size": 2114}).check_sizes(4, 1)


def test_it_can_have_a_dummy_head_but_cannot_be_a_draft_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS_26B))
    model = ModelConfig(str(tmp_path), load_format="dummy", skip_tokenizer_init=True)
    target = describe_model(model)
    head = describe_drafter(SpeculationConfig("EAGLE3"), model, target, [1]).spec
    llama = parse_spec(
        EXPERTS_26B
        | {"model_type": "llama", "vocab_size": 32000, "head_dim": 256}
        | {"max_position_embeddings": 131072, "tie_word_embeddings": True}
    )
    assert head == replace(llama, model_type="gemma4_text", layers=1, window=1024)
    with pytest.raises(UsageError, match="a draft model cannot have layers with different head sizes"):
        describe_drafter(SpeculationConfig("STANDALONE", str(tmp_path)), model, target, [1])


@pytest.mark.slow
def test_the_unified_family_with_biases_and_a_scaled_rope(tmp_path):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.3, "rope_theta": 500.0, "factor": 2.0}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    settings = {key: value for key, value in GEMMA4.items() if key != "hidden_size_per_layer_input"}
    folder = make_model(tmp_path, "Gemma4UnifiedText", **settings, attention_bias=True, rope_parameters=ropes)
    assert (sharded_logits(folder, 2) - Reference(folder).logits(PROMPT)).abs().max() < TOLERANCE


@pytest.mark.slow
def test_through_the_split_between_unequal_ranks(tmp_path):
    """With every option at once. Two ranks divide the window layers' heads, and replicate the others'.

    So the window's pages are the larger ones in one pool, and the smaller ones in the other.
    """
    full_heads = {"attention_k_eq_v": True, "global_head_dim": 24}
    folder = make_model(tmp_path, "Gemma4Text", **GEMMA4_SMALL | GEMMA4_EXPERTS | full_heads)
    reference = Reference(folder)
    flags = (
        "--prefill-tp-size",
        2,
        "--decode-tp-size",
        1,
        "--ep-size",
        2,
        "--speculative-algorithm",
        "NGRAM",
    )
    pool = ("--max-total-tokens", 384, "--enable-hierarchical-cache", "--hicache-ratio", 8)
    with Cluster.up(folder, "--skip-tokenizer-init", *SMALL_PAGES, *pool, *flags) as cluster:
        long = random_prompt("gemma 4", 200)
        for prompt in (long, long[:5], random_prompt("evicts", 340), long + long[:30]):
            reply = cluster.call("/generate", generate_body(prompt, 30) | {"return_logprob": True})[1]
            tokens, scored = reply["output_ids"], reply["meta_info"]["output_token_logprobs"]
            best = reference.logits(prompt + tokens[:-1])[-30:].log_softmax(-1).max(-1)
            assert tokens == best.indices.tolist()
            assert [value for value, _, _ in scored] == pytest.approx(best.values.tolist(), abs=1e-3)
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
        wait_for(lambda: cluster.counter("prefill", "host_pages_loaded"))
        cluster.wait_clean()


def test_no_profile_matches_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(sizes(32, 4096, 14336, 32, 8, 8)))
    with pytest.raises(UsageError, match=r"differs \(layers with different head sizes"):
        profile_for(str(tmp_path), load_profile("h100-8b"), "h100-8b")

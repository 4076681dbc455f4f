"""DeepSeek-V3.2 and GLM-5, at contexts longer than their selection. test_architectures.py has them too."""

from pathlib import Path

import pytest
import torch

from pdserve.common.errors import UsageError
from pdserve.models.architectures import parse_spec
from pdserve.models.formats.sizing import layer_bytes
from pdserve.models.loading.files import read_json
from tests.conftest import SMALL_PAGES
from tests.engine.driving import record_logits, replies, run, start_engine
from tests.models.quantized import quantize_model
from tests.models.test_checkpoints import weights_of, with_tensors
from tests.models.test_families import make_variant
from tests.models.test_formats import PROMPT, WRITERS, assert_shards_alike
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import Reference, random_prompt

SPARSE = ["deepseek v3.2", "glm 5"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: make_variant(tmp_path_factory.mktemp("sparse"), family) for family in SPARSE}


@pytest.mark.parametrize("family", [pytest.param("deepseek v3.2", marks=pytest.mark.slow), "glm 5"])
def test_block_fp8_with_tensor_and_expert_parallelism(models, family, tmp_path):
    def as_published(name):
        return ("_proj" in name or "indexer.w" in name) and "weights_proj" not in name

    restored = quantize_model(models[family], tmp_path / "fp8", WRITERS["block fp8"], as_published)
    expected = Reference(with_tensors(models[family], tmp_path / "restored", restored)).logits(PROMPT)
    assert_shards_alike(tmp_path / "fp8", expected, (2, 1), (4, 2))


def test_an_fp8_cache(models, device):
    """Rounding sometimes changes a token's selection or its experts, so the typical token is compared."""
    prompt, engine = random_prompt(0, 14), start_engine(models["glm 5"], device, kv_cache_dtype="fp8_e4m3")
    rows = record_logits(engine)
    [reply] = replies(engine, [prompt], 12)
    expected = Reference(models["glm 5"]).logits(prompt + reply[:-1])[len(prompt) - 1 :]
    errors = (torch.stack(rows) - expected).norm(dim=1) / expected.norm(dim=1)
    assert engine.pool.itemsize == 1 and 1e-3 < errors.median() < 0.45


@pytest.mark.parametrize("family", SPARSE)
def test_the_indexers_weights_are_counted(models, family):
    spec = parse_spec(read_json(Path(models[family], "config.json")))
    stored = [t for name, t in weights_of(models[family]).items() if t.ndim > 1 and ".gate.w" not in name]
    assert spec.layer_parameters + spec.embedding_parameters == sum(t.numel() for t in stored)


def test_as_its_own_drafter(models):
    folder, prompt = models["glm 5"], random_prompt("drafts", 37)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder}
    engine = start_engine(folder, disable_adaptive_speculation=True, **drafting)
    [deltas], counters = run(engine, [prompt], 16), engine.scheduler.counters
    reply = [token for delta in deltas for token in delta.tokens]
    assert reply == Reference(folder).choices(prompt, reply)
    assert counters.draft_tokens_accepted == counters.draft_tokens > 0


PUBLISHED = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
V32 = (
    PUBLISHED
    | {"model_type": "deepseek_v32", "num_hidden_layers": 61, "hidden_size": 7168, "vocab_size": 129280}
    | {"intermediate_size": 18432, "num_attention_heads": 128, "q_lora_rank": 1536, "index_n_heads": 64}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "n_group": 8, "topk_group": 4}
)
GLM_5_2 = (
    PUBLISHED
    | {"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "hidden_size": 6144, "vocab_size": 154880}
    | {"intermediate_size": 12288, "num_attention_heads": 64, "q_lora_rank": 2048, "index_n_heads": 32}
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}
    | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
)


@pytest.mark.parametrize(("config", "billions", "indexers"), [(V32, 672, 61), (GLM_5_2, 743, 21)])
def test_published_sizes(config, billions, indexers):
    spec = parse_spec(config)
    assert round((spec.layer_parameters + spec.embedding_parameters) / 1e9) == billions
    assert layer_bytes(spec, None, 2) == pytest.approx(billions * 1e9, rel=0.04)
    needed = 2 * (spec.layers * 576 + indexers * 128)
    assert needed <= spec.kv_layout(1, 2).page_bytes < 1.001 * needed


@pytest.mark.parametrize(
    "names", [{"architectures": ["DeepseekV3ForCausalLM"]}, {"model_type": "deepseek_v3"}], ids=str
)
def test_a_copy_of_v32_under_v3s_name_keeps_its_indexer(names):
    assert parse_spec(V32 | names) == parse_spec(V32)


def test_null_settings_of_shared_selections_are_the_defaults():
    def shared(period):
        changes = {"num_hidden_layers": 6, "index_topk_freq": period, "index_skip_topk_offset": None}
        return parse_spec(GLM_5_2 | changes).indexer.shared

    assert (shared(None), shared(2)) == (set(), {2, 4})


def test_no_layer_writes_to_a_part_of_the_page_that_may_have_been_sent():
    for number in range(64):
        pattern = "F" + f"{number:06b}".replace("0", "F").replace("1", "S")
        spec = parse_spec(GLM_5_2 | {"num_hidden_layers": 7, "index_topk_pattern": pattern})
        columns, part, end = spec.latent_columns(), spec.kv_layout(1, 1).head_dim, 0
        for layer, (kind, own) in enumerate(zip(pattern, columns, strict=True)):
            assert len(own) == {"F": 704, "S": 576}[kind] and own.start >= max(end, layer * part)
            end = own.stop
        assert end <= 7 * part


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"index_topk_pattern": "S" * 78}, "full for the first"),
        ({"indexer_types": ["full"]}, "for each layer"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ({"index_topk": 0}, "positive"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"model_type": "deepseek_v41"}, "no support for the layers that DeepSeek-V4.1 adds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_named(changes, named):
    with pytest.raises(UsageError, match=named):
        parse_spec(GLM_5_2 | changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", SPARSE)
def test_through_the_split(models, family):
    """Between unequal ranks, over TCP, with the prefix and host caches and n-gram drafts."""
    reference, larger = Reference(models[family]), "prefill" if family == "glm 5" else "decode"
    flags = (f"--{larger}-tp-size", 2, "--speculative-algorithm", "NGRAM", "--chunked-prefill-size", 53)
    flags += ("--disaggregation-transfer-backend", "tcp", "--disable-adaptive-speculation")
    pool = ("--max-total-tokens", 256, "--enable-hierarchical-cache", "--hicache-ratio", 8)
    with Cluster.up(models[family], "--skip-tokenizer-init", *SMALL_PAGES, *pool, *flags) as cluster:
        long, hits = random_prompt(family, 131), []
        other = random_prompt("other", 101)
        for prompt in (long, long[:5], long[:77] + other, random_prompt("evicts", 223), long + long[:30]):
            reply = cluster.call("/generate", generate_body(prompt, 23) | {"return_logprob": True})[1]
            tokens, scored = reply["output_ids"], reply["meta_info"]["output_token_logprobs"]
            best = reference.logits(prompt + tokens[:-1])[-23:].log_softmax(-1).max(-1)
            assert tokens == best.indices.tolist()
            assert [value for value, _, _ in scored] == pytest.approx(best.values.tolist(), abs=1e-3)
            hits.append(reply["meta_info"]["cached_tokens"])
        assert hits[2] and hits[4]
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
        wait_for(lambda: cluster.counter("decode", "draft_tokens"))
        wait_for(lambda: cluster.counter("prefill", "host_pages_loaded"))
        cluster.wait_clean()

"""Every architecture and variant, as a small random model, against Transformers' logits."""

import json
from pathlib import Path

import pytest
import torch

from pdserve.models import architectures
from pdserve.models.shapes import SHAPES
from tests.engine.driving import record_logits, replies, run, start_engine
from tests.support.models import Reference, make_model, random_prompt

TOLERANCE = 2e-3  # of logits that spread over several units
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
GROUPED = DEEPSEEK | {"q_lora_rank": 48, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LONG = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "max_position_embeddings": 256}
# With few index heads, many tokens would tie at a score of 0, and Transformers breaks ties arbitrarily.
INDEXER = GROUPED | {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 13}
GEMMA = {
    "sliding_window": 21,
    "query_pre_attn_scalar": 24,
    "final_logit_softcapping": 6.0,
    "num_hidden_layers": 3,
}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "sliding_window": 21,
    "final_logit_softcapping": 6.0,
    "global_head_dim": 48,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 48}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 512,
    "num_kv_shared_layers": 5,
    "use_double_wide_mlp": True,
}
MINISTRAL = {
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    "max_position_embeddings": 256,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
QWEN_VL = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
    "tower": {"vision_config": QWEN_VISION},
}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
DELTA_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 48}
QWEN3_5_VL = QWEN_VL | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
}
MAMBA2 = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 4, "chunk_size": 32}
NEMOTRON_MOE = (
    MAMBA2
    | {"hybrid_override_pattern": "ME*EM", "n_routed_experts": 8, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48, "routed_scaling_factor": 1.5}
)
VARIANTS = {
    "llama": ("Llama", {}),
    "llama, tied and sharded": ("Llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama with biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3 rope": (
        "Llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e3}},
    ),
    "linear rope": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "yarn": ("Llama", {"rope_parameters": YARN, "max_position_embeddings": 256}),
    "yarn, tuned": (
        "Llama",
        {
            "rope_parameters": YARN
            | {"beta_fast": 4.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5},
            "max_position_embeddings": 256,
        },
    ),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mistral with a window": ("Mistral", {"sliding_window": 37}),
    "qwen2": ("Qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112}),
    "qwen2, windows on most layers": (
        "Qwen2",
        {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3 moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe, partly dense": ("Qwen3Moe", EXPERTS | {"mlp_only_layers": [0]}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "deepseek v2 lite": ("DeepseekV2", DEEPSEEK | LONG),
    "deepseek v2": ("DeepseekV2", GROUPED | {"topk_method": "group_limited_greedy"}),
    "deepseek v3": ("DeepseekV3", GROUPED | LONG),
    "kimi k2": (
        "DeepseekV3",
        GROUPED
        | LONG
        | {"n_group": 1, "topk_group": 1}
        | {
            "rope_parameters": YARN
            | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "deepseek v3.2": ("DeepseekV32", INDEXER | LONG),
    "glm 5": (
        "GlmMoeDsa",
        INDEXER
        | {"num_hidden_layers": 5, "indexer_types": ["full", "shared", "shared", "full", "shared"]}
        | {"mlp_layer_types": ["dense", "sparse", "dense", "dense", "sparse"]},
    ),
    "glm 4.7 flash": ("Glm4MoeLite", GROUPED),
    "qwen2 moe": ("Qwen2Moe", EXPERTS | {"shared_expert_intermediate_size": 48}),
    "glm4 moe": (
        "Glm4Moe",
        {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    ),
    "minimax m2": ("MiniMaxM2", {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 4}),
    "ministral 3": ("Ministral3", MINISTRAL),
    "gpt-oss": (
        "GptOss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
        | {"sliding_window": 21, "swiglu_limit": 1.5, "max_position_embeddings": 256}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "gemma 2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 3.0}),
    "gemma 3": ("Gemma3Text", GEMMA3),
    "gemma 3 with a tower": (
        "Gemma3",
        GEMMA3
        | {"final_logit_softcapping": None, "tower": {"vision_config": VISION, "mm_tokens_per_image": 4}},
    ),
    "gemma 4": ("Gemma4Text", GEMMA4),
    "gemma 4 moe with a tower": (
        "Gemma4",
        GEMMA4
        | GEMMA4_EXPERTS
        | {"use_bidirectional_attention": "vision", "pad_token_id": 0}
        | {"tower": {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}}},
    ),
    "gemma 4 small": ("Gemma4Text", GEMMA4_SMALL),
    "ministral 3 with a tower": (
        "Mistral3",
        MINISTRAL
        | {"model_type": "ministral3", "tower": {"vision_config": VISION | {"model_type": "pixtral"}}},
    ),
    "qwen2.5 vl": ("Qwen2_5_VL", QWEN_VL),
    "qwen3 vl": ("Qwen3VL", QWEN_VL),
    "qwen3 vl moe": ("Qwen3VLMoe", QWEN_VL | EXPERTS | {"moe_intermediate_size": 48}),
    "qwen3.5": ("Qwen3_5Text", DELTA),
    "qwen3.5 with a tower": ("Qwen3_5", DELTA | QWEN3_5_VL | {"attention_bias": True}),
    "qwen3.5 moe": ("Qwen3_5MoeText", DELTA_MOE),
    "qwen3.5 moe with a tower": ("Qwen3_5Moe", DELTA_MOE | QWEN3_5_VL),
    "qwen3 next": ("Qwen3Next", DELTA_MOE | {"mlp_only_layers": [1]}),
    "nemotron-h": ("NemotronH", MAMBA2 | {"hybrid_override_pattern": "M-M*-", "use_conv_bias": False}),
    "nemotron 3": ("NemotronH", NEMOTRON_MOE | {"hybrid_override_pattern": "ME*M-"}),
    "nemotron 3, latent experts and biases": (
        "NemotronH",
        NEMOTRON_MOE | {"moe_latent_size": 48, "mlp_bias": True, "use_bias": True, "n_group": 2},
    ),
}
# These differ little from a variant that `make test` runs.
SLOW = ("kimi k2", "ministral 3", "gemma 2", "gemma 3", "gemma 4", "qwen2.5 vl", "qwen3 vl", "qwen3 vl moe")
SLOW += ("qwen3.5 with a tower", "qwen3.5 moe", "qwen3.5 moe with a tower")
SLOW += ("glm 4.7 flash", "nemotron-h", "nemotron 3, latent experts and biases")


def logit_error(engine, reference, prompt, count=12):
    rows = record_logits(engine)
    [reply] = replies(engine, [prompt], count)
    expected = reference.logits(prompt + reply[:-1])[len(prompt) - 1 :]
    return float((torch.stack(rows) - expected).abs().max())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in VARIANTS]
)
def test_logits_equal_transformers(variant, device, tmp_path):
    kind, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, kind, **overrides)
    engine, reference = start_engine(folder, device), Reference(folder)
    assert logit_error(engine, reference, random_prompt(variant, 140)) < TOLERANCE
    prompts = [random_prompt(variant, length) for length in (1, 16, 17, 47, 48, 49, 100, 140)]
    assert replies(engine, prompts, 8) == [reference.greedy(prompt, 8) for prompt in prompts]


def test_the_comparison_notices_two_swapped_pages(llama):
    engine = start_engine(llama)
    launch = engine.runner.launch

    def swapping(step):
        if step.decode_positions == [70]:  # the last page is partial, so its order matters to attention
            engine.pool[[1, 5]] = engine.pool[[5, 1]]
        return launch(step)

    engine.runner.launch = swapping
    assert logit_error(engine, Reference(llama), random_prompt(0, 70)) > 100 * TOLERANCE


def test_the_comparison_notices_a_shifted_position(llama):
    engine = start_engine(llama)
    launch, table = engine.runner.launch, engine.runner.model.layers[0][0].attention.cos_sin

    def shifting(step):
        if step.decode_positions == [70]:
            table.copy_(table.roll(1, 0))
        return launch(step)

    engine.runner.launch = shifting
    assert logit_error(engine, Reference(llama), random_prompt(0, 70)) > 100 * TOLERANCE


def test_the_older_spelling_of_rope_settings(tmp_path):
    folder = make_model(tmp_path, rope_parameters=YARN | {"rope_theta": 777.0}, max_position_embeddings=256)
    reference, path = Reference(folder), Path(folder) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    older = {
        "rope_theta": 777.0,
        "rope_scaling": {"type": "yarn", "factor": 4},
        "max_position_embeddings": 64,
    }
    path.write_text(json.dumps(config | older), encoding="utf-8-sig")
    engine = start_engine(folder)
    assert engine.card.context_length == 256
    assert logit_error(engine, reference, random_prompt(0, 140)) < TOLERANCE


def test_prompt_and_reply_logprobs(llama, device):
    engine, prompt = start_engine(llama, device), random_prompt("scored", 150)
    for first in (1, 1, 100):  # cold, warm, and with a prefix that may come from the cache
        [deltas] = run(engine, [prompt], 5, logprobs=3, score_prompt_from=first)
        tokens = prompt + [delta.tokens[0] for delta in deltas]
        expected = Reference(llama).logits(tokens[:-1]).log_softmax(-1)[first - 1 :]
        got = deltas[0].prompt.logprobs + [delta.logprobs[0] for delta in deltas]
        wanted = expected.gather(1, torch.tensor(tokens[first:])[:, None])[:, 0]
        assert [logprob.value for logprob in got] == pytest.approx(wanted.tolist(), abs=1e-3)
        assert [[token for token, _ in logprob.top] for logprob in got] == expected.topk(3).indices.tolist()
    assert deltas[0].prompt.cached_tokens == 96


def test_a_file_of_helpers_or_a_repeated_name_breaks_no_family(tmp_path, monkeypatch, caplog):
    (tmp_path / "shared_helpers.py").write_text("WIDTH = 1")
    (tmp_path / "second_llama.py").write_text('NAMES = ("LlamaForCausalLM",)')
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    assert architectures.parse_spec(SHAPES["8b"]).layers == 32
    assert "second_llama is ignored" in caplog.text

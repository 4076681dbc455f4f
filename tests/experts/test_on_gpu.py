"""Real ranks that share one GPU, with real kernels, collectives and CUDA graphs, against one rank."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdserve.models.experts.sizes import NIXL_BUILDS
from pdserve.models.shapes import SHAPES
from tests.conftest import SMALL_PAGES
from tests.engine.driving import run, start_engine
from tests.engine.speculation.mtp_heads import model_with_head
from tests.support.cluster import Cluster, generate_body
from tests.support.models import random_prompt

pytestmark = pytest.mark.gpu
SMALL = {"max_total_tokens": 2048, "max_running_requests": 2, "chunked_prefill_size": 64}
SMALL |= {"mem_fraction_static": 0.03, "context_length": 256}
BALANCE = ("--enable-eplb", "--ep-num-redundant-experts", 2, "--eplb-rebalance-num-iterations", 4)
NEXTN = ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", 1)


def worst_difference(folder, flags, **settings):
    """Between two attention sets' log-probabilities, and those that one rank gives the same tokens."""
    settings |= SMALL
    flags += ("--tp", 2, "--attn-dp-size", 2, "--ep", 2, "--gpu-id-step", 0, "--device", "cuda", *SMALL_PAGES)
    flags += (
        "--skip-tokenizer-init",
        *(f"--{key.replace('_', '-')}={value}" for key, value in settings.items()),
    )
    prompts, worst = [random_prompt("gpu", length) for length in (150, 5, 3, 40)], 0

    def ask(prompt):
        status, reply = cluster.call("/generate", generate_body(prompt, 16) | {"return_logprob": True})
        assert status == 200, reply
        return reply["output_ids"], [value for value, _, _ in reply["meta_info"]["output_token_logprobs"]]

    with Cluster() as cluster, ThreadPoolExecutor(3) as pool:
        cluster.add_router()
        cluster.add_worker(folder, "colocated", *flags)
        alone = start_engine(folder, "cuda", **settings)
        cluster.wait_ready(workers=2)
        replies = [ask(prompts[0]), *pool.map(ask, prompts[1:])]  # during the first, one set is idle
        assert all(worker["counters"]["tokens_generated"] for worker in cluster.workers())
        assert ("times the mean load" in cluster.logs) == ("--enable-eplb" in flags)
    for prompt, (tokens, logprobs) in zip(prompts, replies, strict=True):
        [[delta]] = run(alone, [prompt + tokens], 1, score_prompt_from=len(prompt))
        worst = max(worst, *(abs(a.value - b) for a, b in zip(delta.prompt.logprobs, logprobs, strict=True)))
    print("the worst difference in a log-probability:", worst)
    return worst


def test_sets_with_drafts_overlap_and_balancing(tmp_path):
    folder = model_with_head(tmp_path, "deepseek v3", 512).target
    assert worst_difference(folder, (*BALANCE, *NEXTN, "--enable-two-batch-overlap"), dtype="float32") < 2e-3


@pytest.mark.parametrize("backend", ["nccl", "nixl"])
def test_fp8_rows_to_block_fp8_experts(tmp_path, backend):
    if backend == "nixl" and not any(map(importlib.util.find_spec, NIXL_BUILDS)):
        pytest.skip("nixl_ep is not installed")
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "hidden_size": 2048, "vocab_size": 512}
    small |= {"moe_intermediate_size": 256, "num_attention_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
    # Every token takes every expert. In 16 bits a near tie could otherwise give the two runs different ones.
    small |= {"n_routed_experts": 6, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["671b"] | small))
    flags = ("--ep-num-redundant-experts", 2, "--moe-a2a-backend", backend, "--enable-two-batch-overlap")
    assert worst_difference(tmp_path, flags, dtype="bfloat16", load_format="dummy") < 0.15

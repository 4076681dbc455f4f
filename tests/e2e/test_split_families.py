"""The newer families that no other test runs through the split, against Transformers' log-probabilities."""

import pytest

from tests.conftest import SMALL_PAGES
from tests.models.test_architectures import TOLERANCE
from tests.models.test_families import make_variant
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import Reference, random_prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["gpt-oss", "gemma 3", "glm4 moe", "minimax m2", "kimi k2", "qwen2 moe", "ministral 3"]
)
def test_log_probabilities_through_the_split(tmp_path, variant):
    folder, prompt = make_variant(tmp_path, variant), random_prompt(variant, 150)
    with Cluster.up(folder, "--skip-tokenizer-init", *SMALL_PAGES) as cluster:
        body = generate_body(prompt, 12) | {"return_logprob": True, "logprob_start_len": 0}
        meta = cluster.call("/generate", body)[1]["meta_info"]
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
        assert cluster.counter("decode", "prompt_tokens_computed") == 0
    values, tokens, _ = zip(*meta["input_token_logprobs"][1:], *meta["output_token_logprobs"], strict=True)
    expected = Reference(folder).logits([prompt[0], *tokens[:-1]]).log_softmax(-1)[range(len(tokens)), tokens]
    assert list(values) == pytest.approx(expected.tolist(), abs=TOLERANCE)

"""The 8B shape on one GPU, through the router, with prefill and decode as two processes."""

import pytest
import torch
import transformers
from transformers.integrations import sdpa_attention

from pdserve.models.loading.weights import DummyWeights
from pdserve.models.shapes import SHAPES
from tests.support.cluster import Cluster, generate_body
from tests.support.models import random_prompt

pytestmark = pytest.mark.gpu

LENGTHS = (5, 64, 700, 1500, 4096, 9000)  # through graphs, eager steps, cuDNN, and several chunks
REPLY = 24


def transformers_model(shape):
    config = transformers.LlamaConfig(**SHAPES[shape])
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    source = DummyWeights(torch.device("cuda"))
    weights = {name: source.read(name, tuple(value.shape)) for name, value in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).cuda()
    return model.eval()


@torch.inference_mode()
def logprobs_of(model, prompt, meta):
    """The model's log-probabilities of the tokens that the server listed at each position."""
    tokens = prompt + [token for _, token, _ in meta["output_token_logprobs"]][:-1]
    logits = model(torch.tensor([tokens], device="cuda"), logits_to_keep=REPLY, use_cache=False).logits[0]
    listed = torch.tensor([[token for _, token, _ in top] for top in meta["output_top_logprobs"]])
    return logits.float().log_softmax(-1).cpu().gather(1, listed)


def test_the_8b_shape_agrees_with_transformers_within_bf16_error():
    prompts = [random_prompt("gpu", length, 128000) for length in LENGTHS]
    flags = ("--device", "cuda", "--max-total-tokens", 32768, "--max-running-requests", 8)
    with Cluster.up("8b", *flags, "--mem-fraction-static", 0.4) as cluster:
        body = generate_body(prompts, REPLY) | {"return_logprob": True, "top_logprobs_num": 20}
        status, answers = cluster.call("/generate", body)
        assert status == 200, answers
        cluster.wait_clean()
        assert cluster.counter("decode", "prompt_tokens_computed") == 0
        assert cluster.counter("decode", "kv_bytes_received") >= sum(LENGTHS) * 131072
    metas = [answer["meta_info"] for answer in answers]
    model = transformers_model("8b")
    narrow = [logprobs_of(model, prompt, meta) for prompt, meta in zip(prompts, metas, strict=True)]
    model.float()
    # Memory-efficient attention has float32, but not grouped heads: this makes Transformers repeat them.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_, **__: False, raising=False)
        exact = [logprobs_of(model, prompt, meta) for prompt, meta in zip(prompts, metas, strict=True)]
    for length, meta, theirs, truth in zip(LENGTHS, metas, narrow, exact, strict=True):
        ours = torch.tensor([[value for value, _, _ in top] for top in meta["output_top_logprobs"]])
        our_error, their_error = ((values - truth).square().mean().sqrt() for values in (ours, theirs))
        print(f"{length} tokens: RMS error {our_error:.4f}; Transformers' in bf16 {their_error:.4f}")
        assert our_error < 1.5 * their_error

"""A NaN or an infinity in the model fails the requests that meet it, and no others."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdserve.engine.step import Step, StepChunk
from tests.engine.driving import replies, run, start_engine
from tests.support.models import make_model, random_prompt

POISON = 1  # random prompts never have this token


def damaged(folder, name, index, value):
    make_model(folder)
    weights = load_file(folder / "model.safetensors")
    weights[name][index] = value
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_failed(deltas):
    (delta,) = deltas
    assert (delta.tokens, delta.failure.status) == ([], 500)
    assert "not finite" in delta.failure.message


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_one_bad_weight_fails_the_request_and_caches_nothing(tmp_path, device, name, value):
    pair = torch.tensor([value, -value])  # whatever the input, one of two infinite logits is +inf
    engine = start_engine(damaged(tmp_path, name, (slice(5, 7), 3), pair), device)
    for sampling in ({}, {"temperature": 0.7, "top_p": 0.9}, {"repetition_penalty": 1.2, "logprobs": 1}):
        assert_failed(*run(engine, [random_prompt(0, 40)], 6, **sampling))
    assert engine.scheduler.counters.nonfinite_logits == 3
    assert engine.scheduler.cache.counts().free == engine.scheduler.cache.config.total_pages


@pytest.mark.parametrize("speculation", [{}, {"speculative_algorithm": "NGRAM"}], ids=str)
def test_a_nan_in_the_middle_of_a_prompt_fails_that_request_alone(tmp_path, device, speculation):
    engine = start_engine(
        damaged(tmp_path, "model.embed_tokens.weight", POISON, torch.nan), device, **speculation
    )
    sound = random_prompt(0, 100)
    poisoned = [*sound[:60], POISON, *sound[61:]]
    for _ in range(2):  # a second try must not find the first one's KV
        failed, neighbour = run(engine, [poisoned, sound], 4, logit_bias=((POISON, -100),))
        assert_failed(failed)
        assert neighbour[-1].finish == "length"


@pytest.mark.parametrize(
    "speculation", [{}, {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}], ids=str
)
def test_a_reply_fails_at_the_token_where_the_nan_arises(tmp_path, device, speculation):
    prompt = [7, 8, 9] * 5
    (reply,) = replies(start_engine(make_model(tmp_path / "sound"), device), [prompt], 12)
    at = next(i for i, token in enumerate(reply) if i > 3 and token not in prompt + reply[:i])
    folder = damaged(tmp_path / "bad", "model.embed_tokens.weight", reply[at], torch.nan)
    (deltas,) = run(start_engine(folder, device, **speculation), [prompt], 12)
    assert [token for delta in deltas for token in delta.tokens] == reply[: at + 1]
    assert_failed(deltas[-1:])


def test_values_that_overflow_only_in_the_last_layer_fail_the_request(tmp_path, device):
    """That layer attends for no token of this chunk, and the cache clamps what it stores."""
    engine = start_engine(make_model(tmp_path), device, disable_cuda_graph=True)
    with torch.inference_mode():
        engine.runner.model.layers[-1][0].qkv.weight[-1] = torch.inf
    step = Step(chunks=[StepChunk(0, 0, random_prompt(0, 8), False, 1, [])])
    assert engine.submit(step).result().result().nonfinite == {0}

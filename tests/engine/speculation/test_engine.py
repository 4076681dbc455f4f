"""Output never changes, and the drafts are those that the drafter would make from scratch."""

import itertools

import pytest

from pdserve.common.request import Grammar, Sampling
from tests.engine.driving import start_engine
from tests.engine.speculation.driving import complete, drafting, expected_drafts, prompt_of
from tests.engine.speculation.recording import on_drafts
from tests.models.test_architectures import VARIANTS
from tests.simulation.model import Whims
from tests.support.models import make_model, random_prompt

REQUESTS = [
    (prompt_of(0, 1), Sampling(30)),
    (prompt_of(1, 16), Sampling(33, logprobs=2)),
    (prompt_of(2, 17), Sampling(30, seed=1, temperature=1)),
    (prompt_of(3, 70), Sampling(30, seed=2, temperature=1.5, top_k=6, top_p=0.9, min_p=0.05, logprobs=0)),
    (prompt_of(4, 9), Sampling(30, frequency_penalty=0.3, presence_penalty=0.5, repetition_penalty=1.2)),
    (prompt_of(5, 31), Sampling(30, seed=3, temperature=1, logit_bias=((4, 2.0),), frequency_penalty=0.1)),
    (prompt_of(6, 20), Sampling(30, min_tokens=8, stop_token_ids=frozenset([3, 7, 10]))),
    (prompt_of(7, 5), Sampling(2)),
    *(
        (
            prompt_of(8, 40),
            Sampling(30, seed, 2.0, stop_token_ids=frozenset([5]), logprobs=1, has_siblings=True),
        )
        for seed in range(5)
    ),
]


@pytest.fixture(scope="module")
def plain(models):
    return complete(start_engine(models.target), REQUESTS)


def assert_same(replies, expected):
    for (tokens, logprobs, finish), (right_tokens, right_logprobs, right_finish) in zip(
        replies, expected, strict=True
    ):
        assert (tokens, finish) == (right_tokens, right_finish)
        assert [each.value for each in logprobs] == pytest.approx([e.value for e in right_logprobs], abs=1e-3)
        assert [dict(each.top).keys() for each in logprobs] == [dict(e.top).keys() for e in right_logprobs]


def test_output_is_unchanged(models, algorithm, device, plain):
    engine = drafting(models, algorithm, device)
    assert_same(complete(engine, REQUESTS), plain)
    counters = engine.scheduler.counters
    assert 10 < counters.draft_tokens_accepted < counters.draft_tokens
    assert counters.tokens_generated == sum(len(tokens) for tokens, _, _ in plain)


def test_output_is_unchanged_under_preemption_and_changing_widths(models, algorithm, device, plain):
    engine = drafting(models, algorithm, device, max_total_tokens=160, num_reserved_decode_tokens=0)
    engine.scheduler.drafts.policy = Whims(0)
    assert_same(complete(engine, REQUESTS), plain)
    assert engine.scheduler.counters.preemptions and engine.scheduler.counters.draft_tokens_accepted


def test_output_is_unchanged_in_the_padded_shapes_of_graphs(models, algorithm, plain):
    class Replay:
        def __init__(self, forward, shape):
            self.replay = lambda: (replayed.add(shape), forward(shape))

    engine, replayed = drafting(models, algorithm, max_running_requests=7), set()
    runner, engine.scheduler.drafts.policy = engine.runner, Whims(1, plain=0.2)
    verifier = runner._verifier
    runner._graphs._graphs = {shape: Replay(runner._forward, shape) for shape in runner._shapes.all}
    verifier._graphs._graphs = {
        shape: Replay(verifier._draft_and_verify, shape) for shape in verifier._shapes
    }
    runner._row_buckets = [1, 2, 4, 7]
    runner.run_largest_step()
    runner.warm_up(capture_graphs=False)
    assert replayed >= set(verifier._shapes)
    assert_same(complete(engine, REQUESTS), plain)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE3"])
def test_drafts_are_right_after_prefix_hits_plain_steps_and_preemption(
    models, algorithm, device, monkeypatch
):
    made, checked = [], 0
    on_drafts(monkeypatch.setattr, lambda *row: made.append(row))
    engine = drafting(models, algorithm, device, max_total_tokens=160, num_reserved_decode_tokens=0)
    engine.scheduler.drafts.policy, shared = Whims(2, plain=0.6), prompt_of(0, 48)
    prompts = [shared[:1], shared[:32] + prompt_of(1, 9), shared[:33], shared, shared[:21], shared[:21]]
    for _ in range(2):  # the second time, the prompts include pages that decoding made
        made.clear()
        requests = [(prompt, Sampling(20, seed, has_siblings=True)) for seed, prompt in enumerate(prompts)]
        prompts = [p + reply[0] for p, reply in zip(prompts, complete(engine, requests), strict=True)]
        for seed, position, drafts in made:
            assert drafts == expected_drafts(models, algorithm, prompts[seed][:position], len(drafts))
        checked += len(made)
    counters = engine.scheduler.counters
    assert checked > 30 and counters.preemptions and counters.prompt_tokens_cached > 100


def test_drafts_are_right_after_a_small_model_has_caught_up_in_parts(models, monkeypatch):
    made, prompts = [], [prompt_of(0, 20), prompt_of(1, 7)]
    on_drafts(monkeypatch.setattr, lambda *row: made.append(row))
    engine = drafting(models, "STANDALONE")
    planner, steps = engine.scheduler.drafts, itertools.count()
    planner.times.widths = lambda load, widths, in_flight: widths if next(steps) > 14 else []
    planner.times.catch_up_tokens = lambda load, width: 6  # as under a tight ITL limit
    replies = complete(engine, [(prompt, Sampling(40, seed)) for seed, prompt in enumerate(prompts)])
    assert {seed for seed, _, _ in made} == {0, 1}
    for seed, position, drafts in made:
        tokens = (prompts[seed] + replies[seed][0])[:position]
        assert drafts == expected_drafts(models, "STANDALONE", tokens, len(drafts))


@pytest.mark.parametrize("temperature", [0, 1.3])
def test_a_drafter_equal_to_the_target_is_never_wrong(models, device, temperature):
    engine = drafting(models, "STANDALONE", device, speculative_draft_model_path=models.target)
    complete(engine, [(prompt_of(0, 20), Sampling(41, 5, temperature, top_p=0.9))])
    assert engine.scheduler.counters.accept_length == 4


def test_in_bfloat16_it_is_wrong_only_at_near_ties(device, tmp_path):
    folder = make_model(tmp_path)
    small = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder}
    engine = start_engine(folder, device, dtype="bfloat16", disable_adaptive_speculation=True, **small)
    complete(engine, [(random_prompt(seed, 70), Sampling(40)) for seed in range(3)])
    assert engine.scheduler.counters.accept_length > 3.5  # of 5


def test_a_reply_can_fill_the_context_and_the_pool(models, algorithm):
    engine, prompt = drafting(models, algorithm, context_length=48, max_total_tokens=48), prompt_of(0, 20)
    assert complete(engine, [(prompt, Sampling(28))])[0][0] == models.reference.greedy(prompt, 28)


def test_a_grammar_decodes_beside_requests_that_draft(tiny_model):
    digits = Sampling(12, 1, 1.0, grammar=Grammar("regex", "[0-9]{30}"))
    requests = [(random_prompt(0, 9), digits), (random_prompt(1, 9), Sampling(30))]
    small = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_model}
    engine = start_engine(tiny_model, skip_tokenizer_init=False, disable_adaptive_speculation=True, **small)
    replies = complete(engine, requests)
    assert engine.scheduler.counters.draft_tokens_accepted > 20
    engine.scheduler.drafts.policy = Whims(0, plain=1)
    assert replies == complete(engine, requests)


@pytest.mark.parametrize("name", ["mistral with a window", "qwen3 moe", "deepseek v3"])
def test_windows_experts_and_latent_attention(name, device, tmp_path):
    kind, overrides = VARIANTS[name]
    folder = make_model(tmp_path, kind, **overrides)
    requests = [(random_prompt(length, length), Sampling(20)) for length in (3, 60)]
    small = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder}
    engine = start_engine(folder, device, disable_adaptive_speculation=True, **small)
    assert complete(engine, requests) == complete(start_engine(folder, device), requests)
    assert engine.scheduler.counters.draft_tokens_accepted == engine.scheduler.counters.draft_tokens > 20

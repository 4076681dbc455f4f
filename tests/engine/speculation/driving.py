"""Engines that always draft, and a record of what they drafted."""

from pdserve.common.request import Job
from pdserve.engine.batch import generate
from tests.engine.driving import start_engine
from tests.engine.speculation.conftest import VOCABULARY
from tests.support.models import random_prompt


def prompt_of(seed, length):
    return random_prompt(seed, length, VOCABULARY)


def drafting(models, algorithm, device="cpu", **settings):
    own = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": models.paths[algorithm],
        "speculative_num_draft_tokens": 3,
        "disable_adaptive_speculation": True,
    }
    engine = start_engine(models.target, device, **own | settings)
    engine.depth = 2  # as on a GPU
    return engine


def complete(engine, requests):
    """For each (prompt, sampling): its tokens, their log-probabilities and its ending."""
    jobs = [Job(str(index), *request) for index, request in enumerate(requests)]
    replies = [[[], [], None] for _ in jobs]
    for name, delta in generate(engine, jobs):
        reply = replies[int(name)]
        assert reply[2] is None and not delta.failure
        reply[:] = reply[0] + delta.tokens, reply[1] + (delta.logprobs or []), delta.finish
    assert not engine.scheduler.cache.counts().used
    return replies


def expected_drafts(models, algorithm, tokens, count):
    if algorithm == "EAGLE3":
        return models.head.drafts(models.reference.model, tokens, count)
    drafts = []
    for _ in range(count):
        drafts.append(int(models.small.logits(tokens + drafts)[-1].argmax()))
    return drafts

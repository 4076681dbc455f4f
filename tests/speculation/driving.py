"""Engines that always draft, and a record of what they drafted."""

from random import Random

from pdserve.common.request import Job
from pdserve.engine.speculation.runner import SpeculativeRunner
from tests.engine.driving import start_engine
from tests.models import random_prompt
from tests.speculation.conftest import VOCABULARY


def prompt_of(seed, length):
    return random_prompt(seed, length, VOCABULARY)


def drafting(models, algorithm, device="cpu", **settings):
    own = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": models.paths[algorithm],
        "speculative_num_draft_tokens": 3,
        "disable_adaptive_speculation": True,
    }
    return start_engine(models.target, device, **own | settings)


def complete(engine, requests):
    """For each (prompt, sampling): its tokens, their log-probabilities and its ending."""
    jobs = [Job(str(index), *request) for index, request in enumerate(requests)]
    replies = [[[], [], None] for _ in jobs]
    for name, delta in engine.generate(jobs):
        reply = replies[int(name)]
        assert reply[2] is None and not delta.failure
        reply[:] = reply[0] + delta.tokens, reply[1] + (delta.logprobs or []), delta.finish
    assert engine.scheduler.pool.available == engine.scheduler.pool.total
    return replies


def on_drafts(patch, report):
    """Has every runner call `report(seed, position, drafts)` for each row that drafts."""
    accept = SpeculativeRunner._accept

    def reporting(runner, slots, counts, shape):
        tokens, _, positions = (x[: shape.tokens].view(shape.chunks, -1).tolist() for x in runner._verified)
        for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
            if count and runner.model.group.leads:
                report(int(runner._table.seed[slot]), positions[row][0] + 1, tokens[row][1 : count + 1])
        return accept(runner, slots, counts, shape)

    patch(SpeculativeRunner, "_accept", reporting)


def expected_drafts(models, algorithm, tokens, count):
    if algorithm == "EAGLE3":
        return models.head.drafts(models.reference.model, tokens, count)
    drafts = []
    for _ in range(count):
        drafts.append(int(models.small.logits(tokens + drafts)[-1].argmax()))
    return drafts


class Whims:
    """A policy that changes its mind at random, so that every kind of step follows every other."""

    def __init__(self, seed, plain=0.4):
        self._random, self._plain = Random(seed), plain

    def choose(self, rows, widths, chances):
        return 0 if self._random.random() < self._plain else self._random.choice(widths)

    def probe(self, *_):
        return False

    planned = timed = repay = probe

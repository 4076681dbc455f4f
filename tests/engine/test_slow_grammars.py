"""A request whose token masks are slow must not hold up the others."""

import re
import threading

import pytest
from tokenizers import Tokenizer

from pdserve.common.request import Grammar, Job, Sampling
from pdserve.engine.batch import generate
from pdserve.engine.sampling import masks
from pdserve.engine.sampling.grammar import PARALLEL_FROM
from tests.engine.driving import start_engine
from tests.support.models import random_prompt

PATTERN = r"([a-z]{1,6} ){40}"


@pytest.fixture
def engine(tiny_model, device):
    return start_engine(tiny_model, device, skip_tokenizer_init=False, max_running_requests=16)


def constrained(count):
    sampling = {"temperature": 1, "grammar": Grammar("regex", PATTERN)}
    return [Job(f"slow{n}", random_prompt(0, 9), Sampling(12, seed=n, **sampling)) for n in range(count)]


def tokens_of(deltas):
    tokens = {}
    for name, delta in deltas:
        tokens.setdefault(name, []).extend(delta.tokens)
    return tokens


@pytest.mark.parametrize(("count", "has_grammar"), [(1, False), (PARALLEL_FROM + 1, True)])
def test_other_requests_finish_while_a_slow_mask_is_computed(engine, monkeypatch, count, has_grammar):
    expected = tokens_of(generate(engine, constrained(count)))
    text = Tokenizer.from_str(engine.card.tokenizer_json).decode(expected["slow0"])
    assert re.fullmatch(r"([a-z]{1,6} )+[a-z]{0,6}", text)

    compute, plain_has_ended = engine.grammars.masks, threading.Event()
    start, others, other = engine.grammars.start, [], Grammar("regex", "[0-9]{999}")

    def noting_the_other_grammar(grammar, generated):
        matcher = start(grammar, generated)
        others.extend([matcher] if grammar == other else [])
        return matcher

    def stuck_in_the_background(matchers):
        if threading.current_thread().name.startswith("mask") and matchers[0] not in others:
            assert plain_has_ended.wait(60), "the plain request waited for this mask"
        return compute(matchers)

    monkeypatch.setattr(masks, "STEP_SECONDS", 0)  # every mask now counts as slow
    monkeypatch.setattr(masks, "MASK_SECONDS", 0)
    monkeypatch.setattr(engine.grammars, "masks", stuck_in_the_background)
    monkeypatch.setattr(engine.grammars, "start", noting_the_other_grammar)
    deltas, bystander = [], Job("plain", [5, 6], Sampling(30, grammar=other if has_grammar else None))
    for name, delta in generate(engine, [*constrained(count), bystander]):
        deltas.append((name, delta))
        if name == "plain" and delta.finish:
            assert all(len(tokens) < 6 for each, tokens in tokens_of(deltas).items() if each != "plain")
            plain_has_ended.set()
    assert {name: tokens_of(deltas)[name] for name in expected} == expected

import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from pdserve.api.formats.base import ReplyRules
from pdserve.api.formats.hermes import HERMES
from pdserve.api.formats.llama3 import LLAMA3
from pdserve.api.formats.mistral import MISTRAL
from pdserve.api.prompting import grammar_check
from pdserve.api.prompting.lark import LarkBuilder
from pdserve.api.schemas.requests import Function
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.request import Grammar
from pdserve.engine.sampling.grammar import PARALLEL_FROM, Grammars
from tests.api.scripted import EOS, OTHER_EOS, make_card

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "n": {"enum": [1, 22]}},
    "required": ["name", "n"],
    "additionalProperties": False,
}
OBJECT = Grammar("json_schema", json.dumps(SCHEMA))


@pytest.fixture(scope="module")
def grammars(small_tokenizer):
    return Grammars(make_card(small_tokenizer))


def allowed(grammars, matcher):
    (mask,) = grammars.masks([matcher])
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    ("grammar", "holds"),
    [
        (OBJECT, lambda text: len(json.loads(text)["name"]) <= 5 and json.loads(text)["n"] in (1, 22)),
        (Grammar("regex", r"(é|fox){1,3}/[0-9]"), re.compile(r"(é|fox){1,3}/[0-9]").fullmatch),
        (Grammar("ebnf", 'root ::= "(" root ")" | "x"'), re.compile(r"\(*x\)*").fullmatch),
    ],
)
def test_random_walks_match_and_can_be_replayed_from_any_point(grammars, small_tokenizer, grammar, holds):
    for seed in range(10):
        choose, matcher, tokens = random.Random(seed).choice, grammars.start(grammar, []), []
        while not tokens or tokens[-1] not in (EOS, OTHER_EOS):
            options = allowed(grammars, matcher)
            assert options == allowed(grammars, grammars.start(grammar, tokens))
            tokens.append(choose(options))
            matcher.advance(tokens[-1])
        assert matcher.error is None
        assert holds(small_tokenizer.decode(tokens))


@pytest.mark.parametrize("eos", [[EOS, OTHER_EOS], [480, 499]], ids=["in the tokenizer", "beyond it"])
def test_every_eos_is_allowed_exactly_when_the_grammar_may_end(small_tokenizer, eos):
    grammars, (z,) = Grammars(make_card(small_tokenizer, eos_token_ids=eos)), small_tokenizer.encode("z").ids
    matcher = grammars.start(Grammar("regex", "z{1,2}"), [])
    for expected, token in [([z], z), (sorted([*eos, z]), z), (eos, eos[1]), (eos, z), (eos, z)]:
        assert allowed(grammars, matcher) == expected
        matcher.advance(token)
    assert matcher.error is None


def test_a_batch_has_each_matchers_own_mask(grammars, small_tokenizer):
    tokens = small_tokenizer.encode('{"name": "fox", "n": 22}').ids
    matchers = [grammars.start(OBJECT, tokens[:count]) for count in range(len(tokens) + 1)]
    assert len(matchers) > PARALLEL_FROM
    masks = grammars.masks(matchers)
    assert (masks.dtype, masks.shape) == (np.int32, (len(matchers), 16))
    assert np.array_equal(masks, np.concatenate([grammars.masks([matcher]) for matcher in matchers]))


def test_a_token_outside_the_grammar_is_an_error(grammars, small_tokenizer):
    matcher = grammars.start(OBJECT, small_tokenizer.encode("z").ids)
    assert "grammar failed" in matcher.error
    assert allowed(grammars, matcher) == [EOS, OTHER_EOS]


@pytest.mark.parametrize(
    ("grammar", "says"),
    [
        (Grammar("regex", "("), "unclosed group"),
        (Grammar("regex", r"[^\s\S]"), "no text matches"),
        (Grammar("regex", "a" * 200_000), "the limit is"),
        (Grammar("json_schema", "{"), "EOF"),
        (Grammar("json_schema", '{"type": "array", "uniqueItems": true}'), "uniqueItems"),
        (Grammar("ebnf", "root ::= missing"), "missing"),
        (Grammar("ebnf", "start: <|absent|>"), "absent"),
    ],
)
def test_the_api_and_the_engine_refuse_alike(grammars, small_tokenizer, grammar, says):
    for attempt in (grammars.compile, grammar_check.GrammarCheck(make_card(small_tokenizer)).check):
        with pytest.raises(ValueError, match=says):
            attempt(grammar)


def test_lark_can_name_the_models_tokens(small_tokenizer):
    check = grammar_check.GrammarCheck(make_card(small_tokenizer))
    assert check.check(Grammar("ebnf", 'start: "a" <|start|>')) is None


def test_a_long_chain_of_rules_does_not_overflow_the_stack(grammars, small_tokenizer):
    chain = "start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(10_000)) + 'r10000: "z"'
    assert allowed(grammars, grammars.start(Grammar("ebnf", chain), [])) == small_tokenizer.encode("z").ids


@pytest.mark.slow
def test_a_grammar_that_would_compile_for_minutes_is_refused(small_tokenizer):
    with pytest.raises(ValueError, match="too complex"):
        grammar_check.GrammarCheck(make_card(small_tokenizer)).check(Grammar("regex", "a?" * 60_000))


def test_a_model_without_a_tokenizer_refuses_grammars_only():
    with pytest.raises(ValueError, match="needs a model with a tokenizer"):
        Grammars(make_card(None)).compile(OBJECT)


GOOD = '{"name": "strict", "arguments": {"name": "a", "n": 1}}'
BAD = '{"name": "strict", "arguments": {"n": 2}}'
LOOSE = '{"name": "loose", "arguments": {"any": 1}}'
ANSWER = '{"name": "b", "n": 22}'


@pytest.mark.parametrize("markers", ["tokens", "spelled out"])
@pytest.mark.parametrize(
    ("layout", "written"),
    [
        (HERMES, "<tool_call>\n%s\n</tool_call>"),
        (MISTRAL, "[TOOL_CALLS] [%s]"),
        (LLAMA3, "<|python_tag|>%s"),
        (LLAMA3, "%s"),
    ],
)
def test_strict_tools_bind_calls_but_leave_the_choice_to_the_model(small_tokenizer, layout, written, markers):
    saved = json.loads(small_tokenizer.to_str())
    if markers == "spelled out":
        saved["added_tokens"] = saved["added_tokens"][:3]
        for name in ("[TOOL_CALLS]", "<|python_tag|>"):
            saved["model"]["vocab"][name.swapcase()] = saved["model"]["vocab"].pop(name)
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    card = make_card(tokenizer)
    grammars, functions = (
        Grammars(card),
        [Function("strict", None, SCHEMA, True), Function("loose", None, SCHEMA)],
    )

    def accepts(text, answer=None):
        text = text.replace("arguments", "parameters") if layout is LLAMA3 else text
        lark = LarkBuilder(Vocabulary(card), [*layout.markers, "<think>", "</think>"])
        rules = ReplyRules(functions, False, True, True, answer, "undecided", None)
        grammar = lark.grammar(HERMES.reply_rule(lark, rules, layout.answer_rule(lark, rules)))
        matcher = grammars.start(grammar, [])
        for token in [*tokenizer.encode(text).ids, EOS]:
            if token not in allowed(grammars, matcher):
                return False
            matcher.advance(token)
        return True

    assert accepts("Hello\n<é> world") and accepts(f"<think>Hm {written % BAD}</think>Yes")
    assert accepts(written % GOOD) and accepts(written % LOOSE) and not accepts(written % BAD)
    if written != "%s":
        assert accepts("One " + written % GOOD + "\n" + written % LOOSE) and not accepts(
            "One " + written % BAD
        )
    assert accepts(written % GOOD, OBJECT) and accepts(ANSWER, OBJECT)
    assert not accepts("Hello", OBJECT) and not accepts(written % BAD, OBJECT)

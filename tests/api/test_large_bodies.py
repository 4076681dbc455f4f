"""A large or costly request is refused cheaply, and does not hold up other clients."""

import json
import threading

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.api import vocabulary
from pdserve.api.http import json_size
from pdserve.api.prompting import grammar_check
from pdserve.api.schemas import requests
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar
from tests.api.scripted import make_card, serve, wait_until

USER = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
MANY = json_size.MAX_JSON_VALUES + 1
SLOW_REGEX = "a?" * 60_000


@pytest.mark.parametrize(
    ("path", "field", "item"),
    [
        (COMPLETIONS, "prompt", ""),
        (COMPLETIONS, "prompt", []),
        (GENERATE, "text", ""),
        (GENERATE, "sampling_params", {}),
        (CHAT, "messages", {"role": "user"}),
        (CHAT, "documents", 0),
        ("/tokenize", "prompt", ""),
        ("/detokenize", "tokens", []),
    ],
)
def test_a_body_of_countless_values_is_refused_before_it_is_parsed(api, path, field, item, monkeypatch):
    monkeypatch.delattr(requests, "parse")
    response = api.post(path, **{field: [item] * (MANY + 1)})
    assert response.status_code == 400 and "JSON" in response.text


def test_values_hidden_in_a_calls_arguments_count_too(api):
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * (MANY // 2 + 1))}}
    response = api.post(CHAT, messages=[{"role": "assistant", "tool_calls": [call] * 2}])
    assert response.status_code == 400 and "JSON strings" in response.text


def count_structures(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_structures, value.values()))
    return 1 + sum(map(count_structures, value)) if isinstance(value, list) else int(isinstance(value, str))


TEXTS = st.text('\\"[{,a\n', max_size=8)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=10)


@given(VALUES, st.integers(1, 9))
@settings(derandomize=True, deadline=None, max_examples=200)
def test_values_are_counted_exactly_wherever_the_slices_fall(value, slice_bytes):
    data, count = json.dumps(value).encode(), count_structures(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "SLICE_BYTES", slice_bytes)
        patch.setattr(json_size, "MAX_JSON_VALUES", count)
        json_size.check_json_size(data)
        patch.setattr(json_size, "MAX_JSON_VALUES", count - 1)
        with pytest.raises(Refused):
            json_size.check_json_size(data)


@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize"])
def test_a_huge_text_is_refused_without_being_tokenised_whole(api, path, monkeypatch):
    sizes, encode = [], Vocabulary._encode
    monkeypatch.setattr(Vocabulary, "_encode", lambda *given: sizes.append(len(given[1])) or encode(*given))
    api.change_card(context_length=128 << 10)
    response = api.post(path, prompt="z" * (1 << 20))
    assert response.status_code == 400 and "too long" in response.text
    assert set(sizes) == {vocabulary.SLICE_CHARS} and sum(sizes) < 1 << 19


def test_a_long_text_that_fits_is_tokenised_exactly(api):
    text = " quick brown" * 50_000
    assert api.post("/tokenize", prompt=text).json()["tokens"] == api.ids(text)


def test_a_requests_tokens_are_limited_in_all(small_tokenizer):
    with serve(small_tokenizer, make_card(small_tokenizer), max_request_tokens=100) as api:
        for path, body, status in [
            (COMPLETIONS, {"prompt": ["z" * 50] * 2, "n": 4}, 200),
            (COMPLETIONS, {"prompt": ["z" * 50] * 3}, 400),
            (COMPLETIONS, {"prompt": "z" * 50, "n": 4, "echo": True}, 400),
            (COMPLETIONS, {"prompt": "z" * 50, "logprobs": 5, "echo": True}, 400),
            ("/tokenize", {"prompt": ["z" * 50] * 3}, 400),
            ("/detokenize", {"tokens": [[5] * 50] * 3}, 400),
        ]:
            response = api.post(path, **body)
            assert (response.status_code, "split it" in response.text) == (status, status == 400)


def test_a_template_cannot_be_made_to_indent_without_end(api):
    api.change_card(chat_templates={"default": "{{ documents | tojson(indent=4) }}"})
    assert api.post(CHAT, messages=USER, documents=[{"a": [1]}]).status_code == 200
    assert api.backend.jobs[0].prompt == api.ids(json.dumps([{"a": [1]}], indent=4))
    deep = json.loads("[" * 100 + ",".join("0" * 10_000) + "]" * 100)
    assert "indented JSON" in api.post(CHAT, messages=USER, documents=[{"a": deep}]).text


def test_large_bodies_queue_apart_and_are_dropped_when_their_clients_leave(api, monkeypatch):
    began, release, encode = [], threading.Event(), Vocabulary.encode

    def held(self, text, *rest):
        if len(text) > 10_000:
            began.append(text)
            release.wait(60)
            text = "a"
        return encode(self, text, *rest)

    monkeypatch.setattr(Vocabulary, "encode", held)
    clients = [api.open_socket("/tokenize", prompt=["a" * 50_000] * 2) for _ in range(40)]
    wait_until(lambda: len(began) == 2)
    assert api.post(COMPLETIONS, prompt=" quick" * 900).status_code == 200
    for client in clients:
        client.close()
    wait_until(lambda: len(api.server.connections) == 1)
    assert api.http.get("/v1/models").status_code == 200
    release.set()
    assert api.post("/tokenize", prompt="b" * 100_000).status_code == 200
    assert len(began) == 3


def compiling():
    """The forks of the processes that check grammars."""
    checkers = [child for child in psutil.Process().children() if "grammar_process" in str(child.cmdline())]
    return [fork for checker in checkers for fork in checker.children()]


def test_slow_grammars_hold_up_nobody_and_stop_when_their_clients_leave(small_tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_check, "CPU_SECONDS", (0.1, 600))
    with serve(small_tokenizer, make_card(small_tokenizer)) as api:
        clients = [api.open_socket(COMPLETIONS, prompt="a", regex=SLOW_REGEX + "b" * i) for i in range(6)]
        wait_until(compiling)
        assert api.post(CHAT, messages=[{"role": "user", "content": " quick" * 400}]).status_code == 200
        assert api.post(COMPLETIONS, prompt="a", ebnf='root ::= "a"').status_code == 200
        wait_until(compiling)
        for client in clients:
            client.close()
        wait_until(lambda: len(api.server.connections) == 1 and not compiling())
        assert len(api.backend.jobs) == 2


def test_a_grammar_gets_a_long_try_after_the_short_one_and_a_killed_checker_is_replaced(
    small_tokenizer, monkeypatch
):
    monkeypatch.setattr(grammar_check, "CPU_SECONDS", (0.0001, 1))
    before = set(psutil.Process().children())
    check = grammar_check.GrammarCheck(make_card(small_tokenizer))
    # Linux checks a CPU timer only at its ticks, and can miss several on a busy machine.
    # This grammar takes about 0.1 s, so it cannot finish before the short try is stopped.
    check.check(Grammar("regex", "a?" * 4000))
    checkers = set(psutil.Process().children()) - before
    assert len(checkers) == 2
    for checker in checkers:
        checker.kill()
    with pytest.raises(ValueError, match="too complex to compile in 1 s"):
        check.check(Grammar("regex", SLOW_REGEX))

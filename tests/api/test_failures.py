"""Bad input, failures, keys, and clients that leave or stop reading."""

import json
import logging
import threading

import openai
import pytest
from fastapi import Depends

from pdserve.api.http.access import require_admin
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.errors import Refused
from pdserve.common.request import Failure
from tests.api.scripted import EOS, make_card, serve, wait_until

USER = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": USER},
    "/generate": {"text": "Hello"},
}
COMPLETIONS, CHAT, GENERATE = BODIES


@pytest.mark.parametrize(
    ("path", "changes", "param"),
    [
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [500]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [5] * 1000}, "prompt"),
        (COMPLETIONS, {"prompt": "a" * 100_000}, None),
        (COMPLETIONS, {"prompt": [5] * 990, "max_tokens": 11}, "max_tokens"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, None),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {"500": 1}}, "logit_bias"),
        (COMPLETIONS, {"stop_token_ids": [500]}, "stop_token_ids"),
        (COMPLETIONS, {"stop": ["a"] * 33}, "stop"),
        (COMPLETIONS, {"stop": "a" * 257}, "stop"),
        (COMPLETIONS, {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (COMPLETIONS, {"regex": "("}, "regex"),
        (COMPLETIONS, {"regex": "a", "json_schema": {}}, None),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"guided_json": {"type": "object"}}, "guided_json"),
        (GENERATE, {"input_ids": [5]}, "text"),
        (GENERATE, {"temperature": 0}, "temperature"),
        (GENERATE, {"max_new_tokens": 2}, "max_new_tokens"),
        (GENERATE, {"sampling_params": {"response_format": {"type": "json_object"}}}, "response_format"),
        (GENERATE, {"lora_path": "a"}, "lora_path"),
        (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params"),
        (GENERATE, {"sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
    ],
)
def test_bad_requests_name_the_cause_and_start_nothing(api, path, changes, param):
    response = api.post(path, stream=True, **BODIES[path] | changes)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert not api.backend.jobs


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"x":' * 9999,
    ],
    ids=lambda content: repr(content[:20]),
)
def test_malformed_bodies(api, content):
    assert api.http.post(COMPLETIONS, content=content).status_code == 400


def test_a_body_from_a_windows_editor_and_a_request_that_just_fits(api):
    body = b"\xef\xbb\xbf" + json.dumps({"prompt": [5] * 990, "max_tokens": 10}).encode() + b"\r\n"
    assert api.http.post(COMPLETIONS, content=body).status_code == 200


def test_large_bodies_are_refused_with_or_without_a_length(small_tokenizer):
    with serve(small_tokenizer, make_card(small_tokenizer), max_request_bytes=1024) as api:
        for content in (b" " * 1025, iter([b" " * 1000] * 2)):
            assert api.http.post(GENERATE, content=content).status_code == 413


def test_overload_is_a_429_with_retry_after(api):
    api.backend.refusal = Refused(429, "Too many requests.")
    with pytest.raises(openai.RateLimitError) as raised:
        api.client.completions.create(model="any", prompt="a", stream=True)
    assert raised.value.response.headers["retry-after"] == "1" and raised.value.request_id


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_raises_in_the_official_client_and_cancels_the_rest(api, stream):
    api.say("One two", Failure(503, "No worker is left."))
    with pytest.raises(openai.APIError, match="No worker is left"):
        list(api.client.chat.completions.create(model="any", messages=USER, n=2, stream=stream))
    assert api.backend.jobs[0].id in api.backend.cancelled


def test_a_failed_generate_stream_ends_with_abort(api):
    api.say("One", Failure(503, "Gone."))
    last = api.events(GENERATE, text="a")[-1]
    assert last["meta_info"]["finish_reason"] == {"type": "abort", "message": "Gone.", "status_code": 503}
    assert last["error"]["message"] == "Gone."


def test_health_generate_really_generates(api):
    api.backend.script = [EOS, 5]
    assert api.http.get("/health_generate").status_code == 200
    api.backend.script = [5, Failure(500, "Decode failed.")]
    assert api.http.get("/health_generate").status_code == 503


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_client_that_leaves_cancels_its_jobs(api, path, stream):
    api.backend.script = [5]
    with api.open_socket(path, stream=stream, **BODIES[path]):
        wait_until(lambda: api.backend.running)
    wait_until(lambda: api.backend.cancelled == [api.backend.jobs[0].id])


def long_stream(api, tokens):
    """Cumulative events, which soon outgrow the socket's buffers."""
    api.backend.script = api.ids(" quick") * tokens
    return api.open_socket(GENERATE, text="a", stream=True, sampling_params={"max_new_tokens": 2000})


@pytest.mark.parametrize("limit", [{"max_stream_backlog_bytes": 1024}, {"stream_stall_timeout": 0.1}])
@pytest.mark.parametrize("http", ["httptools", "h11"])
def test_a_client_that_stops_reading_is_cut_off(small_tokenizer, limit, http, caplog):
    settings = {"http": http, "max_stream_backlog_bytes": 1 << 30} | limit
    card = make_card(small_tokenizer, context_length=4000)
    with serve(small_tokenizer, card, **settings) as api, long_stream(api, 2000) as connection:
        wait_until(lambda: "stopped reading" in caplog.text and not api.backend.running)
        assert b"[DONE]" not in connection.makefile("rb").read()
    assert [record.levelno for record in caplog.records if record.levelno >= logging.WARNING] == [
        logging.WARNING
    ]


@pytest.mark.parametrize("http", ["httptools", "h11"])
def test_a_slow_client_within_the_backlog_loses_nothing(small_tokenizer, http):
    card = make_card(small_tokenizer, context_length=4000)
    with (
        serve(small_tokenizer, card, http=http, max_stream_backlog_bytes=1 << 30) as api,
        long_stream(api, 2000) as client,
    ):
        wait_until(lambda: api.backend.jobs and not api.backend.running)
        events = [line[6:] for line in client.makefile("rb") if line.startswith(b"data: ")]
    assert events.pop() == b"[DONE]\n"
    assert [json.loads(event)["meta_info"]["completion_tokens"] for event in events] == list(range(1, 2001))


def test_others_are_served_while_a_long_prompt_is_tokenised(api, monkeypatch):
    began, release, encode = threading.Event(), threading.Event(), Vocabulary.encode

    def held(self, text, *rest):
        if len(text) > 100:
            began.set()
            release.wait(60)
        return encode(self, text, *rest)

    monkeypatch.setattr(Vocabulary, "encode", held)
    with api.open_socket(COMPLETIONS, prompt=" quick" * 900) as slow:
        assert began.wait(60)
        assert api.post(COMPLETIONS, prompt="a").status_code == 200 and len(api.backend.jobs) == 1
        release.set()
        assert slow.makefile("rb").readline().startswith(b"HTTP/1.1 200")


def add_routes(app):
    def broken():
        raise RuntimeError("a secret detail")

    for path in ("/health", "/healthy", "/open/join"):
        app.get(path)(lambda: "ok")
    app.get("/admin", dependencies=[Depends(require_admin)])(lambda: "ok")
    app.get("/broken")(broken)


@pytest.mark.parametrize(
    ("keys", "inference", "admin"),
    [
        ({}, [200, 200, 200], [200, 200, 200]),
        ({"api_key": "user"}, [401, 200, 401], [401, 200, 401]),
        ({"admin_api_key": "root"}, [200, 200, 200], [401, 401, 200]),
        ({"api_key": "user", "admin_api_key": "root"}, [401, 200, 200], [401, 403, 200]),
    ],
)
def test_keys(small_tokenizer, keys, inference, admin):
    with serve(small_tokenizer, make_card(small_tokenizer), add_routes, **keys) as api:

        def statuses(path):
            shown = [{"Authorization": b"Bearer " + key} for key in (b"us\xe9r", b"user", b"root")]
            return [api.http.get(path, headers=headers).status_code for headers in shown]

        assert statuses("/v1/models") == statuses("/healthy") == inference
        assert statuses("/admin") == admin
        assert api.post(GENERATE, text="a").status_code == inference[0]
        assert api.http.get("/health").status_code == api.http.get("/open/join").status_code == 200


def test_every_reply_has_an_id_and_every_error_a_body(small_tokenizer):
    with serve(small_tokenizer, make_card(small_tokenizer), add_routes) as api:
        for path, status in (("/absent", 404), (GENERATE, 405), ("/broken", 500)):
            response = api.http.get(path, headers={"X-Request-Id": "trace-1", "Connection": "close"})
            assert (response.json()["error"]["code"], response.headers["x-request-id"]) == (status, "trace-1")
            assert "secret" not in response.text
            assert (f"no route GET {path}" in response.text) == (status != 500)
            assert ("takes POST" in response.text) == (status == 405)
        made = api.post(GENERATE, {"X-Request-Id": "not sane\t%s"}, text="a").headers["x-request-id"]
        assert made.isalnum() and api.backend.jobs[0].id.startswith(made)


def test_prompts_are_not_logged(api, caplog):
    caplog.set_level(logging.DEBUG, "pdserve")
    api.say("private reply", Failure(500, "Gone."))
    assert api.post(COMPLETIONS, prompt="private prompt").status_code == 500
    assert "private" not in caplog.text

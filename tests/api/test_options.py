"""An option of OpenAI, vLLM or SGLang that changes a reply is honoured, or refused by name."""

import re
from pathlib import Path

import pytest

from pdserve.api.schemas.unsupported import UNSUPPORTED
from pdserve.common.request import Failure

USER = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
BODIES = {COMPLETIONS: {"prompt": "Hello"}, CHAT: {"messages": USER}, GENERATE: {"text": "Hello"}}


def refused_param(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"]


@pytest.mark.parametrize("path", BODIES)
def test_options_that_are_not_served_are_refused_by_name(api, path):
    for name, value in [
        ("skip_reading_prefix_cache", True),
        ("lora_path", [None, "adapter"]),
        ("return_routed_experts", True),
        ("allowed_token_ids", [0]),
        ("beam_width", 2),
        ("verbosity", "low"),
        ("watermark", {"enabled": True}),
        ("kv_transfer_params", {"do_remote_decode": True}),
        ("structured_outputs", {"json": None, "structural_tag": "a"}),
        *([] if path == CHAT else [("thinking_token_budget", 0), ("thinking", {"type": "enabled"})]),
    ]:
        response = api.post(path, **BODIES[path], **{name: value})
        assert refused_param(response) == name and f"`{name}" in response.text
    assert refused_param(api.post(GENERATE, text="a", sampling_params={"beam_width": 4})) == "beam_width"
    assert not api.backend.jobs


@pytest.mark.parametrize("path", BODIES)
def test_neutral_values_and_labels_pass(api, path):
    neutral = {
        "extra_key": "",
        "thinking_token_budget": -1,
        "return_routed_experts": False,
        "beam_width": 1,
        "return_hidden_states": [False],
        "lora_path": [None],
        "verbosity": "medium",
        "bad_words": [],
        "thinking": {"type": "disabled"},
        "reasoning": {"effort": None},
        "structured_outputs": {"json": None, "regex": None},
        "function_call": "auto",
        "truncate_prompt_tokens": -1,
        "user": "u",
        "prompt_cache_key": "k",
        "store": False,
        "session_id": "s",
        "stream_interval": 2,
    }
    for fields in (dict.fromkeys(UNSUPPORTED), neutral):
        assert api.post(path, **BODIES[path], **fields).status_code == 200


@pytest.mark.parametrize(
    "off",
    [
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none", "summary": "auto"}},
    ],
)
def test_other_ways_to_switch_reasoning_off(api, off):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} One two{% endif %}"
    api.change_card(chat_templates={"default": template})
    for options in ({}, {"reasoning_effort": "none"}, off):
        assert api.post(CHAT, messages=USER, **options).status_code == 200
    thinking, not_thinking, prompt = (job.prompt for job in api.backend.jobs)
    assert prompt == not_thinking != thinking
    assert api.post("/tokenize", messages=USER, **off).json()["tokens"] == prompt


def test_chat_refuses_what_would_not_reach_the_prompt(api):
    assert refused_param(api.post(CHAT, messages=USER, input_ids=[5])) == "input_ids"
    for extra in ({"prefix": True}, {"function_call": {"name": "f"}}, {"tools": [{}]}):
        response = api.post(CHAT, messages=[*USER, {"role": "assistant", "content": "a", **extra}])
        assert refused_param(response) == "messages" and next(iter(extra)) in response.text


def test_the_manual_lists_every_refused_field():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    section = page.partition("## Options of other servers")[2].partition("\n## ")[0]
    assert UNSUPPORTED.keys() <= set(re.findall(r"`(\w+)", section))


def test_tokens_can_be_named_by_id(api):
    api.backend.script = [20, 21]
    options = {"max_tokens": 2, "return_tokens_as_token_ids": True}
    reply = api.post(COMPLETIONS, prompt=[30, 31], echo=True, logprobs=1, **options).json()
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in (30, 31, 20, 21)]
    assert list(logprobs["top_logprobs"][-1]) == ["token_id:10", "token_id:21"]
    first = api.events(CHAT, messages=USER, logprobs=True, top_logprobs=1, **options)[0]
    (entry,) = first["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["top_logprobs"][0]["token"]) == ("token_id:20", "token_id:10")


def test_reasoning_can_be_left_out(api):
    api.say("<think>One two</think>Hello")
    reply = api.post(CHAT, messages=USER, include_reasoning=False).json()
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello"}
    deltas = [e["choices"][0]["delta"] for e in api.events(CHAT, messages=USER, include_reasoning=False)[:-1]]
    assert "".join(delta["content"] for delta in deltas) == "Hello" and "reasoning" not in str(deltas)
    assert "One two" in api.post(CHAT, messages=USER, include_reasoning=True).text
    both = api.post(CHAT, messages=USER, include_reasoning=False, separate_reasoning=False)
    assert refused_param(both) == "include_reasoning"


def test_token_ids_include_the_prompts_once(api):
    api.say("One two")
    options = {"return_token_ids": True, "request_id": "mine", "n": 2}
    reply, events = (
        api.post(CHAT, messages=USER, **options).json(),
        api.events(CHAT, messages=USER, **options),
    )
    assert reply["prompt_token_ids"] == events[0]["prompt_token_ids"] == api.backend.jobs[0].prompt
    assert reply["id"] == "chatcmpl-mine" and str(events).count("prompt_token_ids") == 1
    choices = api.post(COMPLETIONS, prompt=[[30], [31]], **options).json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[30], [30], [31], [31]]


def test_tokenize_makes_the_prompt_that_chat_would(api):
    options = {"reasoning_effort": "none", "tool_choice": "none", "messages": USER}
    options["tools"] = [{"type": "function", "function": {"name": "f"}}]
    api.post(CHAT, **options)
    reply = api.post("/tokenize", return_token_strs=True, **options).json()
    assert reply["tokens"] == api.backend.jobs[0].prompt
    assert reply["token_strs"] == [api.tokenizer.id_to_token(token) for token in reply["tokens"]]
    assert refused_param(api.post("/tokenize", messages=USER, chat_template="a")) == "chat_template"


def test_one_sample_scores_the_prompt_for_its_siblings(api):
    """The scripted backend plays the last job first, so siblings speak before their scorer."""
    api.backend.script, api.backend.tokens_a_delta = [20, 21], 2
    body = {"prompt": [[30, 31], [40, 41]], "n": 3, "echo": True, "logprobs": 0, "max_tokens": 2}
    expected = [[None, -0.31, -0.2, -0.21]] * 3 + [[None, -0.41, -0.2, -0.21]] * 3
    choices = api.post(COMPLETIONS, **body).json()["choices"]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == expected
    assert [job.sampling.score_prompt_from for job in api.backend.jobs] == [1, None, None] * 2
    streamed, timed = [[] for _ in expected], 0
    for event in api.events(COMPLETIONS, {"X-Pdserve-Timings": "1"}, **body)[:-1]:
        streamed[event["choices"][0]["index"]] += event["choices"][0]["logprobs"]["token_logprobs"]
        timed += "timings" in event
    assert (streamed, timed) == (expected, 6)
    scored = {"input_ids": [30, 31], "return_logprob": True, "logprob_start_len": 0}
    for event in api.events(GENERATE, sampling_params={"n": 2, "max_new_tokens": 2}, **scored)[:-1]:
        assert event["meta_info"]["input_token_logprobs"] == [[None, 30, None], [-0.31, 31, None]]
    api.backend.script = [Failure(503, "Gone.")]
    assert api.events(COMPLETIONS, **body)[-1]["error"]["message"] == "Gone."

"""/v1/messages, through Anthropic's client and checked against its types."""

import json
import random

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from pdserve.common.errors import Refused
from pdserve.common.request import Failure
from tests.api.scripted import TEMPLATE, make_card, serve

PATH = "/v1/messages"
HELLO = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Hello"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": CITY}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'
THINK = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
SHOWING_ALL = TEMPLATE.replace(
    "{{ m.content }}", "[{{ m.reasoning_content }}|{{ m.tool_call_id }}]{{ m.content }}"
)


def client_of(api, **options):
    options = {"api_key": "none", "max_retries": 0} | options
    return anthropic.Anthropic(base_url=api.url, http_client=api.http, **options)


def events_of(api, **body):
    response = api.post(PATH, **HELLO | body, stream=True)
    assert response.status_code == 200, response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        if events[-1]["type"] not in ("ping", "error"):
            EVENT.validate_python(events[-1], strict=True)
    return events


def essence(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.model_dump(exclude_none=True)


def ask(api, **body):
    """The reply, which is the same when streamed, and is accepted as history."""
    client, body = client_of(api), HELLO | body
    with client.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    raw = client.messages.with_raw_response.create(**body)
    message = Message.model_validate_json(raw.http_response.text, strict=True)
    assert essence(streamed) == essence(message)
    results = [{"type": "tool_result", "tool_use_id": b.id} for b in message.content if b.type == "tool_use"]
    later = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results or "More"},
    ]
    client.messages.count_tokens(model="any", messages=[*body["messages"], *later])
    return message


def prompt_of(api):
    return api.tokenizer.decode(api.backend.jobs[-1].prompt, skip_special_tokens=False)


def test_text_usage_and_the_order_of_events(api):
    api.say("Hello world")
    message = ask(api, system="Be brief.", extra_body={"temperature": 0.5, "top_k": 7})
    assert prompt_of(api) == (
        "<|start|>system\nBe brief.<|end|><|start|>user\nHello<|end|><|start|>assistant\n<think></think>"
    )
    job, usage = api.backend.jobs[-1], message.usage
    assert (job.sampling.max_tokens, job.sampling.temperature, job.sampling.top_k) == (200, 0.5, 7)
    assert (message.content[0].text, message.stop_reason) == ("Hello world", "end_turn")
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(job.prompt) - 2, 2)
    assert usage.output_tokens == len(api.backend.script)
    counted = client_of(api).messages.count_tokens(
        model="any", system="Be brief.", messages=HELLO["messages"]
    )
    assert counted.input_tokens == len(job.prompt)
    events = events_of(api)
    assert [event["type"] for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == 2


def test_each_way_of_ending(api):
    api.say("One two three four five")
    message = ask(api, stop_sequences=["ee fo"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "One two thr",
        "stop_sequence",
        "ee fo",
    )
    assert ask(api, max_tokens=2).stop_reason == "max_tokens"
    nothing = ask(api, max_tokens=0)
    assert (nothing.content, nothing.stop_reason) == ([], "max_tokens")
    api.change_card(context_length=len(api.backend.jobs[-1].prompt) + 3)
    assert ask(api, max_tokens=5000).stop_reason == "model_context_window_exceeded"
    api.say("")
    assert ask(api).content == []
    for repeats in (100, 100_000):
        long = [{"role": "user", "content": "Hello " * repeats}]
        assert "prompt is too long" in api.post(PATH, **HELLO | {"messages": long}).text
    assert api.post(f"{PATH}/count_tokens", messages=long).json()["input_tokens"] > 100_000


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_calls_come_back_in_the_next_prompt(api, display):
    api.change_card(chat_templates={"default": SHOWING_ALL})
    api.say(f"<think>One two</think>Hello{CALL}{CALL}")
    message = ask(api, tools=TOOLS, thinking=THINK | {"display": display})
    thought, text, first, second = message.content
    assert (thought.thinking, text.text) == ("" if display == "omitted" else "One two", "Hello")
    assert first.input == second.input == {"city": "Zürich"} and first.id != second.id
    assert message.stop_reason == "tool_use" and message.usage.output_tokens_details.thinking_tokens > 0
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "Down", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    later = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    client_of(api).messages.create(**HELLO | {"messages": HELLO["messages"] + later}, tools=TOOLS)
    prompt = prompt_of(api)
    assert "assistant\n[One two|]Hello<tool_call>" in prompt and prompt.count("Zürich") == 2
    assert f"tool\n[|{first.id[6:]}]Sun<|end|><|start|>tool\n[|{second.id[6:]}]Error: Down<|end|>" in prompt
    assert "user\n[|]Well?" in prompt


def test_a_call_that_is_cut_anywhere_or_malformed_is_still_an_object(api):
    api.say(f"<think>One</think>{CALL}")
    for limit in random.Random(0).sample(range(1, len(api.backend.script)), 8):
        assert ask(api, tools=TOOLS, thinking=THINK, max_tokens=limit).stop_reason == "max_tokens"
    cut = ask(api, tools=TOOLS, thinking=THINK, stop_sequences=["rich"])
    assert (cut.stop_reason, cut.content[-1].input) == ("stop_sequence", {"city": "Zü"})
    api.say('<tool_call>{"name": "weather", "arguments": {"city": Rome}}</tool_call>')
    assert "Rome" in ask(api, tools=TOOLS).model_dump_json()


def test_an_input_schema_that_is_no_object_becomes_one(api):
    api.say(CALL.replace('{"city": "Zürich"}', '{"value": [1]}'))
    (call,) = ask(api, tools=[{"name": "weather", "input_schema": {"type": "array"}}]).content
    assert call.input == {"value": [1]} and '"properties": {"value": {"type": "array"}}' in prompt_of(api)


def test_arguments_are_streamed_as_they_come_only_if_the_tool_asks(api):
    def deltas(events):
        return [event["delta"]["partial_json"] for event in events if event["type"] == "content_block_delta"]

    api.say(CALL.replace("Zürich", "x" * 50))
    buffered = events_of(api, tools=TOOLS)
    eager = deltas(events_of(api, tools=[TOOLS[0] | {"eager_input_streaming": True}]))
    assert {"type": "ping"} in buffered and len(deltas(buffered)) == 1 < len(eager)
    assert json.loads("".join(eager)) == json.loads(deltas(buffered)[0]) == {"city": "x" * 50}


def test_choices_formats_and_budgets_become_the_grammars_that_chat_makes(api):
    function = {"name": "weather", "description": "The weather.", "parameters": CITY}
    tools = [{"type": "function", "function": function}]
    off = {"reasoning_effort": "none"}
    as_json = {"type": "json_schema", "schema": CITY}
    for ours, chats in [
        (
            {"tools": TOOLS, "tool_choice": {"type": "any"}},
            {"tools": tools, "tool_choice": "required", **off},
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}},
            {"tools": tools, "tool_choice": tools[0], **off},
        ),
        (
            {"output_config": {"format": as_json}},
            {"response_format": {"type": "json_schema", "json_schema": as_json}, **off},
        ),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"thinking_token_budget": 5, "reasoning_effort": "high"},
        ),
    ]:
        assert api.post(PATH, **HELLO | ours).status_code == 200
        assert api.post("/v1/chat/completions", **HELLO | chats).status_code == 200
        first, second = api.backend.jobs[-2:]
        assert first.prompt == second.prompt and first.sampling.grammar == second.sampling.grammar is not None
    api.say(CALL * 2)
    assert (
        len(ask(api, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content)
        == 1
    )
    assert ask(api, tools=TOOLS, tool_choice={"type": "none"}).content[0].type == "text"


def test_a_final_assistant_message_is_continued(api):
    api.say(" three")
    assert (
        ask(api, messages=[*HELLO["messages"], {"role": "assistant", "content": "One two"}]).content[0].text
        == " three"
    )
    assert prompt_of(api).endswith("assistant\nOne two")


def test_what_claude_code_sends_passes_even_if_the_model_cannot_think(api):
    api.change_card(
        chat_templates={"default": TEMPLATE.partition("{% if enable_thinking")[0] + "{% endif %}"}
    )
    api.say("Hello")
    cached = {"cache_control": {"type": "ephemeral"}}
    message = client_of(api, timeout=60).beta.messages.create(
        model="claude-sonnet-4-5",
        max_tokens=32000,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "Hello", **cached}]},
            {"role": "system", "content": "A reminder."},
        ],
        tools=[TOOLS[0] | cached],
        metadata={"user_id": "someone"},
        thinking={"type": "enabled", "budget_tokens": 31999},
        output_config={"effort": "max"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert message.content[0].text == "Hello" and message.id == f"msg_{message._request_id}"
    assert "system\nBe brief.<|end|><|start|>user\nHello\nA reminder.<|end|>" in prompt_of(api)


def test_the_tool_runner_goes_on_without_a_thread(api):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather."""
        return f"Sun in {city}"

    api.say(CALL)
    assert (
        len(list(client_of(api).beta.messages.tool_runner(**HELLO, tools=[weather], max_iterations=3))) == 3
    )
    assert prompt_of(api).count("Sun in Zürich") == 2 and "user\nHello" in prompt_of(api)


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (user({"type": "image", "source": {"type": "base64", "data": ""}}), "image"),
        (user({"type": "document", "source": {}}), "document"),
        (user({"type": "tool_result", "tool_use_id": "lost"}), "lost"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [{"name": "bare"}]}, "input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
        ({"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"lora_path": "a"}, "lora_path"),
        ({"n": 2}, "`n`"),
        ({"max_tokens": None}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
    ],
)
def test_what_is_not_served_is_refused_by_name(api, body, named):
    response = api.post(PATH, **HELLO | body)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error") and named in error.message
    assert not api.backend.jobs


def test_every_layers_errors_are_anthropics(small_tokenizer):
    with serve(small_tokenizer, make_card(small_tokenizer), api_key="key", max_request_bytes=2000) as api:
        client = client_of(api, api_key="key")

        def fails(kind, name, client=client, **body):
            with pytest.raises(kind) as raised:
                list(client.messages.create(**HELLO | body))
            assert raised.value.body["type"] == "error" and raised.value.body["error"]["type"] == name
            assert raised.value.request_id

        client.messages.create(**HELLO)
        client_of(api, api_key=None, auth_token="key").messages.create(**HELLO)
        fails(anthropic.AuthenticationError, "authentication_error", client_of(api, api_key="wrong"))
        fails(anthropic.APIStatusError, "request_too_large", system="x" * 2000)
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.batches.list()
        api.say("Hello", Failure(502, "It failed."))
        fails(anthropic.InternalServerError, "api_error")
        fails(anthropic.APIStatusError, "api_error", stream=True)
        api.backend.refusal = Refused(429, "Busy.")
        fails(anthropic.RateLimitError, "rate_limit_error")
        api.backend.refusal = Refused(503, "Not ready.")
        fails(anthropic.APIStatusError, "overloaded_error")
        assert api.post(PATH, {"x-api-key": "key"}, **HELLO).status_code == 529

"""/v1/responses over a scripted backend."""

import json
import random
from functools import cache

import openai
import pytest
from openai.types.responses import ResponseItemList

from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.api.protocols.responses.store import ResponseStore
from pdserve.common.grammar import GrammarCompiler, index_vocabulary
from pdserve.common.request import Failure
from tests.api.responses.checks import read_stream, summary, valid
from tests.api.scripted import TEMPLATE, byte_level_tokenizer, make_card, serve

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
SHELL = {"type": "custom", "name": "shell"}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
NESTED = 'start: "(" start ")" | "x"'


def shell_call(text):
    return f"<tool_call>\n{json.dumps({'name': 'shell', 'arguments': {'input': text}})}\n</tool_call>"


def with_grammar(syntax, definition):
    return {**SHELL, "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def create(api, **body):
    reply = api.post(PATH, **{"input": "Hello"} | body)
    assert reply.status_code == 200, reply.text
    return read_stream(reply.text) if body.get("stream") else valid(reply.json())


def both(api, **body):
    whole, streamed = create(api, **body), create(api, stream=True, **body)
    assert (summary(whole), whole["usage"]) == (summary(streamed), streamed["usage"])
    assert whole["status"] == streamed["status"]
    return streamed


def prompt(api):
    return api.tokenizer.decode(api.backend.jobs[-1].prompt, skip_special_tokens=False)


@cache
def compiler():
    return GrammarCompiler(index_vocabulary(make_card(byte_level_tokenizer())))


def allows(api, text):
    matcher = compiler().compile(api.backend.jobs[-1].sampling.grammar)
    return matcher.consume_tokens(api.ids(text)) and matcher.is_accepting()


@pytest.mark.parametrize("text", ["Hello 100% é🙂\n", ""])
def test_plain_text(api, text):
    api.change_card(chat_templates={"default": TEMPLATE.replace("<think></think>", "")})
    api.say(text)
    turns = [{"role": "developer", "content": "Be kind"}, {"role": "user", "content": "Hi"}]
    response = both(api, instructions="Be brief", input=turns, metadata={"a": "b"}, temperature=0.5)
    assert summary(response) == [("message", text, "completed")]
    assert prompt(api).startswith("<|start|>system\nBe brief\n\nBe kind<|end|><|start|>user\nHi<|end|>")
    assert (response["metadata"], api.backend.jobs[-1].sampling.temperature) == ({"a": "b"}, 0.5)


def test_reasoning_text_and_calls_with_usage(api):
    api.say(f"<think>One two</think>Hello{CALL}{shell_call('echo é >x')}")
    response = both(api, tools=[WEATHER, SHELL], reasoning={"effort": "low"})
    assert summary(response) == [
        ("reasoning", "One two", "completed"),
        ("message", "Hello", "completed"),
        ("function_call", '{"city": "Oslo"}', "completed"),
        ("custom_tool_call", "echo é >x", "completed"),
    ]
    usage = response["usage"]
    assert usage["input_tokens"] == len(api.backend.jobs[-1].prompt)
    assert usage["input_tokens_details"]["cached_tokens"] == 2
    assert usage["output_tokens"] == len(api.backend.script)
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(api.ids("<think>One two</think>"))
    with api.client.responses.stream(model="any", input="Hello", tools=[WEATHER, SHELL]) as stream:
        assert stream.get_final_response().output_text == "Hello"


def test_a_reply_cut_anywhere_is_incomplete_and_is_accepted_back_in_all_three_ways(api):
    shown = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    api.change_card(chat_templates={"default": shown}, context_length=2000)
    api.say(f"<think>One two</think>Hello{CALL}{shell_call('ls -l')}")
    size, tools, more = len(api.backend.script), [WEATHER, SHELL], {"role": "user", "content": "More"}
    for count in [3, size - 9, *random.Random(0).sample(range(1, size), 8)]:
        response = both(api, tools=tools, max_output_tokens=count)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        first, prompts = {"role": "user", "content": "Hello"}, set()
        references = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
        for body in (
            {"input": [first, *response["output"], more]},
            {"input": [first, *references, more]},
            {"input": [more], "previous_response_id": response["id"]},
        ):
            create(api, tools=tools, **body)
            prompts.add(prompt(api))
        assert len(prompts) == 1 and (count < 4 or "assistant\nOne two" in prompt(api))


def test_whitespace_around_calls_makes_no_message(api):
    api.say(f"<think>\nOne\n</think>\n\n{CALL}\n{CALL}\n")
    kinds = [item["type"] for item in both(api, tools=[WEATHER])["output"]]
    assert kinds == ["reasoning", "function_call", "function_call"]


def test_a_later_developer_message_is_shown_as_the_users(api):
    roles = ("developer", "user", "assistant", "developer", "system")
    api.post("/v1/responses", input=[{"role": role, "content": "Hi"} for role in roles])
    prompt = api.tokenizer.decode(api.backend.jobs[-1].prompt)
    assert prompt == "system\nHiuser\nHiassistant\nHiuser\nHiuser\nHiassistant\n"


def test_a_failure(api):
    api.say("Hello", Failure(503, "No worker is left."))
    response = create(api, stream=True)
    assert response["error"] == {"code": "server_error", "message": "No worker is left."}
    assert summary(response) == [("message", "Hello", "incomplete")]
    assert api.post(PATH, input="Hello").status_code == 503


def test_logprobs_are_the_answers(api):
    api.say("<think>One</think>Hello é🙂")
    for stream in (False, True):
        (part,) = create(api, stream=stream, top_logprobs=2)["output"][1]["content"]
        assert b"".join(bytes(each["bytes"]) for each in part["logprobs"]).decode() == part["text"]
        assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}


def test_text_format_and_tool_choice_are_grammars(api):
    create(api, text={"format": {"type": "json_schema", "name": "n", "schema": {"enum": [1, 2]}}})
    assert allows(api, "2") and not allows(api, "3")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "shell"}]}
    for choice in (allowed, {"type": "custom", "name": "shell"}):
        create(api, tools=[WEATHER, SHELL], tool_choice=choice)
        assert allows(api, shell_call("ls")) and not allows(api, CALL) and not allows(api, "Hello")


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'ls( "\w+"\n)+'),
        ("lark", 'start: "ls" arg+\narg: " \\"" WORD /"/ LF\n%import common (WORD, LF)'),
    ],
)
def test_a_custom_tools_grammar_binds_its_input(api, syntax, definition):
    api.change_card(context_length=2000)
    create(api, tools=[with_grammar(syntax, definition)])
    assert allows(api, shell_call('ls "a"\n "b"\n')) and allows(api, "Hello")
    assert not allows(api, shell_call("ls a"))


def test_a_recursive_grammar_serves_a_forced_tool(api):
    api.say("((x))")
    response = both(api, tools=[with_grammar("lark", NESTED)], tool_choice="required")
    assert summary(response) == [("custom_tool_call", "((x))", "completed")]
    assert allows(api, "((x))") and not allows(api, "((x)")


def test_retrieval_input_items_and_deletion(api):
    api.say(f"<think>One</think>Hello{CALL}{shell_call('ls')}")
    responses, first = api.client.responses, create(api, tools=[WEATHER, SHELL], instructions="Once")
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Cold"}
        for call in first["output"][2:]
    ]
    second = create(api, input=results, previous_response_id=first["id"], stream=True)
    assert "Once" not in prompt(api) and prompt(api).count("tool\nCold") == 2
    assert api.http.get(f"{PATH}/{second['id']}").json() == second
    responses.delete(first["id"])
    page = ResponseItemList.model_validate_json(api.http.get(f"{PATH}/{second['id']}/input_items").text)
    paged = list(responses.input_items.list(second["id"], limit=2, order="asc"))
    assert [item.id for item in paged] == [item.id for item in page.data[::-1]] and len(paged) == 7
    for gone in (first["id"], create(api, store=False)["id"], "resp_unknown"):
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=gone):
                call(gone)
        reply = api.post(PATH, input="Hello", previous_response_id=gone)
        assert (reply.status_code, reply.json()["error"]["param"]) == (404, "previous_response_id")
    assert api.post(PATH, input=[{"id": first["output"][0]["id"]}]).status_code == 404


@pytest.mark.parametrize(
    ("body", "param", "word"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "missing"),
        ({"tools": [WEATHER | {"defer_loading": True}]}, "tools[0].defer_loading", "defer_loading"),
        ({"tools": [with_grammar("lark", NESTED)]}, "tools[0].format", "recursive"),
        ({"tools": [WEATHER], "top_logprobs": 1}, "top_logprobs", "tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]", "input_image"),
        ({"input": [{"type": "function_call_output", "call_id": "c7", "output": ""}]}, "input", "c7"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted_content", "read"),
        ({"input": []}, "input", "empty"),
        ({"input": "z" * 1001}, "input", "context length"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "max_output_tokens"),
        ({"background": True}, "background", "background"),
        ({"conversation": "c"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"truncation": "auto"}, "truncation", "truncation"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        ({"include": ["file_search_call.results"]}, "include", "file_search_call"),
        ({"n": 2}, "n", "several"),
    ],
)
def test_refusals_name_the_field(api, body, param, word):
    reply = api.post(PATH, **{"input": "Hello"} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert word in reply.json()["error"]["message"] and not api.backend.jobs


def test_the_key_and_the_limits(small_tokenizer):
    def small_store(app):
        app.state.response_store = ResponseStore(ResponseStoreConfig(response_store_bytes=3000))

    card = make_card(small_tokenizer)
    with serve(small_tokenizer, card, small_store, api_key="key", max_request_bytes=4096) as api:
        routes = [("POST", ""), ("GET", "/a"), ("DELETE", "/a"), ("GET", "/a/input_items")]
        assert {api.http.request(method, PATH + path).status_code for method, path in routes} == {401}
        api.http.headers["Authorization"] = "Bearer key"
        assert api.post(PATH, input="z" * 5000).status_code == 413
        kept, large = create(api), create(api, user="z" * 3000)
        assert (kept["store"], large["store"]) == (True, False)
        assert api.post(PATH, input=[{"id": kept["output"][0]["id"]}] * 40).status_code == 413

"""Reasoning, calls, grammars and stop strings in chat, alone and together."""

import json

import pytest

from pdserve.api.config import ApiConfig
from pdserve.common.errors import UsageError
from pdserve.engine.sampling.grammar import Grammars
from tests.api.scripted import EOS, TEMPLATE, make_card, serve

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "Hello"}]
AT = {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]}
CALL = '<tool_call>{"name": "weather", "arguments": {"at": "Bern"}}</tool_call>'
OPENS_THINK = TEMPLATE.replace("{% if enable_thinking is false %}<think></think>{% endif %}", "<think>\n")
NUMBER = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}


def tool(name="weather", parameters=AT, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def choice_of(api, **body):
    response = api.post(CHAT, **{"messages": USER} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def prompt_text(api):
    return api.tokenizer.decode(api.backend.jobs[-1].prompt, skip_special_tokens=False)


@pytest.fixture(scope="module")
def grammars(small_tokenizer):
    return Grammars(make_card(small_tokenizer))


@pytest.fixture
def allows(api, grammars):
    """Whether the engine would let the last job say a text."""

    def check(text):
        matcher = grammars.start(api.backend.jobs[-1].sampling.grammar, [])
        for token in [*api.ids(text), EOS]:
            if not grammars.masks([matcher])[0][token // 32] >> token % 32 & 1:
                return False
            matcher.advance(token)
        return True

    return check


def test_a_call_cut_anywhere_is_accepted_as_history(api):
    api.say(CALL)
    for count in range(1, len(api.backend.script)):
        message = choice_of(api, tools=[tool()], max_tokens=count)["message"]
        choice_of(api, tools=[tool()], messages=[*USER, message, *USER], max_tokens=1)
    for arguments, shown in [('{"at": "Be', '{"at": "Be"}'), ("{]", "{}"), ("", "{}")]:
        call = {"function": {"name": "weather", "arguments": arguments}}
        choice_of(api, messages=[{"role": "assistant", "tool_calls": [call]}])
        assert f'"arguments": {shown}}}' in prompt_text(api)


def test_two_llama_calls_are_accepted_as_history(api):
    template = (
        "{# tools ipython #}{% for m in messages %}{% if m.tool_calls|length > 1 %}{{ raise_exception('') }}"
        "{% endif %}{{ m.tool_calls[0].function.name if m.tool_calls else m.content }};{% endfor %}"
    )
    api.change_card(chat_templates={"default": template})
    api.say('{"name": "a", "parameters": {}}; {"name": "b", "parameters": {}}')
    message = choice_of(api, tools=[tool("a"), tool("b")])["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["name"].upper()}
        for call in reversed(message["tool_calls"])
    ]
    choice_of(api, messages=[*USER, message, *results])
    assert prompt_text(api) == "Hello;a;A;b;B;"


@pytest.mark.parametrize(("stop", "reason"), [("ern", "stop"), ("</tool_call>", "tool_calls")])
def test_a_call_cut_by_a_stop_string_ends_with_stop(api, stop, reason):
    api.say(CALL)
    assert choice_of(api, tools=[tool()], stop=stop)["finish_reason"] == reason


def test_a_call_in_reasoning_counts_only_if_the_reply_ends_there(api):
    api.say(f"<think>Is <tool_call> right? {CALL}")
    choice = choice_of(api, tools=[tool()])
    assert choice["message"]["reasoning_content"] == "Is <tool_call> right?"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"at": "Bern"}'
    assert choice["finish_reason"] == "tool_calls"
    api.say(f"<think>Maybe {CALL} or not</think>No")
    assert choice_of(api, tools=[tool()])["message"] == {
        "role": "assistant",
        "reasoning_content": f"Maybe {CALL} or not",
        "content": "No",
    }
    cut = choice_of(api, tools=[tool()], max_tokens=len(api.ids(f"<think>Maybe {CALL}")))["message"]
    assert cut["reasoning_content"] == f"Maybe {CALL}" and "tool_calls" not in cut


def test_a_strict_tool_binds_the_answer_only(api, allows):
    choice_of(api, tools=[tool(strict=True)])
    assert allows("<think>Use <tool_call>?</think>No") and allows(f"<think>Hm</think>\n\n{CALL}")
    assert not allows("<think>Hm</think><tool_call>?")


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"response_format": NUMBER}, "12"),
        ({"regex": "a/+"}, "a//"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "((x))"),
        ({"structured_outputs": {"choice": ["é", 'say "no"']}}, 'say "no"'),
        ({"tools": [tool()], "tool_choice": "required"}, CALL),
    ],
)
def test_it_reasons_and_then_answers_in_the_grammar(api, allows, constraint, answer):
    reasoned = f"<think>Hm {{</think>\n\n{answer}"
    choice_of(api, **constraint)
    assert allows(answer) and not allows(reasoned)
    api.say(reasoned)
    for asking in (
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "low"},
        {"thinking": {"type": "enabled"}},
        {"reasoning": {"effort": "high"}},
    ):
        assert choice_of(api, **constraint, **asking)["message"]["reasoning_content"] == "Hm {"
        assert allows(reasoned) and not allows("<think>Hm</think>Hello")
    api.change_card(chat_templates={"default": OPENS_THINK})
    api.say(reasoned.removeprefix("<think>"))
    assert choice_of(api, **constraint)["message"]["reasoning_content"] == "Hm {"
    assert allows(reasoned.removeprefix("<think>")) and not allows(answer)


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}, "response_format": NUMBER},
    ],
)
def test_a_budget_ends_the_reasoning(api, allows, budget):
    choice_of(api, **budget)
    assert allows("<think>zzz</think>1") and allows("<think>z</think>1") and allows("1")
    assert not allows("<think>zzzz</think>1") and not allows("<think>z</think><think>zzzz</think>1")


def test_a_budget_of_zero_and_one_that_cannot_apply(api, allows):
    choice_of(api, thinking_token_budget=0)
    assert allows("<think></think>Hello") and not allows("<think>z</think>Hello")
    for options in ({"thinking_token_budget": -1}, {"thinking_token_budget": 3, "reasoning_effort": "none"}):
        choice_of(api, **options)
        assert api.backend.jobs[-1].sampling.grammar is None


def test_stop_strings_cut_the_answer_and_reasoning_tokens_are_counted(api):
    api.say("<think>One two</think>\n\nHello two three")
    reply = api.post(CHAT, messages=USER, stop=[" two", "\n"], n=2).json()
    choice = reply["choices"][1]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("One two", "Hello")
    assert (choice["finish_reason"], choice["matched_stop"]) == ("stop", " two")
    counted = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert counted == 2 * len(api.ids("<think>One two</think>"))


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_by_either_name(api, sent, read):
    api.change_card(chat_templates={"default": f"{{{{ messages[0].{read} }}}}"})
    choice_of(api, messages=[{"role": "assistant", sent: "One two"}])
    assert prompt_text(api) == "One two"


def test_other_text_parts_and_an_effort_for_a_model_that_always_thinks(api):
    api.change_card(chat_templates={"default": OPENS_THINK})
    parts = [{"type": "input_text", "text": "a"}, {"type": "output_text", "text": "b"}]
    parts.append({"type": "refusal", "refusal": "c"})
    choice_of(api, messages=[{"role": "user", "content": parts}], reasoning_effort="high")
    assert "a\nb\nc" in prompt_text(api)
    api.change_card(chat_templates={"default": "{{ messages[0].content }}"})
    for name, value in [("reasoning_effort", "high"), ("thinking", {"type": "enabled"})]:
        assert api.post(CHAT, messages=USER, **{name: value}).json()["error"]["param"] == name


def test_allowed_tools_are_all_shown_but_only_some_can_be_called(api, allows):
    def allowed(mode, *names):
        listed = [{"type": "function", "function": {"name": name}} for name in names]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
        return api.post(CHAT, messages=USER, tools=[tool(), tool("other")], tool_choice=choice)

    for mode in ("auto", "required"):
        assert allowed(mode, "weather").status_code == 200 and "other" in prompt_text(api)
        assert allows(CALL) and not allows(CALL.replace("weather", "other"))
        assert allows("Hello") == (mode == "auto")
    assert allowed("auto", "absent").json()["error"]["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$id": "https://example.com/a", "$defs": {"a": AT}, "$ref": "#/$defs/a"}, {"at": "a"}, {}),
        ({"definitions": {"a": {"$anchor": "here", **AT}}, "$ref": "#here"}, {"at": "a"}, {"at": 1}),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}}, {"a": {"a": {}}}, {"a": 1}),
        ({"type": "object", "properties": {"a": {"const": {"$ref": "#"}}}}, {"a": {"$ref": "#"}}, {"a": {}}),
        ({"x-guidance": {"lenient": True}, "oneOf": [AT, {"type": "object"}]}, {"at": "a"}, 1),
        ({"type": "array", "items": {"type": "integer"}}, [1, 2], {}),
    ],
)
def test_a_response_format_also_works_as_parameters(api, allows, schema, good, bad):
    def call(arguments):
        return f"<tool_call>{json.dumps({'name': 'weather', 'arguments': arguments})}</tool_call>"

    choice_of(api, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert allows(json.dumps(good))
    api.say(call(good))
    for tool_choice in ("auto", "required"):
        tools = [tool(parameters=schema, strict=True), tool("other", schema, strict=True)]
        (made,) = choice_of(api, tools=tools, tool_choice=tool_choice)["message"]["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == good
        assert allows(call(good)) and not allows(call(bad))


@pytest.mark.parametrize(
    ("wanted", "good"),
    [
        ({"json": AT}, '{"at": "a"}'),
        ({"json": json.dumps(AT), "regex": None}, '{"at": "a"}'),
        ({"json_object": True}, "{}"),
        ({"regex": "a+"}, "aa"),
        ({"choice": ["a.", "b"]}, "a."),
        ({"grammar": 'root ::= "a"'}, "a"),
    ],
)
def test_structured_outputs(api, allows, wanted, good):
    for path, body in [(CHAT, {"messages": USER}), ("/v1/completions", {"prompt": "a"})]:
        assert api.post(path, **body, structured_outputs=wanted).status_code == 200
        assert allows(good) and not allows("ab")
        assert api.post(path, **body, structured_outputs=wanted, response_format=NUMBER).status_code == 400


def test_a_chat_template_replaces_the_models_and_decides_the_format(small_tokenizer, tmp_path):
    source = "{{ messages[0].content }}<think>"
    (tmp_path / "a.jinja").write_text(source, encoding="utf-8-sig")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": source}))
    for given in (source, str(tmp_path / "a.json")):
        assert ApiConfig(chat_template=given).chat_template_text == source
    card = make_card(small_tokenizer, chat_templates={"tool_use": "tools"})
    with serve(small_tokenizer, card, chat_template=str(tmp_path / "a.jinja")) as api:
        api.say("Hm</think>Yes")
        assert choice_of(api)["message"]["reasoning_content"] == "Hm" and prompt_text(api) == "Hello<think>"
        assert api.http.get("/tokenizer_info").json()["chat_template"] == source
    (tmp_path / "empty").touch()
    for bad in (tmp_path / "absent", tmp_path / "empty", tmp_path, "{% for m in messages %}"):
        with pytest.raises(UsageError, match="--chat-template"):
            ApiConfig(chat_template=str(bad))

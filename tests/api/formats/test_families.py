"""Each family's reasoning and calls, read from sample replies, and its grammars."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.api.conversation import PastCall, Turn
from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar
from tests.api.formats.rig import QUESTION, TOOLS, WEATHER, FrontEnd, Said
from tests.api.scripted import serve

# These templates have only what a family is recognised by, in a comment, and show what they are given.
BODY = "{{ tools | tojson }}{{ messages | tojson }}"
JSON = '{"city": "12", "days": 3}'
CALLS = [("weather", {"city": "12", "days": 3}), ("now", {})]
THOUGHT = "<think>Hm.</think>"
DSML_CALLS = (
    '<｜DSML｜{0}>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜{0}>'
)
FAMILIES = {
    "qwen3_coder": (
        "<tool_call><function=<parameter= </think>",
        THOUGHT,
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm47": (
        "<tool_call><arg_key></arg_key><arg_value> </think>",
        THOUGHT,
        "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "glm": (
        "<tool_call><arg_key></arg_key>\n<arg_value> </think>",
        THOUGHT,
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "minimax-m2": (
        "<minimax:tool_call> </think>",
        THOUGHT,
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|> </think>",
        THOUGHT,
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "deepseekv3": (
        "<｜tool▁calls▁begin｜> ```json </think>",
        THOUGHT,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{JSON}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    "deepseekv31": (
        "<｜tool▁calls▁begin｜> </think>",
        THOUGHT,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseekv32": ("｜DSML｜function_calls </think>", THOUGHT, DSML_CALLS.format("function_calls")),
    "deepseekv4": ("｜DSML｜tool_calls </think>", THOUGHT, DSML_CALLS.format("tool_calls")),
    "gemma4": (
        "<|tool_call> <channel|>",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>12<|"|>,days:3}<tool_call|><|tool_call>call:now{}<tool_call|>',
    ),
    "mistral": (
        "[TOOL_CALLS][ARGS][THINK] must alternate",
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "gpt-oss": (
        "<|channel|><|message|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>",
    ),
}
BY_NAME = ["qwen3_coder", "glm47", "minimax-m2", "deepseekv4", "gemma4"]  # arguments are not JSON
STRICT = [Function("weather", None, WEATHER, strict=True), Function("now")]
every_family = pytest.mark.parametrize("family", FAMILIES)
either_tokenizer = pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])


@functools.cache
def front_end(family, special=True):
    return FrontEnd(f"{{# {FAMILIES[family][0]} #}}{BODY}", special, "deepseek_v3")


def calls_of(family):
    return CALLS[:1] if family == "gpt-oss" else CALLS


def preamble(family, text):
    return f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant" if family == "gpt-oss" else text


def history(family, *turns):
    prompt = front_end(family).prompt([QUESTION, *turns])
    return json.loads(prompt[prompt.index('[{"role"') :])[1:]


@every_family
@either_tokenizer
def test_a_reply_is_read_and_the_grammars_accept_it(family, special):
    front, (_, thought, calls) = front_end(family, special), FAMILIES[family]
    assert front.format.names[0] == family
    reply = thought + preamble(family, "Sure.") + calls
    said = front.read(reply)
    assert (said.reasoning, said.text, said.values) == ("Hm.", "Sure.", calls_of(family))
    assert front.read_chunks([reply]) == front.read_chunks(reply) == said

    forced, strict = {"tool_choice": "required", "thinking": True}, {"tools": STRICT}
    assert front.accepts(thought + calls, **forced)
    assert not front.accepts(reply, **forced)
    assert front.accepts(calls, parallel_calls=False, **forced) == (family == "gpt-oss")
    assert front.accepts(reply, **strict)
    assert not front.accepts(reply.replace("3", "0"), **strict)
    assert not front.accepts(reply.replace("weather", "whether"), **strict)


@every_family
def test_text_and_json_answers_follow_reasoning(family):
    front, thought = front_end(family), FAMILIES[family][1]
    start = thought + ("<|channel|>final<|message|>" if family == "gpt-oss" else "")
    as_json = {"output": Grammar("json_schema", json.dumps(WEATHER)), "thinking": True}
    for answer, request in (
        ("a < b [c]", {"tools": STRICT}),
        (JSON, as_json),
        (JSON, {**as_json, "tools": []}),
    ):
        assert front.accepts(start + answer, **request)
        assert front.read(start + answer, **request) == Said("Hm.", answer)
    assert not front.accepts(start + "No.", **as_json)
    assert front.accepts(start + "Yes.", thinking_budget=5)
    assert not front.accepts(start + "Yes.", thinking_budget=2)


@every_family
def test_a_call_of_an_unknown_tool_is_text_and_the_next_call_is_kept(family):
    calls = FAMILIES[family][2]
    said = front_end(family, False).read(calls.replace("weather", "whether") + calls)
    assert "whether" in said.text and "12" in said.text
    assert said.values[-len(calls_of(family)) :] == calls_of(family)


@every_family
def test_no_damage_to_a_call_loses_what_follows(family):
    front, calls = front_end(family, False), FAMILIES[family][2]
    last = calls_of(family)[-1]
    for cut in range(0, len(calls), 3):
        said = front.read_chunks([calls[:cut] + preamble(family, " MORE ") + calls])
        assert "MORE" in said.text + "".join(arguments for _, arguments in said.calls), cut
        assert (said.calls[-1][0], json.loads(said.calls[-1][1])) == last, cut


@every_family
@settings(derandomize=True, deadline=None, max_examples=15)
@given(data=st.data())
def test_damaged_replies_are_read_alike_however_they_are_cut(family, data):
    reply = "".join(FAMILIES[family][1:])
    places = st.integers(0, len(reply))
    spans = data.draw(st.lists(st.tuples(places, places), max_size=4))
    text = "".join(
        reply[: max(span)] if number % 2 else reply[min(span) :] for number, span in enumerate(spans)
    )
    front = front_end(family, False)
    assert front.read_chunks([text]) == front.read_chunks(text)


@pytest.mark.parametrize(
    ("written", "city"),
    [
        ("\n\n  a\n\n</parameter>", "\n  a\n"),
        ("\n</parameter>", ""),
        ("\n<a></parameter></a>\n</parameter>", "<a></parameter></a>"),
        ("\n</function> or <tool_call>\n</parameter>", "</function> or <tool_call>"),
        ("\nnever closed", "never closed"),
    ],
)
def test_a_value_may_have_tags_in_it_or_lack_its_own(written, city):
    text = f"<function=weather><parameter=city>{written}\n<parameter=exact>True</parameter></function>"
    for chunks in ([text], text):
        assert front_end("qwen3_coder").read_chunks(chunks).values == [
            ("weather", {"city": city, "exact": True})
        ]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/text"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": "number"}, " 5 ", 5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/nowhere"}, "1", 1),
        ({"$ref": "#/properties/x"}, "1", 1),
    ],
)
def test_values_take_their_type_from_the_schema(schema, written, value):
    tool = Function("f", None, {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}})
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert front_end("glm47").read(text, tools=[tool]).values == [("f", {"x": value})]


@pytest.mark.parametrize("family", ["kimi_k2", "deepseekv3", "mistral", "gpt-oss"])
def test_a_json_string_may_have_markers_in_it(family):
    front = front_end(family, False)
    city = "".join(front.format.markers) + '\\"}'
    text = FAMILIES[family][2].replace('"12"', json.dumps(city, ensure_ascii=False))
    for chunks in ([text], text):
        said = front.read_chunks(chunks)
        assert (said.text, said.values[0]) == ("", ("weather", {"city": city, "days": 3}))


@pytest.mark.parametrize("family", BY_NAME[:-1])
def test_a_string_inside_a_json_value_may_have_tags_in_it(family):
    front, tools = front_end(family, False), [Function("f", None, closed(a={"type": "array"}, b=NUMBER))]
    tags = front.format.layout.arguments
    arguments = {"a": [{"code": f'"\\]{tags.value_close}{tags.opener}\\'}], "b": 5}
    text = front.format.layout.write([{"name": "f", "arguments": arguments}])
    assert front.accepts(text, tools=tools, tool_choice="required")
    for chunks in ([text], text):
        assert front.read_chunks(chunks, tools=tools).values == [("f", arguments)]


@pytest.mark.parametrize("family", BY_NAME)
def test_a_string_streams_and_stays_open_if_it_is_cut_off(family):
    calls = FAMILIES[family][2]
    parser = front_end(family).format.call_parser(TOOLS)
    assert Said.of(parser.feed(calls[: calls.index("12") + 2], False)).calls == [["weather", '{"city": "12']]
    assert parser.feed("", True) == []


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


TEXT, NUMBER = {"type": "string"}, {"type": "integer", "minimum": 5, "maximum": 9}
FORMATS = ("date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "duration", "hostname", "uri")
SCHEMAS = [
    WEATHER,
    {"$ref": "#/definitions/a", "definitions": {"a": closed(x=NUMBER, again={"$ref": "#"})}},
    {"anyOf": [closed("a", a=TEXT), closed("b", b=NUMBER)]},
    {"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"a": {"maxLength": 2}}}]},
    {"type": "object", "additionalProperties": NUMBER, "minProperties": 1},
    {"patternProperties": {"^n[0-9]$": NUMBER}, "additionalProperties": False},
    {"const": {"a": [1, {"b": "c"}]}},
    {"enum": [{"a": 1}, {"a": 7}, {}], "properties": {"a": NUMBER}, "required": ["a"]},
    closed(
        "abcd",
        a={"allOf": [{"multipleOf": 2}, {"multipleOf": 3}], "type": "integer", "minimum": 1, "maximum": 9},
        b={"allOf": [{"type": "array", "prefixItems": [NUMBER], "minItems": 1}, {"items": {"const": 7}}]},
        c={"enum": [1, 7, [1], [7], "a", "bb"], "minimum": 5, "items": NUMBER, "pattern": "b"},
        d={"enum": ["a", '</parameter></arg_value><|"|></｜DSML｜parameter>']},
    ),
    {"allOf": [{"patternProperties": {"^a": NUMBER}}, closed("a", a={"type": "integer"})]},
    closed("a", a={"type": "array", "uniqueItems": True, "maxItems": 1}) | {"x-guidance": {"lenient": True}},
    closed(["a>b", " c", ""], **dict.fromkeys(["a>b", " c", ""], NUMBER)),
    {"type": "array", "items": {"anyOf": [NUMBER, {"$ref": "#"}]}, "maxItems": 1},
    {"enum": ["a", 1, None]},
    closed("abc", a={"anyOf": [TEXT, NUMBER, closed()]}, b={"enum": ["x", "xy", 1, None]}, c={}),
    closed("ab", a={"type": "string", "pattern": "^a/b$|c", "minLength": 3}, b={"const": ""}),
    closed("a", a={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False, "minItems": 1}),
    closed("a", a={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}),
    closed(FORMATS, **{name: {"type": "string", "format": name} for name in FORMATS}),
    closed(["a b", "é"], **{"a b": TEXT, "é": NUMBER, "a": TEXT}) | {"maxProperties": 2},
]


@every_family
def test_walks_of_a_forced_grammar_are_valid_calls(family):
    front_end(family).check_walks(2)


@pytest.mark.slow
@pytest.mark.parametrize("family", BY_NAME)
@either_tokenizer
def test_walks_are_valid_for_any_schema(family, special):
    for schema in SCHEMAS:
        front_end(family, special).check_walks(3, [Function("f", None, schema)], parallel_calls=False)


@every_family
def test_arguments_need_not_be_an_object(family):
    front_end(family).check_walks(2, [Function("f", None, {"type": "array", "items": NUMBER})])


@pytest.mark.parametrize("family", BY_NAME)
def test_parameters_without_names_are_shown_and_sent_back_as_one_argument(family):
    front, schema = front_end(family), {"type": "integer", "description": "How many."}
    tools = [Function("f", None, schema)]
    prompt = front.prompt([QUESTION, *Said(calls=[["f", "123"]]).as_history()], tools=tools)
    assert json.dumps({"value": schema}) in prompt and '"arguments": {"value": 123}' in prompt
    call = front.format.layout.write([{"name": "f", "arguments": {"value": 123}}])
    assert front.read_chunks(call, tools=tools).values == [("f", 123)]
    ((_, cut),) = front.read(call[: call.index("123") + 2], tools=tools).calls
    assert cut == '{"value": 12'


def test_a_choice_among_tools_does_not_force_an_object_on_other_parameters():
    tools = [Function("f", None, {"type": "array"}), Function("g")]
    assert front_end("mistral").accepts("[TOOL_CALLS]f[ARGS][1]", tools=tools, allowed_tools=["f"])


def test_a_pattern_that_backtracks_does_not_stall_the_router():
    schema = {"patternProperties": {"^(a+)+$": NUMBER}, "required": ["a" * 60 + "b"]}
    front_end("glm47").sample(tools=[Function("f", None, schema)], tool_choice="required")


def test_what_a_response_format_cannot_enforce_is_refused_as_parameters_too():
    front = front_end("gemma4")
    with serve(front.tokenizer, front.model.card) as api:

        def ask(schema, strict=True):
            function = {"name": "f", "parameters": closed(a=schema), "strict": strict}
            tools = [{"type": "function", "function": function}]
            return api.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], tools=tools)

        overlapping = {"oneOf": [TEXT, {"type": "string", "maxLength": 3}]}
        for schema, keyword in (
            (overlapping, "oneOf"),
            ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ):
            assert keyword in ask(schema).json()["error"]["message"]
            assert ask(schema, strict=False).status_code == 200
        assert ask({"oneOf": [TEXT, NUMBER]}).status_code == 200


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (closed(a={"const": "</parameter>"}), "cannot write a string"),
        (closed(a={"$ref": "#/nowhere"}), "leads nowhere"),
        ({"$ref": "#"}, "only leads to itself"),
        ({"allOf": [{"anyOf": [{}] * 9}] * 9}, "too many alternatives"),
        ({"properties": 3}, "malformed"),
    ],
)
def test_a_schema_that_cannot_be_written_is_refused(schema, problem):
    with pytest.raises(Refused, match=problem):
        front_end("qwen3_coder").sample(tools=[Function("f", None, schema)], tool_choice="required")


@every_family
def test_the_flag_teaches_a_format_to_a_template_without_tools(family):
    front = FrontEnd("{% for m in messages %}{{ m.content }}{% endfor %}", tool_call_parser=family)
    said = Said(calls=[["weather", JSON]])
    prompt = front.prompt([QUESTION, *said.as_history()])
    assert "The forecast." in prompt
    assert front.read(prompt[prompt.index(QUESTION.content) :]).values == CALLS[:1]


def test_a_harmony_stream_reaches_the_official_client():
    front, (_, thought, call) = front_end("gpt-oss"), FAMILIES["gpt-oss"]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]
    request = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    with serve(front.tokenizer, front.model.card) as api:
        api.say(thought + call)
        with api.client.chat.completions.stream(**request) as stream:
            (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
    assert choice.message.tool_calls[0].function.arguments == JSON and not choice.message.content


def test_harmony_takes_the_recipient_in_either_place_and_stops_at_a_call():
    said = front_end("gpt-oss").read(
        f" to=functions.weather<|channel|>analysis json<|message|>{JSON}<|call|>More"
    )
    assert (said.reasoning, said.text, said.values) == ("", "", CALLS[:1])


def test_harmony_history_has_one_call_in_a_message_and_text_as_thinking():
    turns = Said("Hm.", "Sure.", [["weather", JSON], ["now", "{}"]]).as_history()
    messages = history("gpt-oss", *turns)
    assert [message["role"] for message in messages] == ["assistant", "tool"] * 2
    assert (messages[0]["content"], messages[0]["thinking"]) == ("", "Hm.\n\nSure.")


def test_harmony_gets_the_default_of_an_enum_as_text():
    front = FrontEnd(
        "{# <|channel|><|message|> #}{{ '=' + tools[0].function.parameters.properties.a.default }}"
    )
    tool = Function("f", None, closed(a={"enum": [1, 2], "default": 1}))
    assert front.prompt([QUESTION], tools=[tool]) == "=1"
    assert tool.parameters["properties"]["a"]["default"] == 1


@either_tokenizer
def test_a_current_mistral_may_write_the_older_list(special):
    older = f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'
    front, text = front_end("mistral", special), f"Sure. {older}{FAMILIES['mistral'][2]}{older}"
    said = front.read(text)
    assert (said.text, said.values) == ("Sure.", CALLS * 3)
    assert front.read_chunks([text]) == front.read_chunks(text) == said


def test_kimi_history_has_ids_that_name_the_tool():
    turn, *results = Said(calls=[["weather", JSON], ["now", "{}"]]).as_history()
    call, first, second = history("kimi_k2", turn, *reversed(results))
    ids = ["functions.weather:0", "functions.now:1"]
    assert (
        [each["id"] for each in call["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]] == ids
    )


def test_mistral_history_alternates_and_has_no_empty_reply():
    called = Said("Hm.", "", [["now", "{}"]]).as_history()
    messages = history("mistral", Turn("assistant"), QUESTION, *called, QUESTION)
    contents = [message["content"] for message in messages if message["role"] == "assistant"]
    assert contents == [" ", "[THINK]Hm.[/THINK]", " "]
    messages = history("mistral", Turn("assistant", "a"), Turn("assistant", "b"), *[Turn("user", "c")] * 2)
    assert [message["content"] for message in messages] == ["a\n\nb", "c\n\nc"]


def test_arguments_that_are_no_object_do_not_reach_a_template_that_needs_one():
    (message,) = history("glm47", Turn("assistant", calls=[PastCall("now", "[1]")]))
    assert message["tool_calls"][0]["function"]["arguments"] == {"value": [1]}


@pytest.mark.parametrize(
    ("model_type", "result"),
    [
        ("deepseek_v32", "\n\n<function_results>\n<result>Sunny.</result>\n</function_results>\n\n"),
        ("deepseek_v4", "<｜User｜><tool_result>Sunny.</tool_result><｜Assistant｜>"),
    ],
)
def test_deepseek_chats_without_a_template(model_type, result):
    front = FrontEnd("", model_type=model_type)
    assert model_type in front.format.names
    question = f"<｜User｜>{QUESTION.content}<｜Assistant｜>"
    assert front.prompt([QUESTION], tools=[]) == f"<｜begin▁of▁sentence｜>{question}</think>"
    said = Said("Hm.", "Sure.", [["weather", JSON]])
    prompt = front.prompt([QUESTION, *said.as_history()], thinking=True)
    reply, after = prompt.split(question + "<think>")[1].split("<｜end▁of▁sentence｜>")
    assert front.read(reply, thinking=True) == said
    assert after == result + "<think>"

"""Requests become the right jobs, and deltas the right replies."""

import json

import msgspec
import pytest

from pdserve.api.app import PROTOCOLS
from pdserve.common.request import Grammar, Sampling
from tests.api.scripted import EOS, OTHER_EOS, make_card, serve

USER = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "properties": {"at": {"$ref": "#/$defs/place"}},
            "$defs": {"place": {"type": "string"}},
        },
    },
}
CALL = '{"name": "weather", "arguments": {"at": "Zürich"}}'


def complete(api, **options):
    return api.client.completions.create(model="any", **{"prompt": "Hello", "max_tokens": 99} | options)


def chat(api, **options):
    return api.client.chat.completions.create(model="any", **{"messages": USER} | options)


def prompt_text(api):
    return api.tokenizer.decode(api.backend.jobs[-1].prompt, skip_special_tokens=False)


def test_other_servers_spellings_are_honoured_on_openais_routes(api):
    spellings = {"max_new_tokens": 9, "min_new_tokens": 2, "sampling_seed": 5}
    chat(api, response_format={"type": "json_object", "schema": {"const": 1}}, extra_body=spellings)
    sampling = api.backend.jobs[-1].sampling
    assert (sampling.max_tokens, sampling.min_tokens, sampling.seed) == (9, 2, 5)
    assert sampling.grammar == Grammar("json_schema", '{"const":1}')


def test_every_option_reaches_the_job(api):
    extra = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2, "priority": 3}
    extra |= {"stop_token_ids": [9], "user": "harmless", "lora_path": None, "unheard_of": {"a": 1}}
    options = {
        "temperature": 0.5,
        "top_p": 0.9,
        "frequency_penalty": 0.3,
        "presence_penalty": -0.4,
        "seed": 5,
    }
    complete(api, prompt=[7, 8], logit_bias={"12": -3}, logprobs=2, echo=True, extra_body=extra, **options)
    (job,) = api.backend.jobs
    assert job.prompt == [7, 8]
    assert job.sampling == Sampling(
        max_tokens=99,
        top_k=7,
        min_p=0.1,
        repetition_penalty=1.2,
        min_tokens=2,
        priority=3,
        stop_token_ids=frozenset({9, EOS, OTHER_EOS}),
        logit_bias=((12, -3.0),),
        logprobs=2,
        score_prompt_from=1,
        **options,
    )


@pytest.mark.parametrize(("source", "expected"), [("model", (0.6, 20, 0.5)), ("openai", (1.0, 0, 0.5))])
def test_defaults_fill_only_what_is_unset(small_tokenizer, source, expected):
    card = make_card(small_tokenizer, sampling_defaults={"temperature": 0.6, "top_k": 20, "top_p": 0.8})
    with serve(small_tokenizer, card, sampling_defaults=source) as api:
        complete(api, top_p=0.5, temperature=None)
        sampling = api.backend.jobs[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == expected


def test_loosely_typed_values_pass_but_digits_in_a_prompt_stay_text(api):
    api.post("/v1/completions", prompt=["12"], max_completion_tokens=3.0, lora_path=[None], stop="null")
    assert (api.backend.jobs[0].prompt, api.backend.jobs[0].sampling.max_tokens) == (api.ids("12"), 3)


def test_default_lengths_shrink_to_fit(api):
    api.post("/v1/completions", prompt=[5])
    api.post("/v1/completions", prompt=[5] * 995)
    api.post("/generate", input_ids=[5])
    api.post("/generate", input_ids=[5], sampling_params={"max_new_tokens": None})
    chat(api)
    lengths = [job.sampling.max_tokens for job in api.backend.jobs]
    assert lengths == [16, 5, 128, 999, 1000 - len(api.backend.jobs[-1].prompt)]


def test_samples_of_several_prompts(api):
    api.say(" fox")
    reply = complete(api, prompt=[[5, 6, 7], [8, 9]], n=3, seed=-1, extra_headers={"X-Request-Id": "mine"})
    jobs = api.backend.jobs[:]
    assert [(choice.index, choice.text) for choice in reply.choices] == [(i, " fox") for i in range(6)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)
    assert reply.usage.prompt_tokens_details.cached_tokens == 4
    assert all(job.sampling.has_siblings and job.id.startswith("mine-") for job in jobs)
    seeds = [job.sampling.seed for job in jobs]
    assert seeds[:3] == seeds[3:] and len(set(seeds)) == 3
    complete(api, seed=-1, extra_headers={"X-Request-Id": "mine"})
    complete(api), complete(api)
    seeded, first, second = (job.sampling.seed for job in api.backend.jobs[6:])
    assert seeded == seeds[0] and first != second
    assert len({job.id for job in api.backend.jobs}) == 9


@pytest.mark.parametrize("tokens_a_delta", [1, 3])
@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({}, "One two three four é five", "stop"),
        ({"max_tokens": 3}, "One two three", "length"),
        ({"stop": "wo three f"}, "One t", "stop"),
        ({"stop": ["wo three x", "five!"]}, "One two three four é five", "stop"),
        ({"stop": ["three four"], "max_tokens": 3}, "One two three", "length"),
        ({"stop": ["three"], "max_tokens": 3}, "One two ", "stop"),
        ({"stop": "thr", "include_stop_str_in_output": True}, "One two thr", "stop"),
        ({"stop": " f", "min_tokens": 4}, "One two three four é", "stop"),
        ({"max_tokens": 6}, "One two three four \ufffd", "length"),
        ({"no_stop_trim": True, "skip_special_tokens": False}, "One two three four é five<|end|>", "stop"),
        ({"ignore_eos": True, "max_tokens": 9}, "One two three four é five", "length"),
        ({"echo": True, "max_tokens": 1}, "HelloOne", "length"),
        ({"echo": True, "max_tokens": 0}, "Hello", "length"),
    ],
)
def test_the_joined_stream_is_the_plain_reply(api, options, text, finish, tokens_a_delta):
    api.say("One two three four é five")
    api.backend.tokens_a_delta = tokens_a_delta
    whole = api.post("/v1/completions", prompt="Hello", **options).json()
    *events, done = api.events("/v1/completions", prompt="Hello", **options)
    choices = [event["choices"][0] for event in events]
    assert whole["choices"][0]["text"] == "".join(choice["text"] for choice in choices) == text
    assert whole["choices"][0]["finish_reason"] == finish
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(events) - 1) + [finish]
    assert (len(events), done) == (max(1, whole["usage"]["completion_tokens"]), "[DONE]")


def test_a_stop_string_cancels_its_job(api):
    api.backend.script = api.ids("One two three")
    assert complete(api, stop="two").choices[0].matched_stop == "two"
    assert api.backend.cancelled == [api.backend.jobs[0].id]


def test_echoed_logprobs_line_up_streamed_or_not(api):
    api.say("é fox")
    body = {"prompt": "One two", "echo": True, "logprobs": 1}
    whole = api.post("/v1/completions", **body).json()["choices"][0]["logprobs"]
    assert whole["tokens"] == ["One", " two", "bytes:\\xc3", "bytes:\\xa9", " fox", "<|end|>"]
    tokens = api.ids("One two") + api.backend.script
    assert whole["token_logprobs"] == [None] + [-token / 100 for token in tokens[1:]]
    assert whole["text_offset"] == [0, 3, 7, 7, 8, 12]
    assert whole["top_logprobs"][-2] == {api.tokenizer.decode([10]): -0.01, " fox": -tokens[-2] / 100}
    parts = [event["choices"][0]["logprobs"] for event in api.events("/v1/completions", **body)[:-1]]
    assert whole == {key: [item for part in parts for item in part[key]] for key in whole}


def test_usage_in_streams(api):
    api.say("One two")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, usage, _ = api.events("/v1/chat/completions", messages=USER, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]
    assert (usage["choices"], usage["usage"]) == (
        [],
        api.post("/v1/chat/completions", messages=USER).json()["usage"],
    )
    assert all("usage" not in event for event in api.events("/v1/chat/completions", messages=USER)[:-1])


def test_chat_renders_parts_history_and_template_options(api):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"at":"é"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "warm", "tool_call_id": "1"},
    ]
    chat(api, messages=messages, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt_text(api) == (
        "<|start|>system\na\nb<|end|><|start|>assistant\n"
        '<tool_call>{"name": "weather", "arguments": {"at": "é"}}'
        "</tool_call><|end|><|start|>tool\nwarm<|end|><|start|>assistant\n<think></think>"
    )
    chat(api, extra_body={"continue_final_message": True})
    assert prompt_text(api) == "<|start|>user\nHello"


def test_the_clients_stream_helper_joins_samples_that_start_out_of_order(api):
    api.say("One two")
    with api.client.chat.completions.stream(model="any", messages=USER, n=3) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(message.role, message.content) for message in messages] == [("assistant", "One two")] * 3


def test_chat_logprobs_carry_bytes(api):
    api.say("é")
    entries = chat(api, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(entries[0].bytes + entries[1].bytes).decode() == "é"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.01, -0.02]


@pytest.mark.parametrize(
    ("hint", "written", "choice"),
    [
        ("<tool_call>", f"<tool_call>\n{CALL}\n</tool_call>", "auto"),
        ("[TOOL_CALLS]", f"[TOOL_CALLS][{CALL}]", "auto"),
        ("ipython", "<|python_tag|>" + CALL.replace("arguments", "parameters"), "auto"),
        ("unknown", f"[{CALL}]", "required"),
        ("unknown", f"[{CALL}]", {"type": "function", "function": {"name": "weather"}}),
    ],
)
def test_tool_calls_streamed_or_not(api, hint, written, choice):
    api.change_card(chat_templates={"default": "{{ tools | tojson }}" + hint})
    api.say(written)
    options = {"model": "any", "messages": USER, "tools": [WEATHER], "tool_choice": choice}
    with api.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (api.client.chat.completions.create(**options), streamed):
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"at": "Zürich"})
        assert call.id.isalnum() and len(call.id) == 9
        assert reply.choices[0].finish_reason == "tool_calls" and not reply.choices[0].message.content
    assert (api.backend.jobs[0].sampling.grammar is None) == (choice == "auto")
    assert json.dumps([WEATHER]) in prompt_text(api)


def test_strict_tools_bring_a_grammar_and_keep_reasoning(api):
    api.say(f"<think>Hm</think><tool_call>{CALL}</tool_call>")
    message = (
        chat(api, tools=[WEATHER | {"function": WEATHER["function"] | {"strict": True}}]).choices[0].message
    )
    assert (message.reasoning_content, len(message.tool_calls)) == ("Hm", 1)
    assert "weather" in api.backend.jobs[0].sampling.grammar.text


def test_a_call_cut_short_ends_with_length(api):
    api.say(f"<tool_call>{CALL}")
    assert (
        chat(api, tools=[WEATHER], max_tokens=len(api.backend.script) - 3).choices[0].finish_reason
        == "length"
    )


def test_tool_choice_none_hides_the_tools(api):
    api.say(f"<tool_call>{CALL}")
    message = chat(api, tools=[WEATHER], tool_choice="none").choices[0].message
    assert message.tool_calls is None and CALL in message.content and "weather" not in prompt_text(api)


def test_a_template_without_tools_is_told_of_them(api):
    api.change_card(
        chat_templates={"default": "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"}
    )
    api.say(f"<tool_call>{CALL}</tool_call>")
    message = chat(api, tools=[WEATHER]).choices[0].message
    assert prompt_text(api).startswith("system:") and json.dumps(WEATHER["function"]) in prompt_text(api)
    chat(api, messages=[message, {"role": "tool", "content": "warm"}])
    assert (
        prompt_text(api) == f"assistant:<tool_call>{CALL}</tool_call>user:<tool_response>warm</tool_response>"
    )


def test_reasoning_is_separated_before_tools_are_read(api):
    api.say(f"<think>\nUse <tool_call>?\n</think>\n\nYes <tool_call>{CALL}</tool_call>")
    message = chat(api, tools=[WEATHER]).choices[0].message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == (
        "Use <tool_call>?",
        "Yes",
        1,
    )
    deltas = [chunk.choices[0].delta for chunk in chat(api, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Use <tool_call>?"
    assert (
        chat(api, extra_body={"separate_reasoning": False}).choices[0].message.content.startswith("<think>")
    )


def test_grammars_reach_the_job(api):
    chat(api, response_format={"type": "json_object"})
    chat(
        api, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "null"}}}
    )
    complete(api, extra_body={"regex": "a+"})
    api.post("/generate", text="a", sampling_params={"ebnf": 'root ::= "a"'})
    assert [job.sampling.grammar for job in api.backend.jobs] == [
        Grammar("json_schema", '{"type":"object"}'),
        Grammar("json_schema", '{"type":"null"}'),
        Grammar("regex", "a+"),
        Grammar("ebnf", 'root ::= "a"'),
    ]


def test_generate_streams_cumulatively_and_ends_as_the_plain_reply(api):
    api.say('Hello "é"')
    body = {"input_ids": [5, 6, 7], "rid": "r", "return_logprob": True, "logprob_start_len": 1}
    body |= {"top_logprobs_num": 1, "return_text_in_logprobs": True}
    whole = api.post("/generate", **body).json()
    *events, _ = api.events("/generate", **body)
    script = api.backend.script
    assert [event["output_ids"] for event in events] == [script[: i + 1] for i in range(len(script))]
    assert all(whole["text"].startswith(event["text"]) for event in events)
    for result in (whole, events[-1]):
        assert result["meta_info"].pop("e2e_latency") > 0
    meta, name = whole["meta_info"], lambda token: api.tokenizer.decode([token])
    assert whole == events[-1] and whole["text"] == 'Hello "é"'
    assert (meta["id"], meta["finish_reason"]) == ("r", {"type": "stop", "matched": EOS})
    assert meta["input_token_logprobs"] == [[None, 6, name(6)], [-0.07, 7, name(7)]]
    assert meta["input_top_logprobs"] == [None, [[-0.01, 10, name(10)]]]
    assert meta["output_token_logprobs"][0] == [-script[0] / 100, script[0], "Hello"]
    assert api.backend.jobs[0].id != "r"


def test_generate_events_without_logprobs_are_the_same_but_for_them(api):
    api.say('One "%s" é\n')
    plain, scored = (
        api.events("/generate", text=["a"], rid="%d\0", return_logprob=on)[:-2] for on in (False, True)
    )
    for event in scored:
        del event["meta_info"]["input_token_logprobs"], event["meta_info"]["output_token_logprobs"]
    assert plain == scored and plain[-1]["text"] == 'One "%s" é\n'


def test_generate_batches_take_options_for_each_prompt(api):
    api.say("One two three")
    body = {"text": ["a", "b"], "sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 2, "n": 2}]}
    results = api.post("/generate", **body, return_logprob=[True, False]).json()
    assert [result["meta_info"]["finish_reason"]["length"] for result in results] == [1, 2, 2]
    assert [result["meta_info"].get("input_token_logprobs") for result in results] == [[], None, None]
    assert sorted(event["index"] for event in api.events("/generate", **body)[:-1]) == [0, 1, 1, 2, 2]


def test_without_a_tokenizer_ids_work_and_text_is_refused(api):
    api.change_card(tokenizer_json=None)
    api.backend.script = [7, 8, EOS]
    events = api.events("/v1/completions", prompt=[5], return_token_ids=True)[:-1]
    assert [(e["choices"][0]["text"], e["choices"][0]["token_ids"]) for e in events] == [
        ("", [t]) for t in (7, 8, 0)
    ]
    for refused in (
        api.post("/v1/completions", prompt="a"),
        api.post("/v1/completions", prompt=[5], stop="a"),
        api.post("/v1/completions", prompt=[5], regex="a"),
        api.post("/v1/chat/completions", messages=USER),
        api.post("/detokenize", tokens=[5]),
    ):
        assert refused.status_code == 400 and "tokenizer" in refused.json()["error"]["message"]


def test_ids_beyond_the_tokenizer_decode_to_nothing(api):
    api.say("One", 499, *api.ids(" two"), EOS)
    choice = complete(api, logprobs=0).choices[0]
    assert choice.text == "One two" and "token_id:499" in choice.logprobs.tokens


def test_the_card_arrives_late_and_may_be_replaced(api):
    card, api.backend.card = api.backend.card, None
    assert api.http.get("/v1/models").status_code == api.post("/generate", text="a").status_code == 503
    api.backend.card = card
    api.change_card(name="org/new", chat_templates={"default": "fox"})
    assert (chat(api).model, prompt_text(api)) == ("org/new", "fox")
    assert api.client.models.retrieve("org/new") == api.client.models.list().data[0]
    assert api.http.get("/v1/models/other").status_code == 404


def test_every_route_gives_the_length_that_a_small_pool_allows(api, monkeypatch):
    monkeypatch.setattr(api.backend, "longest_request", 96)
    assert api.client.models.list().data[0].max_model_len == 96
    assert api.post("/tokenize", prompt="a").json()["max_model_len"] == 96
    assert api.http.get("/tokenizer_info").json()["model_max_length"] == 96


def test_tokenising_and_information_routes(api):
    tokens = api.post("/tokenize", prompt="Hello é<|end|>").json()["tokens"]
    assert tokens == api.ids("Hello é<|end|>")
    assert api.post("/detokenize", tokens=tokens).json()["text"] == "Hello é<|end|>"
    assert api.post("/detokenize", tokens=[tokens], skip_special_tokens=True).json()["text"] == ["Hello é"]
    assert api.post("/tokenize", prompt=["", " fox" * 2000]).json()["count"] == [0, 2000]
    chat(api, tools=[WEATHER])
    assert (
        api.post("/tokenize", messages=USER, tools=[WEATHER]).json()["tokens"] == api.backend.jobs[0].prompt
    )
    assert api.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    assert api.http.get("/get_model_info").json()["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "One two", "echo": True, "logprobs": 1, "return_token_ids": True}),
        ("/v1/chat/completions", {"messages": USER, "tools": [WEATHER], "logprobs": True, "top_logprobs": 1}),
        (
            "/generate",
            {"text": "One two", "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1},
        ),
    ],
)
def test_replies_have_the_documented_types_and_timings_on_request(api, path, body):
    api.say(f"<think>a</think><tool_call>{CALL}")
    header, timings = {"X-Pdserve-Timings": "1"}, {"queue_ms": 1.5, "prefill_worker": "p0"}
    reply = api.post(path, header, **body).json()
    (kind,) = (route.reply for protocol in PROTOCOLS for route in protocol.routes if route.path == path)
    typed = msgspec.to_builtins(msgspec.convert(reply, kind))
    assert typed.keys() == reply.keys() and reply["timings"] == timings
    *earlier, last, _ = api.events(path, header, **body)
    assert last["timings"] == timings and not any("timings" in event for event in earlier)
    assert "timings" not in api.post(path, **body).json()
    page = api.http.get("/openapi.json").json()
    name = page["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert body.keys() <= page["components"]["schemas"][name.rpartition("/")[2]]["properties"].keys()

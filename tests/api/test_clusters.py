"""The official client against real clusters: every option means the same wherever it runs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.support.cluster import wait_for
from tests.support.models import random_prompt

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, counting the steps as her father had done. " * 2
)
USER = [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "size": {"enum": [1, 20, 300]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {
        "type": "function",
        "function": {
            "name": "make",
            "parameters": {
                "properties": {"thing": {"$ref": "#/$defs/thing"}},
                "required": ["thing"],
                "additionalProperties": False,
                "$defs": {"thing": SCHEMA},
            },
        },
    },
]
PATTERN = r"([a-z]{3,6} ){12}é🙂[0-9]{3}"
# The tiny model's words are random, so it takes a bias to make repeats, and penalties, matter.
FEW_TOKENS = {str(token): 8 + token / 1000 for token in range(500, 512)}

OPTIONS = {
    "greedy": {"temperature": 0},
    "one token": {"max_tokens": 1},
    "two tokens": {"max_tokens": 2},
    "seeded": {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.05},
    "n": {"n": 4},
    "prompts": {"prompt": [random_prompt(1, 17), random_prompt(2, 70)], "n": 2},
    "bias": {"logit_bias": FEW_TOKENS, "temperature": 0},
    "frequency": {"logit_bias": FEW_TOKENS, "temperature": 0, "frequency_penalty": 1.5},
    "presence": {"logit_bias": FEW_TOKENS, "temperature": 0, "presence_penalty": 1.5},
    "repetition": {"logit_bias": FEW_TOKENS, "temperature": 0, "repetition_penalty": 3},
    "min_tokens": {"logit_bias": {"2": 100}, "min_tokens": 30},
    "ignore_eos": {"logit_bias": {"2": 100}, "ignore_eos": True},
    "stop token": {"logit_bias": {"500": 100}, "stop_token_ids": [500]},
    "stop string": {"regex": "[a-c]{20} STOP here[a-c]{9}", "stop": ["STOP he", "STOP x"]},
    "logprobs": {"logprobs": 3, "echo": True},
    "regex": {"regex": PATTERN, "max_tokens": 120},
    "schema": {"json_schema": SCHEMA, "max_tokens": 120, "n": 2},
    "ebnf": {"ebnf": 'root ::= item item item item\nitem ::= "(" ("yes" | "no") ")"'},
    "priority": {"priority": 5},
}


def client_of(cluster):
    http = httpx2.Client(trust_env=False, timeout=120)
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0, http_client=http)


@pytest.fixture(params=["split", "colocated"])
def client(request):
    with client_of(request.getfixturevalue(request.param)) as client:
        yield client


def complete(client, stream=False, **options):
    """For each choice: its text, token ids, finish reason and logprobs."""
    body = {"prompt": TEXT, "max_tokens": 48, "seed": 7, "return_token_ids": True} | options
    reply = client.completions.create(model="any", prompt=body.pop("prompt"), stream=stream, extra_body=body)
    choices = {}
    for choice in [chunk.choices[0] for chunk in reply] if stream else reply.choices:
        joined = choices.setdefault(choice.index, {"text": "", "ids": [], "scores": []})
        joined["text"] += choice.text
        joined["ids"] += choice.token_ids
        joined["finish"] = choice.finish_reason
        joined["scores"] += (
            [score or 0 for score in choice.logprobs.token_logprobs] if choice.logprobs else []
        )
    return [choices[index] for index in range(len(choices))]


def approximately(choices):
    return [choice | {"scores": pytest.approx(choice["scores"], abs=1e-3)} for choice in choices]


@pytest.fixture(scope="module")
def expected(colocated):
    with client_of(colocated) as client:
        return {name: complete(client, **options) for name, options in OPTIONS.items()}


def test_each_option_does_what_it_says(expected):
    first = {name: choices[0] for name, choices in expected.items()}
    assert (
        len({tuple(first[name]["ids"]) for name in ("greedy", "bias", "frequency", "presence", "repetition")})
        == 5
    )
    assert [len(first[name]["ids"]) for name in ("one token", "two tokens", "min_tokens")] == [1, 2, 31]
    assert len({choice["text"] for choice in expected["n"]}) == len(expected["prompts"]) == 4
    assert first["n"]["ids"] == first["priority"]["ids"] != first["seeded"]["ids"]
    assert (first["ignore_eos"]["ids"], first["ignore_eos"]["finish"]) == ([2] * 48, "length")
    assert (first["stop token"]["ids"], first["stop token"]["text"]) == ([500], "")
    assert re.fullmatch("[a-c]{20} ", first["stop string"]["text"])
    assert re.fullmatch(PATTERN, first["regex"]["text"]) and first["regex"]["finish"] == "stop"
    assert re.fullmatch(r"(\((yes|no)\)){4}", first["ebnf"]["text"])
    assert all(json.loads(choice["text"])["size"] in (1, 20, 300) for choice in expected["schema"])


@pytest.mark.parametrize("name", OPTIONS)
def test_split_equals_colocated(split, expected, name):
    with client_of(split) as client:
        assert complete(client, **OPTIONS[name]) == approximately(expected[name])
        assert complete(client, stream=True, **OPTIONS[name]) == approximately(expected[name])
    split.wait_clean()


def test_preemption_changes_nothing(cramped, expected):
    before = cramped.counter("decode", "preemptions")
    with client_of(cramped) as client, ThreadPoolExecutor(len(OPTIONS)) as pool:

        def preempted_often():
            replies = pool.map(lambda options: complete(client, stream=True, **options), OPTIONS.values())
            for name, reply in zip(OPTIONS, replies, strict=True):
                assert reply == approximately(expected[name]), name
            return cramped.counter("decode", "preemptions") - before >= 3

        wait_for(preempted_often, 120)
    cramped.wait_clean()


def test_logprobs_equal_transformers_with_a_cold_and_a_warm_cache(client, tiny_reference):
    prompt = random_prompt("logprobs", 150)
    for echo in (True, True, False):
        options = {"max_tokens": 8, "logprobs": 5, "echo": echo, "temperature": 0.7, "frequency_penalty": 1}
        (choice,) = client.completions.create(
            model="any", prompt=prompt, **options, extra_body={"return_token_ids": True, "ignore_eos": True}
        ).choices
        tokens, skipped = prompt + choice.token_ids, 0 if echo else len(prompt) - 1
        reference = tiny_reference.logits(tokens).log_softmax(-1)[skipped:-1]
        values, tops = choice.logprobs.token_logprobs[echo:], choice.logprobs.top_logprobs[echo:]
        for row, token, value, top in zip(reference, tokens[skipped + 1 :], values, tops, strict=True):
            assert value == pytest.approx(row[token].item(), abs=1e-3)
            assert sorted(top.values(), reverse=True)[:5] == pytest.approx(
                row.topk(5).values.tolist(), abs=1e-3
            )


@pytest.mark.parametrize("stream", [False, True])
def test_samples_that_echo_with_logprobs_compute_the_prompt_once(split, stream):
    prompt = random_prompt(f"scored once {stream}", 150)
    before = split.counter_after_a_probe(None, "prompt_tokens_computed")
    with client_of(split) as client:
        choices = complete(
            client, stream, prompt=prompt, n=8, echo=True, logprobs=1, max_tokens=3, ignore_eos=True
        )
    assert len({tuple(choice["scores"][:150]) for choice in choices}) == 1
    assert [len(choice["scores"]) for choice in choices] == [153] * 8
    # Each sibling computes the last token again.
    wait_for(lambda: split.counter(None, "prompt_tokens_computed") >= before + 157)
    assert split.counter_after_a_probe(None, "prompt_tokens_computed") - before < 2 * 150


def test_chat_uses_the_models_template_and_streams_usage(client, tiny_model, tiny_reference):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], add_generation_prompt=True)
    text = tokenizer.decode(tiny_reference.greedy(prompt["input_ids"], 10), skip_special_tokens=True)
    options = {"model": "any", "messages": USER, "max_completion_tokens": 10, "temperature": 0}
    assert client.chat.completions.create(**options).choices[0].message.content == text
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt["input_ids"]), 10)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "make"}}])
def test_forced_tool_calls_follow_their_schema(client, choice):
    options = {"model": "any", "messages": USER, "tools": TOOLS, "tool_choice": choice, "seed": 1, "n": 4}
    options |= {"parallel_tool_calls": False, "max_tokens": 200}
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for whole, joined in zip(
        client.chat.completions.create(**options).choices, streamed.choices, strict=True
    ):
        (call,), (same,) = whole.message.tool_calls, joined.message.tool_calls
        assert (call.function.name, call.function.arguments) == (same.function.name, same.function.arguments)
        arguments = json.loads(call.function.arguments)
        assert whole.finish_reason == "tool_calls"
        if call.function.name == "now":
            assert arguments == {} and choice == "required"
        else:
            assert arguments["thing"].keys() == {"name", "size"}


def test_a_response_format_still_leaves_room_for_a_strict_call(client):
    strict = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 42}}}
    choices = client.chat.completions.create(
        model="any",
        messages=USER,
        tools=strict,
        response_format=answer,
        parallel_tool_calls=False,
        n=8,
        seed=1,
        temperature=2,
        max_tokens=200,
    ).choices
    calls = [choice.message.tool_calls[0].function for choice in choices if choice.message.tool_calls]
    assert {choice.message.content for choice in choices} == {"42", None}
    assert all(json.loads(call.arguments)["thing"].keys() == {"name", "size"} for call in calls)


def test_the_clients_own_parsing_of_structured_output(client):
    from typing import Literal

    import pydantic

    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]
        sure: bool

    reply = client.chat.completions.parse(model="any", messages=USER, response_format=Verdict, max_tokens=60)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_only_a_prefix_hit_counts_as_cached(client):
    prompt = random_prompt("cached", 100)
    cold, warm = (
        client.completions.create(model="any", prompt=prompt, n=2, max_tokens=3).usage for _ in "12"
    )
    assert (cold.prompt_tokens_details.cached_tokens, cold.prompt_tokens) == (0, 100)
    assert 96 <= warm.prompt_tokens_details.cached_tokens <= 100


def test_samples_share_one_prefill(split):
    before = split.counter_after_a_probe(None, "prompt_tokens_computed")
    with client_of(split) as client:
        assert len(complete(client, prompt=random_prompt("shared", 1003), n=4, max_tokens=4)) == 4
    wait_for(lambda: split.counter(None, "prompt_tokens_computed") >= before + 1003)
    assert split.counter_after_a_probe(None, "prompt_tokens_computed") - before < 1500


def test_the_context_limit_to_the_token(client):
    prompt = random_prompt("limit", 4093)
    for count in (2, 3):
        assert len(complete(client, prompt=prompt, max_tokens=count, ignore_eos=True)[0]["ids"]) == count
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        complete(client, prompt=prompt, max_tokens=4)


def test_timings_name_both_workers(split):
    with client_of(split) as client:
        reply = client.completions.create(model="any", prompt=TEXT, extra_headers={"X-Pdserve-Timings": "1"})
    assert reply.timings["prefill_worker"] == split.workers("prefill")[0]["id"]
    assert reply.timings["decode_worker"] == split.workers("decode")[0]["id"]

"""Streamed and complete replies agree however the text is cut into tokens, in every format and protocol."""

import json
import random

import numpy as np
import pytest

from pdserve.api import model
from pdserve.api.app import GENERATING_PATHS
from pdserve.api.formats import ALL_FORMATS, ChosenFormats
from pdserve.api.formats.base import ReplyRules
from pdserve.api.prompting.lark import LarkBuilder
from pdserve.api.protocols.pooling import routes as pooling
from pdserve.api.schemas.requests import Function
from pdserve.api.vocabulary import Vocabulary
from pdserve.engine.sampling.grammar import Grammars
from tests.api.scripted import EOS, make_card

USER = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"at": {"enum": ["Zürich", "a b"]}, "days": {"enum": [1, 22]}},
    "required": ["at", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "parameters": SCHEMA}
STOP = "Step 1"
TEXTS = 12
UNPARSED = {"/generate", "/v1/completions", *(route.path for route in pooling.PROTOCOL.routes)}


def chat(reply, events):
    """Each of these gives the parts of a reply, or of a stream's events, as (kind, text)."""
    for choice in [choice for each in events or [reply] for choice in each["choices"]]:
        message = choice.get("message") or choice["delta"]
        yield "reasoning", message.get("reasoning_content")
        yield "text", message.get("content")
        for call in message.get("tool_calls", ()):
            yield "call", call["function"].get("name")
            yield "arguments", call["function"]["arguments"]
        yield "end", choice["finish_reason"]


def responses(reply, events):
    kinds = {"reasoning_text": "reasoning", "output_text": "text", "function_call_arguments": "arguments"}
    for item in reply["output"] if reply else ():
        yield from ((kinds[part["type"]], part["text"]) for part in item.get("content") or ())
        yield from [("call", item.get("name")), ("arguments", item.get("arguments"))]
    for event in events:
        if event["type"] == "response.output_item.added":
            yield "call", event["item"].get("name")
        elif event["type"].endswith(".delta"):
            yield kinds[event["type"].split(".")[1]], event["delta"]
    yield "end", (reply or events[-1]["response"])["status"]


def messages(reply, events):
    parts = (
        [*reply["content"], reply] if reply else [e.get("content_block") or e.get("delta") for e in events]
    )
    for part in filter(None, parts):
        yield from [
            ("reasoning", part.get("thinking")),
            ("text", part.get("text")),
            ("call", part.get("name")),
        ]
        yield (
            "arguments",
            json.dumps(part["input"]) if reply and "input" in part else part.get("partial_json"),
        )
        yield "end", part.get("stop_reason")


PROTOCOLS = {
    "/v1/chat/completions": (
        chat,
        {"messages": USER, "tools": [{"type": "function", "function": FUNCTION}], "stop": STOP},
    ),
    "/v1/responses": (
        responses,
        {"input": USER, "tools": [{"type": "function", **FUNCTION, "strict": False}]},
    ),
    "/v1/messages": (
        messages,
        {
            "messages": USER,
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "stop_sequences": [STOP],
            "max_tokens": 5000,
        },
    ),
}


def summary(parts):
    """Each kind's text, and each call with its arguments."""
    texts, calls = {"reasoning": "", "text": "", "end": ""}, []
    for kind, text in parts:
        if text and kind == "call":
            calls.append([text, ""])
        elif text and kind == "arguments":
            calls[-1][1] += text
        elif text:
            texts[kind] += text
    return texts, calls


def same_arguments(streamed, complete):
    """A protocol whose complete reply has them as an object cannot give text that is not JSON."""
    try:
        return json.loads(streamed) == json.loads(complete)
    except ValueError:
        return streamed == complete or isinstance(json.loads(complete), dict)


@pytest.fixture(scope="module")
def write_call(small_tokenizer):
    """A reply that is one valid call, from a random walk through the format's own grammar."""
    card = make_card(small_tokenizer)
    grammars, vocabulary = Grammars(card), Vocabulary(card)

    def write(layout, rng):
        lark = LarkBuilder(vocabulary, [*layout.markers, layout.think_open, layout.think_close])
        rules = ReplyRules([Function(**FUNCTION)], True, True, False, None, "closed", None)
        grammar = lark.grammar(layout.reply_rule(lark, rules, layout.answer_rule(lark, rules)))
        matcher, tokens = grammars.start(grammar, []), []
        while True:
            (mask,) = grammars.masks([matcher])
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            if EOS in allowed:
                return small_tokenizer.decode(tokens, skip_special_tokens=False)
            tokens.append(rng.choice(allowed))
            matcher.advance(tokens[-1])

    return write


@pytest.mark.parametrize("path", sorted(GENERATING_PATHS - UNPARSED))
@pytest.mark.parametrize("number", range(len(ALL_FORMATS)), ids=[type(f).__name__ for f in ALL_FORMATS])
def test_streamed_and_complete_replies_agree(api, write_call, monkeypatch, path, number):
    layout, rng, (read, body) = ALL_FORMATS[number], random.Random(number), PROTOCOLS[path]
    monkeypatch.setattr(model, "choose_formats", lambda clues, *_: ChosenFormats(clues, layout, layout))
    api.change_card(name=f"format-{number}", context_length=10_000)
    api.backend.tokens_a_delta = 1000
    call, opener, closer = write_call(layout, rng), layout.think_open, layout.think_close
    fragments = [call, call, opener, closer, *layout.markers, STOP, "Step", "Yes é", " ", "\n", *'<{}"']

    def ask(pieces, stream):
        # Spelled without added tokens, so that every cut gives the same text.
        names = [name for piece in pieces for name, _ in api.tokenizer.pre_tokenizer.pre_tokenize_str(piece)]
        api.backend.script = [
            *(token.id for name in names for token in api.tokenizer.model.tokenize(name)),
            EOS,
        ]
        response = api.post(path, model="any", stream=stream, **body)
        assert response.status_code == 200, response.text
        lines = response.text.split("\n") if stream else ()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return summary(read(None if stream else response.json(), events))

    texts = [call, f"{opener}Hm {STOP}{closer}{call}"]
    for _ in range(TEXTS):
        chosen = [rng.choice([*fragments, call[: rng.randrange(len(call))]]) for _ in range(rng.randrange(8))]
        texts.append(rng.choice(["", opener]) + "".join(chosen))
    for text in texts:
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 2))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        (complete, calls), (streamed, streamed_calls) = ask([text], False), ask(pieces, True)
        assert streamed == complete, text
        assert [name for name, _ in streamed_calls] == [name for name, _ in calls], text
        assert all(same_arguments(a, b) for (_, a), (_, b) in zip(streamed_calls, calls, strict=True)), text
        if text == call:
            assert json.loads(calls[0][1]).keys() == {"at", "days"}

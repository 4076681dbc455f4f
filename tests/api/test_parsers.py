"""Tool calls and reasoning are read in the same way however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.api import formats
from pdserve.api.output.events import ArgumentsDelta, CallStart, TextDelta
from pdserve.api.output.reader import ReplyReader
from pdserve.api.output.reasoning import ReasoningParser
from pdserve.api.schemas.requests import Function

HERMES, LLAMA3, MISTRAL, FORCED = (
    formats.HERMES,
    formats.llama3.LLAMA3,
    formats.mistral.MISTRAL,
    formats.UNKNOWN,
)
FUNCTIONS = [Function("f"), Function("g")]
seeded = settings(derandomize=True, deadline=None, max_examples=300)
F = '{"name": "f", "arguments": {"x": "}\\"</tool_call>"}}'
F_CALL = ("f", {"x": '}"</tool_call>'})
G = '{"arguments": {"y": [1, {"z": 2}]}, "name": "g"}'
G_CALL = ("g", {"y": [1, {"z": 2}]})


def read_calls(layout, pieces, parallel=True):
    reader, content, calls = ReplyReader(None, lambda: layout.call_parser(FUNCTIONS), (), parallel), "", []
    for number, piece in enumerate([*pieces, ""]):
        reader.answer(piece, last=number == len(pieces))
    for event in reader.pieces:
        if isinstance(event, TextDelta):
            content += event.text
        elif isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
        else:
            calls[event.index][1] += event.text
    return content, calls


def read_reasoning(inside, pieces):
    parser = ReasoningParser("<think>", "</think>", inside)
    parts = [parser.feed(piece, last=False) for piece in pieces] + [parser.feed("", last=True)]
    return tuple(map("".join, zip(*parts, strict=True)))


@st.composite
def cut_text(draw, fragments):
    text = "".join(draw(st.lists(st.sampled_from(fragments), max_size=12)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=20)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("layout", "text", "content", "calls"),
    [
        (
            HERMES,
            f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Sure.",
            [F_CALL, G_CALL],
        ),
        (HERMES, f"<tool_call>{F}</tool_call> Done.", " Done.", [F_CALL]),
        (HERMES, f"<<tool_call>{F}", "<", [F_CALL]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("f", {"a": 1})]),
        (LLAMA3, '{"name": "f", "parameters": {"a": 1}}; ' + G, "", [("f", {"a": 1}), G_CALL]),
        (
            LLAMA3,
            'Wait <|python_tag|>{"type": "function", "name": "f", "parameters": {}}',
            "Wait",
            [("f", {})],
        ),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", [F_CALL, G_CALL]),
        (MISTRAL, 'Hi[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g{}', "Hi", [("f", {"a": 1}), ("g", {})]),
        (FORCED, f"[{F}, {F}]", "", [F_CALL, F_CALL]),
    ],
)
def test_calls(layout, text, content, calls):
    for pieces in ([text], list(text)):
        found_content, found = read_calls(layout, pieces)
        assert (found_content, [(name, json.loads(arguments)) for name, arguments in found]) == (
            content,
            calls,
        )


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (HERMES, f"No marker: {F} \n"),
        (HERMES, 'a <tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, "<tool_call> {broken"),
        (HERMES, "ends in <tool_ca"),
        (LLAMA3, '{"name": "f", "age": 3}'),
        (LLAMA3, " [1, 2]"),
        (MISTRAL, "[TOOL_CALLS]fine"),
    ],
)
def test_what_is_no_call_stays_content(layout, text):
    assert read_calls(layout, list(text)) == (text, [])


def test_arguments_stream_before_the_call_is_complete():
    pieces = HERMES.call_parser(FUNCTIONS).feed('<tool_call>{"name": "f", "arguments": {"a": "b', False)
    assert pieces == [CallStart("f"), ArgumentsDelta('{"a": "b')]


@pytest.mark.parametrize(
    ("broken", "content", "calls"),
    [
        ('{"name": "f", "arguments": {"a": 1}</tool_call>Hm', "Hm", [["f", '{"a": 1}']]),
        ('{"name": "f", "arguments": {"a": 1} Hm', " Hm", [["f", '{"a": 1}']]),
        ('{"name": "f", "arguments": {"a": {</tool_call>Hm', "Hm", [["f", '{"a": {']]),
        ('{"name": "f", "arguments": {"a": "b}}</tool_call>Hm', "Hm", [["f", '{"a": "b}}']]),
        ('{"name": "other", {</tool_call>Hm', '<tool_call>{"name": "other", {</tool_call>Hm', []),
        ('{"name</tool_call>Hm', '<tool_call>{"name</tool_call>Hm', []),
    ],
)
def test_a_malformed_call_loses_no_text_and_no_later_call(broken, content, calls):
    text = f"<tool_call>{broken}<tool_call>{G}</tool_call>"
    expected = (content, [*calls, ["g", json.dumps(G_CALL[1])]])
    assert read_calls(HERMES, [text]) == read_calls(HERMES, list(text)) == expected


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    content, calls = read_calls(MISTRAL, [f"[TOOL_CALLS][{G}, {F}, {G}]"], parallel=False)
    assert (content, [name for name, _ in calls]) == ("", ["g"])


CALL_FRAGMENTS = [
    F,
    G,
    F[:30],
    *HERMES.markers,
    *LLAMA3.markers,
    *MISTRAL.markers,
    *'{}[]",;\\ \n<fé',
    "<tool",
]


@seeded
@given(layout=st.sampled_from([HERMES, LLAMA3, MISTRAL, FORCED]), pieces=cut_text(CALL_FRAGMENTS))
def test_calls_do_not_depend_on_cuts_and_no_text_is_lost(layout, pieces):
    text = "".join(pieces)
    content, calls = read_calls(layout, pieces)
    assert (content, calls) == read_calls(layout, [text])
    assert calls or content == text


@pytest.mark.parametrize(
    ("inside", "text", "expected"),
    [
        (False, "<think>\nHm.\n\nSo.\n</think>\n\nYes. ", ("Hm.\n\nSo.", "Yes. ")),
        (True, "Hm.</think>Yes </think>", ("Hm.", "Yes </think>")),
        (True, "<think>Hm.</thi", ("Hm.</thi", "")),
        (False, " Plain <think>x</think>", ("", " Plain <think>x</think>")),
        (False, "<thin", ("", "<thin")),
    ],
)
def test_reasoning(inside, text, expected):
    assert read_reasoning(inside, [text]) == read_reasoning(inside, list(text)) == expected


@seeded
@given(inside=st.booleans(), pieces=cut_text(["<think>", "</think>", "</th", "<", " ", "\n", "a"]))
def test_reasoning_does_not_depend_on_cuts(inside, pieces):
    assert read_reasoning(inside, pieces) == read_reasoning(inside, ["".join(pieces)])


@pytest.mark.parametrize(
    ("prompt", "prefill", "state"),
    [
        ("assistant<think>\n", "", "open"),
        ("user <think> assistant", "", "undecided"),
        ("assistant<think></think>\n", "", "closed"),
        ("assistant", "<think>So", "open"),
        ("assistant<think>", "So", "open"),
        ("assistant<think>", "So</think>Yes", "closed"),
        ("assistant", "Yes", "closed"),
    ],
)
def test_the_prompt_decides_where_reasoning_starts(prompt, prefill, state):
    assert HERMES.reasoning_state(prompt, prefill) == state

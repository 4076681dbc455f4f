"""Which events of a stream are timed as tokens, for each way in which servers write them."""

import json

import pytest

from pdserve.bench.load.arrivals import Arrivals
from pdserve.bench.load.protocol import BadReply
from pdserve.bench.load.stream import StreamedReply
from pdserve.bench.results.format import Record, Slo
from pdserve.bench.results.summary import summarise
from pdserve.common.request import SILENT_TOKEN

AT_ONCE = 1.001  # the request is sent at 1, and its headers come then


def text(words, finish=None):
    return {"choices": [{"text": words, "finish_reason": finish}]}


def chat(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


def counted(event, tokens):
    return usage(tokens) | event


def generated(tokens, finish=None):
    return {"text": "", "meta_info": {"completion_tokens": tokens, "finish_reason": finish}}


def response(name, **fields):
    return {"type": f"response.{name}", **fields}


def response_end(tokens):
    return response("completed", response={"status": "completed", "usage": {"output_tokens": tokens}})


def message_start(tokens):
    return {"type": "message_start", "message": {"usage": {"input_tokens": 4, "output_tokens": tokens}}}


def block(**delta):
    return {"type": "content_block_delta", "delta": delta}


def message_end(tokens):
    return {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": tokens}}


ROLE = chat(role="assistant", content="")


def record_of(events, wanted=3, answered=AT_ONCE):
    reply, record = StreamedReply(Arrivals(1.0, answered, 0.001)), Record(0, 0, 1.0, 10, wanted)
    for now, event in events:
        data = event if event == SILENT_TOKEN else f": ping\r\ndata: {json.dumps(event)}\r\n\r\n".encode()
        for byte in data:
            reply.feed(bytes([byte]), now)
    reply.close(9.0)
    reply.fill(record, 9.0)
    return record


def read(events, wanted=3):
    record = record_of(events, wanted)
    return record.output_tokens, record.ttft_ms, record.second_token_ms, record.tpot_ms, record.max_gap_ms


# In each of these, the tokens come at 2, 3 and 6.
STREAMS = {
    "plain": [(2, text("a")), (3, text("b")), (6, text("c", "length"))],
    "finish apart": [(2, text("a")), (3, text("b")), (6, text("c")), (7, text("", "length")), (8, usage(3))],
    "blank first": [(1.5, text("")), (2, text("a")), (3, text("b")), (6, text("c", "length")), (8, usage(3))],
    "no tokenizer": [(2, text("")), (3, text("")), (6, text("", "length")), (8, usage(3))],
    "no tokenizer or usage": [(2, text("")), (3, text("")), (6, text("", "length"))],
    "half a character": [
        (2, text("")),
        (3, text("é")),
        (6, text("c")),
        (7, text("", "length")),
        (8, usage(3)),
    ],
    "half a character, no usage": [(2, text("")), (3, text("é")), (6, text("c", "length"))],
    "a blank and half a character": [
        (1.5, text("")),
        (2, text("")),
        (3, text("é")),
        (6, text("c", "length")),
    ],
    "end of sequence": [
        (AT_ONCE, ROLE),
        (2, chat(content="a")),
        (3, chat(content="b")),
        (6, chat("stop")),
        (8, usage(3)),
    ],
    "end of sequence, role late": [
        (1.5, ROLE),
        (2, chat(content="a")),
        (3, chat(content="b")),
        (6, chat("stop")),
        (8, usage(3)),
    ],
    "role at once": [
        (AT_ONCE, ROLE),
        (2, chat(reasoning_content="a")),
        (3, chat(content="b")),
        (6, chat(content="c")),
        (7, chat("stop")),
    ],
    "role late": [
        (1.5, ROLE),
        (2, chat(content="a")),
        (3, chat(content="b")),
        (6, chat("length", content="c")),
    ],
    "<think> in the role": [
        (2, ROLE),
        (3, chat(reasoning="a")),
        (6, chat(reasoning="b")),
        (7, chat("length")),
        (8, usage(3)),
    ],
    "<think>, no usage": [(2, ROLE), (3, chat(reasoning_content="a")), (6, chat("stop", content="b"))],
    "role every time": [(2, ROLE), (3, ROLE), (6, chat("length", role="assistant", content="c"))],
    "a call": [
        (2, ROLE),
        (3, chat(tool_calls=[{}])),
        (6, chat("tool_calls", tool_calls=[{}])),
        (8, usage(3)),
    ],
    "parts": [(2, chat(content=[{"text": "a"}])), (3, chat(refusal="b")), (6, chat("length", content="c"))],
    "running count": [
        (1.5, counted(ROLE, 0)),
        (2, counted(chat(), 1)),
        (3, counted(chat(), 2)),
        (4, counted(chat(), 2)),
        (6, counted(chat("stop"), 3)),
    ],
    "usage in the finish": [
        (2, text("a")),
        (3, text("b")),
        (6, text("c")),
        (7, counted(text("", "stop"), 3)),
    ],
    "usage after it": [(2, text("a")), (3, text("b")), (6, text("c", "stop")), (7, counted(text(""), 3))],
    "generate": [
        (2, generated(1)),
        (3, generated(2)),
        (6, generated(3)),
        (7, generated(3, {"type": "length"})),
    ],
    "responses": [
        (AT_ONCE, response("in_progress")),
        (2, response("output_item.added")),
        (3, response("reasoning_text.delta", delta="a")),
        (6, response("output_text.delta", delta="b")),
        (7, response("output_text.done", text="b")),
        (8, response_end(3)),
    ],
    "responses, silent tokens": [
        (AT_ONCE, response("in_progress")),
        (2, SILENT_TOKEN),
        (3, response("output_text.delta", delta="a")),
        (6, SILENT_TOKEN),
        (8, response_end(3)),
    ],
    "messages": [
        (AT_ONCE, message_start(0)),
        (2, block(thinking="a")),
        (2.5, block(signature="s")),
        (3, block(text="b")),
        (4, {"type": "ping"}),
        (6, block(partial_json="{")),
        (8, message_end(3)),
    ],
    "messages, <think>": [
        (2, message_start(1)),
        (3, block(thinking="a")),
        (6, block(text="b")),
        (8, message_end(3)),
    ],
}


@pytest.mark.parametrize("name", STREAMS)
def test_only_events_with_tokens_are_timed(name):
    assert read(STREAMS[name]) == (3, 1000, 1000, 2000, 3000)


@pytest.mark.parametrize("answered", [AT_ONCE, 1.025])  # some servers hold the headers back too
@pytest.mark.parametrize("hidden", [1, 5])
def test_a_stall_after_a_hidden_first_token_is_a_gap(answered, hidden):
    rest = [chat(reasoning_content="a"), chat("length", content="b"), usage(2 + hidden)]
    record = record_of([(1.025, ROLE), *((3.025, event) for event in rest)], 2 + hidden, answered)
    assert (record.ttft_ms, record.max_gap_ms) == (25, 2000)
    assert summarise([record], Slo(itl_ms=100)).attainment == 0


@pytest.mark.parametrize("opening", [[], [(AT_ONCE, ROLE)], [(1.5, ROLE)], [(1.9995, ROLE)]])
def test_several_tokens_in_an_event_share_its_time(opening):
    events = [*opening, (2, chat(content="a")), (6, chat("length", content="b c d e")), (7, usage(5))]
    assert read(events, 5) == (5, 1000, 4000, 1000, 4000)


def test_a_role_sent_at_once_is_never_the_first_token():
    events = [(AT_ONCE, ROLE), (2, chat(reasoning="a")), (6, chat("length", reasoning="b c")), (7, usage(3))]
    assert read(events)[1] == 1000


def test_heartbeats_do_not_hide_a_stall():
    heartbeats = [(2 + n / 10, text("")) for n in range(1, 40)]
    assert read([(2, text("a")), *heartbeats, (6, text("b c", "length")), (7, usage(3))])[4] == 4000


@pytest.mark.parametrize("count", [10, 100])  # fewer tokens than heartbeats, and more
def test_heartbeats_hide_no_stall_when_events_bring_several_tokens(count):
    heartbeats = [(2 + n / 10, text("")) for n in range(1, 40)]
    rest = [(6, text("b c d")), (6.1, text("e f g", "length")), (7, usage(count))]
    assert read([(2, text("a")), *heartbeats, *rest], count)[4] == 4000
    assert read([*heartbeats, *rest], count)[1] == 5000


@pytest.mark.parametrize(
    "events",
    [
        [],
        [(2, text("a"))],
        [(2, text("a")), (3, {"error": {"message": "no"}})],
        [(2, generated(1, {"type": "abort", "message": "no"}))],
        [(2, {"choices": 5})],
        [(2, response("output_text.delta", delta="a"))],
        [(2, response("failed", response={"status": "failed", "error": {"message": "no"}}))],
        [(2, response("incomplete", response={"status": "cancelled"}))],
        [(2, block(text="a")), (3, {"type": "error", "message": "no"}), (4, message_end(1))],
    ],
)
def test_a_broken_stream_is_not_a_success(events):
    with pytest.raises(BadReply):
        read(events)

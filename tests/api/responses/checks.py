"""Checks replies of /v1/responses against the `openai` package's types and the order of its events."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)
STEPS = {
    "message": "content_part.added output_text.delta output_text.done content_part.done",
    "reasoning": "content_part.added reasoning_text.delta reasoning_text.done content_part.done",
    "function_call": "function_call_arguments.delta function_call_arguments.done",
    "custom_tool_call": "custom_tool_call_input.delta custom_tool_call_input.done",
}


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def summary(response):
    return [(item["type"], text_of(item), item["status"]) for item in response["output"]]


def valid(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    return response


def read_stream(text):
    """The final response, once every event has been checked."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        EVENT.validate_json(data.removeprefix("data: "), strict=True)
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *steps, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["status"], created["response"]["output"]) == ("in_progress", [])
    response = last["response"]
    assert last["type"] == f"response.{response['status']}".replace("cancelled", "incomplete")
    indexes = [event["output_index"] for event in steps]
    assert indexes == sorted(indexes) and set(indexes) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        added, *inner, done = [event for event in steps if event["output_index"] == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        names = list(dict.fromkeys(event["type"].removeprefix("response.") for event in inner))
        assert names == [name for name in STEPS[item["type"]].split() if text_of(item) or "delta" not in name]
        assert "".join(event.get("delta", "") for event in inner) == text_of(item)
    return response

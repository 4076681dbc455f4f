"""Builds a response's output items from a sample's events, and the stream events that describe each step.

A reply that is not streamed is built by the same code, so the two cannot disagree.
"""

from typing import Any

import msgspec

from pdserve.api.output.events import ArgumentsDelta, CallStart, Piece, ReasoningDelta, TextDelta
from pdserve.api.protocols.responses.items import item_id
from pdserve.api.protocols.responses.tools import OfferedTools, custom_input
from pdserve.api.reply import named_event

# For each type of item: the name of its delta and done events, and the field that has its text.
_STREAMS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_encode = msgspec.json.Encoder().encode


class OutputItems:
    """Each method returns the events to send. At most one item is open: the last."""

    def __init__(self, response_id: str, first_position: int, tools: OfferedTools, streamed: bool) -> None:
        self.items: list[dict[str, Any]] = []
        self.logprobs: list[dict[str, Any]] = []  # of the open message
        self._response_id = response_id
        self._first_position = first_position
        self._tools = tools
        self._streamed = streamed
        self._sequence = -1
        self._open: str | None = None  # the open item's type
        self._continued_by: type | None = None  # the class of the deltas that add to it
        self._texts: list[str] = []
        self._where: dict[str, Any] = {}  # the fields by which events name it
        self._frame = b""  # its delta event, which needs only a sequence number and the text

    def event(self, name: str, /, **fields: object) -> bytes:
        if not self._streamed:
            return b""
        self._sequence += 1
        name = f"response.{name}"
        return named_event(name, {"type": name, "sequence_number": self._sequence, **fields})

    def add(self, piece: Piece, logprobs: list[dict[str, Any]] | None = None) -> bytes:
        if isinstance(piece, CallStart):
            kind = "custom_tool_call" if piece.name in self._tools.custom else "function_call"
            return self._start(kind, ArgumentsDelta, call_id=piece.id, name=piece.name)
        start = b"" if type(piece) is self._continued_by else self._start_text(type(piece))
        if logprobs:
            self._texts.append(piece.text)
            return start + self.event("output_text.delta", **self._where, delta=piece.text, logprobs=logprobs)
        return start + self._delta(piece.text)

    def add_text(self, text: str) -> bytes:
        """`add` for a reply that has nothing but text. This is the hot path."""
        return self._delta(text) if self._open else self._start_text(TextDelta) + self._delta(text)

    def end(self, is_complete: bool, calls_are_complete: bool) -> bytes:
        """An empty reply gets an empty message, since agents wait for one."""
        start = b"" if self.items else self._start_text(TextDelta)
        if self._continued_by is ArgumentsDelta:
            is_complete = calls_are_complete
        return start + self.close("completed" if is_complete else "incomplete")

    def close(self, status: str) -> bytes:
        if (kind := self._open) is None:
            return b""
        item, (name, key), text, events = self.items[-1], _STREAMS[kind], "".join(self._texts), b""
        if not self._frame:  # the input is inside JSON, so it is known only now
            text = custom_input(text)
            events += self.event(f"{name}.delta", **self._where, delta=text) if text else b""
        if key == "text":
            part = self._part(kind, text)
            item["content"] = [part]
            extra = {"logprobs": self.logprobs} if kind == "message" else {}
            events += self.event(f"{name}.done", **self._where, text=text, **extra)
            events += self.event("content_part.done", **self._where, part=part)
        else:
            item[key] = text
            named = {"name": item["name"]} if kind == "function_call" else {}
            events += self.event(f"{name}.done", **self._where, **named, **{key: text})
        item["status"] = status
        self._open = self._continued_by = None
        return events + self.event("output_item.done", output_index=len(self.items) - 1, item=item)

    def _delta(self, text: str) -> bytes:
        self._texts.append(text)
        if not self._frame:
            return b""
        self._sequence += 1
        return self._frame % (self._sequence, _encode(text))

    def _start_text(self, delta: type) -> bytes:
        if delta is ReasoningDelta:
            return self._start("reasoning", delta, summary=[])
        if self._tools.answer_tool:
            call_id = self._response_id[-9:]  # nine letters and digits, as in any other call
            return self._start("custom_tool_call", delta, call_id=call_id, name=self._tools.answer_tool)
        return self._start("message", delta, role="assistant")

    def _start(self, kind: str, continued_by: type, **fields: object) -> bytes:
        events, index, (name, key) = self.close("completed"), len(self.items), _STREAMS[kind]
        own_id = item_id(kind, self._response_id, self._first_position + index)
        empty: dict[str, Any] = {"content": []} if key == "text" else {key: ""}
        self.items.append({"id": own_id, "type": kind, "status": "in_progress", **fields, **empty})
        self._open, self._continued_by, self._texts, self.logprobs = kind, continued_by, [], []
        self._where = {"item_id": own_id, "output_index": index}
        events += self.event("output_item.added", output_index=index, item=self.items[-1])
        if key == "text":
            self._where["content_index"] = 0
            events += self.event("content_part.added", **self._where, part=self._part(kind, ""))
        name = f"response.{name}.delta"
        extra: dict[str, Any] = {"logprobs": []} if kind == "message" else {}
        slots = {"sequence_number": msgspec.Raw(b"%d"), "delta": msgspec.Raw(b"%b")}
        self._frame = named_event(name, {"type": name, **self._where, **extra, **slots})
        if kind == "custom_tool_call" and continued_by is ArgumentsDelta:
            self._frame = b""
        return events

    def _part(self, kind: str, text: str) -> dict[str, Any]:
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

"""Gemma 4: <|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>, and reasoning in a channel."""

from typing import Any

from pdserve.api.formats.base import ModelClues, TemplateMessage
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.gemma_arguments import CALL_CLOSE, QUOTE, GemmaArguments
from pdserve.api.formats.calls.syntax import CallLayout


class GemmaFormat(LayoutFormat):
    names = reasoning_names = ("gemma4",)
    think_open, think_close = "<|channel>thought\n", "<channel|>"
    markers = ("<|tool_call>", CALL_CLOSE, QUOTE, "<|channel>")
    stop_markers = ("<|tool_response>", "<turn|>")

    def recognises(self, model: ModelClues) -> bool:
        return self.markers[0] in model.template

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        return [_text_as_reasoning(message) for message in super().history(messages, tools, model)]


def _text_as_reasoning(message: TemplateMessage) -> TemplateMessage:
    """The template puts text that came with calls after their results, and ends the model's turn there."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return {**message, "content": "", "reasoning": reasoning, "reasoning_content": reasoning}


FORMATS = [GemmaFormat(CallLayout("<|tool_call>call:", "", GemmaArguments(), CALL_CLOSE))]

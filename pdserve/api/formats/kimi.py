"""Kimi-K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}<|tool_call_end|>."""

from itertools import count
from typing import Any

from pdserve.api.formats.base import ModelClues, TemplateMessage
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.syntax import CallLayout

LAYOUT = CallLayout(
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    name_pattern=r"(?:functions\.)?(.*?)(?::[0-9]+)?",
    numbered=True,
    name_close="<|tool_call_argument_begin|>",
    arguments=JsonArguments(),
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
)


class KimiFormat(LayoutFormat):
    names = reasoning_names = ("kimi_k2",)
    markers = (
        LAYOUT.section_open,
        LAYOUT.call_open,
        LAYOUT.name_close,
        LAYOUT.call_close,
        LAYOUT.section_close,
    )
    thinking_switches = ("thinking",)

    def recognises(self, model: ModelClues) -> bool:
        return LAYOUT.section_open in model.template

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        """The template shows a call's id and not its name, so each id becomes functions.NAME:NUMBER."""
        numbers, renamed = count(), []
        unanswered: list[tuple[str | None, str]] = []
        for message in messages:
            changes: dict[str, Any] = {}
            if calls := message.get("tool_calls"):
                ids = [f"functions.{call['function']['name']}:{next(numbers)}" for call in calls]
                unanswered = [(call.get("id"), new) for call, new in zip(calls, ids, strict=True)]
                changes["tool_calls"] = [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]
            elif message["role"] == "tool" and unanswered:
                answered = next(
                    (ids for ids in unanswered if ids[0] == message.get("tool_call_id")), unanswered[0]
                )
                unanswered.remove(answered)
                changes["tool_call_id"] = answered[1]
            renamed.append({**message, **changes})
        return super().history(renamed, tools, model)


FORMATS = [KimiFormat(LAYOUT)]

"""Kimi-K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}<|tool_call_end|>."""

from itertools import groupby
from math import inf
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
        """The template shows a call's id and not its name, so each id becomes functions.NAME:NUMBER.

        Some of its versions number the results as they come, so those are put in the order of their calls.
        """
        renamed = []
        order: dict[str | None, int] = {}  # of all calls, by their new ids
        unanswered: list[tuple[str | None, str]] = []
        for message in messages:
            changes: dict[str, Any] = {}
            if calls := message.get("tool_calls"):
                ids = [
                    f"functions.{call['function']['name']}:{n}" for n, call in enumerate(calls, len(order))
                ]
                order.update({new: n for n, new in enumerate(ids, len(order))})
                unanswered = [(call.get("id"), new) for call, new in zip(calls, ids, strict=True)]
                changes["tool_calls"] = [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]
            elif message["role"] == "tool" and unanswered:
                answered = next(
                    (ids for ids in unanswered if ids[0] == message.get("tool_call_id")), unanswered[0]
                )
                unanswered.remove(answered)
                changes["tool_call_id"] = answered[1]
            renamed.append({**message, **changes})
        ordered = [
            message
            for is_result, group in groupby(renamed, lambda message: message["role"] == "tool")
            for message in (
                sorted(group, key=lambda m: order.get(m.get("tool_call_id"), inf)) if is_result else group
            )
        ]
        return super().history(ordered, tools, model)


FORMATS = [KimiFormat(LAYOUT)]

"""The format of a family whose calls a `CallLayout` describes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pdserve.api.formats.base import ModelClues, ModelFormat, ReplyRules, TemplateMessage
from pdserve.api.formats.calls.parser import LayoutParser
from pdserve.api.formats.calls.rules import CallRules, without
from pdserve.api.formats.calls.schemas import MALFORMED, ToolSchema, malformed
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.wrapping import KEY, wrapper_of
from pdserve.api.output.events import CallParser
from pdserve.api.prompting.lark import LarkBuilder
from pdserve.api.schemas.requests import Function


class LayoutFormat(ModelFormat):
    thinking_switches: tuple[str, ...] = ()  # what templates call `enable_thinking` besides

    def __init__(self, layout: CallLayout) -> None:
        self.layout = layout
        self.call_openers = layout.openers
        self.translates_schemas = not layout.has_json_arguments

    def template_variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        switches = {} if thinking is None else dict.fromkeys(self.thinking_switches, thinking)
        return {**super().template_variables(thinking, effort), **switches}

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        """A template that would drop them gets the tools, earlier calls and their results as text."""
        if not self.layout.has_json_arguments:
            wrapped = set()
            for shown in (tool["function"] for tool in tools):
                if wrapper := wrapper_of(Function(**shown), self.layout):
                    shown["parameters"] = wrapper.parameters
                    wrapped.add(wrapper.name)
            messages = [_with_object_arguments(message, wrapped) for message in messages]
        if model.knows_tools:
            return messages
        knows_results = re.search("""['"]tool['"]""", model.template)
        messages = [self.calls_as_text(m) if knows_results else self._as_text(m) for m in messages]
        if not tools:
            return messages
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.layout.write([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        guide = f"You can call these functions:\n{listing}\nTo call one, write {example}"
        if messages[0]["role"] == "system":
            return [{**messages[0], "content": f"{messages[0]['content']}\n\n{guide}"}, *messages[1:]]
        return [{"role": "system", "content": guide}, *messages]

    def calls_as_text(self, message: TemplateMessage) -> TemplateMessage:
        if "tool_calls" not in message:
            return message
        calls = self.layout.write([call["function"] for call in message["tool_calls"]])
        return {"role": "assistant", "content": message["content"] + calls}

    def _as_text(self, message: TemplateMessage) -> TemplateMessage:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        return self.calls_as_text(message)

    def call_parser(self, functions: Sequence[Function]) -> CallParser:
        return LayoutParser(self.layout, functions)

    def arguments_rule(self, write: CallRules, function: Function, rules: ReplyRules) -> str:
        schema = rules.schema_of(wrapper_of(function, self.layout) or function)
        try:
            return self.layout.arguments.rule(write, ToolSchema(schema))
        except MALFORMED as error:
            raise malformed(function.name, error) from None

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        layout, write = self.layout, CallRules(lark)

        def call(function: Function) -> str:
            name = write.literal(function.name)
            if layout.numbered:
                name = f'{write.literal("functions.")} {name} ":" /[0-9]{{1,6}}/'
            return f"{name} {write.literal(layout.name_close)} {self.arguments_rule(write, function, rules)}"

        calls = (
            f"{write.either(map(call, rules.functions))} {write.literal(layout.fence + layout.call_close)}"
        )
        # After text, the caller repeats a section, and a separator would compete with that text.
        if rules.parallel and not (opened and (layout.section_per_call or not layout.section_open)):
            calls += f" ({write.literal(layout.between + layout.call_open)} {calls})*"
        start, end = layout.section_open + layout.call_open, write.literal(layout.section_close)
        if opened:
            return f"{write.literal(start.removeprefix(layout.openers[0]))} {calls} {end}"
        return f'"\\n"{{0,2}} {write.literal(start)} {calls} {end} "\\n"?'

    def text_or_calls_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str:
        """The text has none of the openers, since the parser would find an unchecked call there."""
        write, text = CallRules(lark), without(*self.layout.openers)
        calls = (
            f"{write.text_until(text, self.layout.openers[0])} {self.calls_rule(lark, rules, opened=True)}"
        )
        return f"({calls}){'*' if rules.parallel else '?'} {write.lexeme(text)}?"


def _with_object_arguments(message: TemplateMessage, wrapped: set[str]) -> TemplateMessage:
    """Templates that write arguments by name fail on any other value."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        if function["name"] in wrapped or not isinstance(function["arguments"], dict):
            call = {**call, "function": {**function, "arguments": {KEY: function["arguments"]}}}
        calls.append(call)
    return {**message, "tool_calls": calls} if calls else message

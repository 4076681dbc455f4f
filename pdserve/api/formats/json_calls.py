"""What the families that write a call as one JSON object have in common."""

import json
from collections.abc import Sequence
from typing import Any

from pdserve.api.formats.base import ModelClues, ModelFormat, ReplyRules, TemplateMessage
from pdserve.api.formats.calls.json_parser import CallSyntax, JsonCallParser
from pdserve.api.output.events import CallParser
from pdserve.api.prompting.lark import LarkBuilder
from pdserve.api.schemas.requests import Function


class JsonFormat(ModelFormat):
    arguments_key = "arguments"

    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        self.markers = syntax.markers
        self.call_openers = (syntax.opener,) if syntax.opener else ()

    def call_parser(self, functions: Sequence[Function]) -> CallParser:
        return JsonCallParser(self.syntax, functions)

    def object_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str:
        """One call's JSON object."""
        calls = []
        for function in rules.functions:
            # In JSON's own lexemes: a longer one would shadow an answer in JSON that starts the same way.
            name = json.dumps(function.name, ensure_ascii=False)
            header = ("{", '"name"', ": ", name, ", ", f'"{self.arguments_key}"', ": ")
            calls.append(f'{" ".join(map(lark.literal, header))} {lark.json(rules.schema_of(function))} "}}"')
        return lark.rule(" | ".join(calls))

    def list_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str:
        """A JSON list of calls."""
        call = self.object_rule(lark, rules)
        return f'"[" {call} (", " {call})* "]"' if rules.parallel else f'"[" {call} "]"'

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        """A template that would drop them gets the tools, earlier calls and their results as text."""
        if model.knows_tools:
            return messages
        inlined = [self._inline(message) for message in messages]
        if not tools:
            return inlined
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._written({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
        guide = f"You can call these functions:\n{listing}\nTo call one, write {example}"
        if inlined[0]["role"] == "system":
            return [{**inlined[0], "content": f"{inlined[0]['content']}\n\n{guide}"}, *inlined[1:]]
        return [{"role": "system", "content": guide}, *inlined]

    def _written(self, call: object) -> str:
        return self.syntax.opener + json.dumps(call, ensure_ascii=False) + self.syntax.closer

    def _inline(self, message: TemplateMessage) -> TemplateMessage:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        calls = "".join(self._written(call["function"]) for call in message.get("tool_calls", ()))
        return {"role": message["role"], "content": message["content"] + calls} if calls else message


class UnknownFormat(JsonFormat):
    """For a model whose own format is not known. Its calls can only be forced, as a JSON list."""

    def recognises(self, model: ModelClues) -> bool:
        return False

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        return self.list_rule(lark, rules)


UNKNOWN = UnknownFormat(CallSyntax("", may_omit_opener=True))

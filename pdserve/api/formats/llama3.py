"""Llama 3: {"name": "f", "parameters": {...}}; {...}, at the start of the reply or after <|python_tag|>."""

from typing import Any

from pdserve.api.formats.base import ModelClues, ReplyRules, TemplateMessage, one_call_per_message
from pdserve.api.formats.calls.json_parser import CallSyntax
from pdserve.api.formats.json_calls import JsonFormat
from pdserve.api.prompting.lark import LarkBuilder


class Llama3Format(JsonFormat):
    names = ("llama3", "llama3_json")
    priority = -3
    arguments_key = "parameters"

    def recognises(self, model: ModelClues) -> bool:
        return model.knows_tools and (self.syntax.opener in model.template or "ipython" in model.template)

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        return super().history(one_call_per_message(messages), tools, model)

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        call = self.object_rule(lark, rules)
        calls = f'{call} ("; " {call})*' if rules.parallel else call
        return calls if opened else f"{lark.literal(self.syntax.opener)}? {calls}"

    def text_or_calls_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str:
        """A reply that starts as JSON has to be a call."""
        return rf"({self.calls_rule(lark, rules)}) | /\s*[^\s{{\[]/ {super().text_or_calls_rule(lark, rules)}"


LLAMA3 = Llama3Format(CallSyntax("<|python_tag|>", may_omit_opener=True))
FORMATS = [LLAMA3]

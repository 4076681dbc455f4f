"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...], or [TOOL_CALLS]f[ARGS]{...}."""

from pdserve.api.formats.base import ModelClues, ReplyRules
from pdserve.api.formats.json_calls import JsonFormat
from pdserve.api.output.tool_calls import CallSyntax
from pdserve.api.prompting.lark import SPACE, LarkBuilder


class MistralFormat(JsonFormat):
    names = ("mistral",)
    priority = -2

    def recognises(self, model: ModelClues) -> bool:
        return model.knows_tools and self.syntax.opener in model.template

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        calls = f"{SPACE}? {self.list_rule(lark, rules)}"
        return calls if opened else f"{lark.literal(self.syntax.opener)} {calls}"


MISTRAL = MistralFormat(CallSyntax("[TOOL_CALLS]", name_separator="[ARGS]"))
FORMATS = [MISTRAL]

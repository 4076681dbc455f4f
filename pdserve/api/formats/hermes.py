"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": "f", "arguments": {...}}</tool_call>."""

from pdserve.api.formats.base import ModelClues, ReplyRules
from pdserve.api.formats.calls.json_parser import CallSyntax
from pdserve.api.formats.json_calls import JsonFormat
from pdserve.api.prompting.lark import SPACE, LarkBuilder


class HermesFormat(JsonFormat):
    names = ("hermes", "qwen", "qwen25")
    reasoning_names = ("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1")
    priority = -1  # other families use the same tags around other contents

    def recognises(self, model: ModelClues) -> bool:
        return self.syntax.opener in model.template and "<function=" not in model.template

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        opener, closer = lark.literal(self.syntax.opener), lark.literal(self.syntax.closer)
        body = lark.rule(f"{SPACE}? {self.object_rule(lark, rules)} {SPACE}? {closer}")
        if opened:
            return body
        return f"{opener} {body} ({SPACE}? {opener} {body})*" if rules.parallel else f"{opener} {body}"


HERMES = HermesFormat(CallSyntax("<tool_call>", "</tool_call>"))
FORMATS = [HERMES]

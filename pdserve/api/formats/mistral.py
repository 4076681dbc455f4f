"""Mistral. Older models write [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...], and current ones
[TOOL_CALLS]f[ARGS]{...}.
"""

from typing import Any

from pdserve.api.formats.base import ModelClues, ReplyRules, TemplateMessage
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.json_calls import JsonFormat
from pdserve.api.output.tool_calls import CallSyntax
from pdserve.api.prompting.lark import SPACE, LarkBuilder

CALLS, ARGS, CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
THINK, THINK_END = "[THINK]", "[/THINK]"


class MistralFormat(JsonFormat):
    names = reasoning_names = ("mistral",)
    priority = -2
    think_open, think_close = THINK, THINK_END

    def recognises(self, model: ModelClues) -> bool:
        return model.knows_tools and CALLS in model.template and ARGS not in model.template

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        return super().history(_accepted(messages, model), tools, model)

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        calls = f"{SPACE}? {self.list_rule(lark, rules)}"
        return calls if opened else f"{lark.literal(CALLS)} {calls}"


class CurrentMistralFormat(LayoutFormat):
    names = reasoning_names = ("mistral",)
    priority = -2
    think_open, think_close = THINK, THINK_END
    markers = (CALLS, ARGS, CALL_ID)

    def recognises(self, model: ModelClues) -> bool:
        return CALLS in model.template and ARGS in model.template

    def reasons(self, model: ModelClues) -> bool:
        return super().reasons(model) or model.has_token(THINK)  # a system prompt may ask for reasoning

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        return super().history(_accepted(messages, model), tools, model)


def _accepted(messages: list[TemplateMessage], model: ModelClues) -> list[TemplateMessage]:
    """The templates have no field for reasoning, and refuse an empty reply or an unanswered question."""
    accepted: list[TemplateMessage] = []
    for message in messages:
        if message["role"] == "assistant":
            reasoning = message.get("reasoning_content") if THINK in model.template else None
            content = (f"{THINK}{reasoning}{THINK_END}" if reasoning else "") + message["content"]
            is_empty = not content and "tool_calls" not in message and message is not messages[-1]
            accepted.append({**message, "content": " " if is_empty else content})
            continue
        if (
            message["role"] == "user"
            and accepted
            and (accepted[-1]["role"] == "tool" or "tool_calls" in accepted[-1])
        ):
            accepted += [{"role": "assistant", "content": " "}] if "must alternate" in model.template else []
        accepted.append(message)
    return accepted


MISTRAL = MistralFormat(CallSyntax(CALLS, name_separator=ARGS))
LAYOUT = CallLayout(CALLS, ARGS, JsonArguments(), "", name_pattern=r"(.*?)(?:\[CALL_ID\].*)?")
FORMATS = [MISTRAL, CurrentMistralFormat(LAYOUT)]

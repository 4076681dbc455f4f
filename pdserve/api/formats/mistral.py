"""Mistral. Older models write [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...], and current ones
[TOOL_CALLS]f[ARGS]{...}.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pdserve.api.formats.base import ModelClues, ReplyRules, TemplateMessage
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.json_parser import CallSyntax
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.json_calls import JsonFormat
from pdserve.api.output.events import CallParser, Piece, TextDelta
from pdserve.api.prompting.lark import SPACE, LarkBuilder
from pdserve.api.schemas.requests import Function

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

    def call_parser(self, functions: Sequence[Function]) -> CallParser:
        return _EitherForm(super().call_parser(functions), functions)

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        return super().history(_accepted(messages, model), tools, model)


class _EitherForm:
    """Current models also write the older form, so that is looked for in the text between their calls."""

    def __init__(self, current: CallParser, functions: Sequence[Function]) -> None:
        self._current, self._functions = current, functions
        self._older: CallParser | None = None

    def feed(self, text: str, last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        for piece in self._current.feed(text, last):
            if type(piece) is TextDelta:
                self._older = self._older or MISTRAL.call_parser(self._functions)
                pieces += self._older.feed(piece.text, False)
            else:
                pieces += [*self._end_older(), piece]
        return pieces + self._end_older() if last else pieces

    def _end_older(self) -> list[Piece]:
        older, self._older = self._older, None
        return older.feed("", True) if older else []


def _alternating(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Agents send several messages of one role in a row, which are joined."""
    joined: list[TemplateMessage] = []
    for _, group in groupby(
        messages, lambda m: id(m) if m["role"] == "tool" or "tool_calls" in m else m["role"]
    ):
        run = list(group)
        joined.append({**run[-1], "content": "\n\n".join(m["content"] for m in run if m["content"])})
    return joined


def _accepted(messages: list[TemplateMessage], model: ModelClues) -> list[TemplateMessage]:
    """The templates have no field for reasoning, and refuse an empty reply or an unanswered question."""
    accepted: list[TemplateMessage] = []
    messages = _alternating(messages) if "must alternate" in model.template else messages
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

"""gpt-oss. A reply is a series of messages, whose headers say which are reasoning, text or calls.

<|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>text
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
"""

import json
import re
from typing import Any

from pdserve.api.formats.base import (
    ModelClues,
    ReasoningState,
    ReplyRules,
    TemplateMessage,
    one_call_per_message,
)
from pdserve.api.formats.calls.cursor import Cursor, Reader
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.rules import CallRules, without
from pdserve.api.formats.calls.schemas import ToolSchema
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.output.events import ReasoningSplitter
from pdserve.api.prompting.lark import LarkBuilder

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
BOUNDARIES = (START, CHANNEL, END, CALL, RETURN)
LAYOUT = CallLayout(
    call_open=f"{CHANNEL}commentary to=functions.",
    name_pattern=r"([^\s<]+).*",
    name_close=MESSAGE,
    arguments=JsonArguments(),
    call_close=CALL,
)
_HEADER_WORDS = ("assistant", CHANNEL, "analysis", "commentary", "final", CONSTRAIN, "json", "code")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_TAGS = re.compile(re.escape(CHANNEL) + "(?=(analysis|final)" + re.escape(MESSAGE) + ")")


class ChannelSplitter:
    """Drops the headers. A call goes into the answer in `LAYOUT`, wherever its header had the recipient."""

    def __init__(self) -> None:
        self.inside = False
        self._cursor = Cursor()
        self._reasoning = self._answer = ""
        self._reader = self._messages()

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        self._cursor.add(text, last)
        next(self._reader, None)
        split, self._reasoning, self._answer = (self._reasoning, self._answer), "", ""
        return split

    def _add(self, text: str) -> None:
        if self.inside:
            self._reasoning += text
        else:
            self._answer += text

    def _messages(self) -> Reader[None]:
        cursor, kinds_seen = self._cursor, set[bool]()
        while (yield from cursor.peek()):
            channel, recipient = yield from self._header()
            self.inside = channel == "analysis" and not recipient
            if recipient:
                self._add(f"{LAYOUT.call_open}{recipient.removeprefix('functions.')}{MESSAGE}")
                if (yield from cursor.sees("{")):  # its strings may have boundaries in them
                    yield from LAYOUT.arguments.read(cursor, ToolSchema({}), BOUNDARIES, self._add)
            elif (yield from cursor.peek()) and not (yield from cursor.sees(*BOUNDARIES)):
                self._add("\n" if self.inside in kinds_seen else "")
                kinds_seen.add(self.inside)
            boundary = yield from cursor.until(BOUNDARIES, self._add)
            if recipient and boundary:
                self._add(CALL)
            self.inside = False
            if boundary not in (START, CHANNEL):
                cursor.position += len(boundary)

    def _header(self) -> Reader[tuple[str, str]]:
        """The channel and the recipient. It stops at what cannot be part of a header, so no text is lost."""
        cursor, channel, recipient = self._cursor, "", ""
        has_header = (yield from cursor.accept(START)) or (yield from cursor.sees(CHANNEL, "to=functions."))
        while has_header and not (yield from cursor.accept(MESSAGE)):
            start = cursor.position
            if (yield from cursor.accept("to=")):
                if not (recipient := (yield from cursor.name_before(" ", "\n", "<", "{")) or ""):
                    cursor.position = start
                    break
                continue
            for word in _HEADER_WORDS:
                if (yield from cursor.accept(word)):
                    channel = word if word in ("analysis", "commentary", "final") else channel
                    break
            else:
                break
        return channel, recipient


class HarmonyFormat(LayoutFormat):
    names = ("gpt-oss", "openai")
    reasoning_names = ("gpt-oss", "openai_gptoss")
    think_open, think_close = f"{CHANNEL}analysis{MESSAGE}", END
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
    stop_markers = (CALL, RETURN)
    always_parsed = True

    def __init__(self) -> None:
        super().__init__(LAYOUT)
        self.call_openers = ()  # a header ends the reasoning, so no call can be left inside it

    def recognises(self, model: ModelClues) -> bool:
        return CHANNEL in model.template and MESSAGE in model.template

    def reasons(self, model: ModelClues) -> bool:
        return True

    def template_variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """The model knows three efforts, and always reasons."""
        effort = effort or ("none" if thinking is False else None)
        return {"reasoning_effort": _EFFORTS.get(effort, effort)} if effort else {}

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        for tool in tools:  # the template fails on a tool without a description
            tool["function"]["description"] = tool["function"].get("description") or ""
            _defaults_as_text(tool["function"].get("parameters", {}).get("properties"))
        return super().history(
            [_for_template(message) for message in one_call_per_message(messages)], tools, model
        )

    def reasoning_state(self, prompt: str, prefill: str) -> ReasoningState:
        """Closed means here that the prompt ends inside the final message, so no header is to come."""
        return "closed" if prefill or prompt.endswith(MESSAGE) else "open"

    def reasoning_splitter(self, state: ReasoningState) -> ReasoningSplitter:
        return ChannelSplitter()

    def thought_rule(self, lark: LarkBuilder, budget: int | None) -> str:
        """Any boundary would end the reasoning for the parser, so it has none but its last."""
        tokens = [str(token) for marker in BOUNDARIES if (token := lark.token(marker)) is not None]
        if budget is None:
            return CallRules(lark).text_until(without(*BOUNDARIES), END)
        if not tokens:
            return super().thought_rule(lark, budget)  # which refuses
        return f"{CallRules(lark).repeated('<[^' + ','.join(tokens) + ']>', 0, budget)} {lark.literal(END)}"

    def reply_rule(self, lark: LarkBuilder, rules: ReplyRules, answer: str | None) -> str:
        write = CallRules(lark)
        if rules.state == "closed":
            return answer or "<[*]>*"
        thought = f"{write.literal(self.think_open)} {self.thought_rule(lark, rules.budget)}"
        return f"({thought} {write.literal(START + 'assistant')})? ({answer})"

    def answer_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str | None:
        """The reply ends at a call, so it has one at most."""
        write = CallRules(lark)
        text = write.lexeme(without(*BOUNDARIES))
        final = lark.embed(rules.output) if rules.output else f"{text}?"
        call = self.calls_rule(lark, rules) if rules.functions else ""
        if rules.state == "closed":
            return call if rules.forced else final
        if rules.forced:
            return call
        if rules.output:
            final = f"({write.literal(f' {CONSTRAIN}json')})? {write.literal(MESSAGE)} {final}"
            return " | ".join(filter(None, [f"{write.literal(CHANNEL + 'final')} {final}", call]))
        preamble = f"{write.literal(f'{CHANNEL}commentary{MESSAGE}')} {write.text_until(text, END)}"
        final = " | ".join(filter(None, [f"{write.literal(f'{CHANNEL}final{MESSAGE}')} {final}", call]))
        return f"({preamble} {write.literal(START + 'assistant')})? ({final})"

    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        """The template writes the recipient before the channel, and the model usually after it."""
        write, options = CallRules(lark), []
        channel = write.literal(f"{CHANNEL}commentary")
        kind = f'(" " {write.literal(CONSTRAIN)}? "json")? {write.literal(MESSAGE)}'
        for function in rules.functions:
            recipient = write.literal(f" to=functions.{function.name}")
            arguments = self.arguments_rule(write, function, rules)
            header = f"{channel} {recipient}"
            if rules.state != "closed":  # after text, only the channel's token can start a header
                header += f" | {recipient} {channel}"
            options.append(f"({header}) {kind} {arguments}")
        return f"{write.either(options)} {write.literal(CALL)}?"


def _defaults_as_text(properties: object) -> None:
    """The template joins the default of an `enum` or a `oneOf` to text, which fails if it is a number."""
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_joined = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_joined and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)


def _for_template(message: TemplateMessage) -> TemplateMessage:
    """The template calls reasoning `thinking`, and refuses it beside a call's text. It refuses headers."""
    if message["role"] != "assistant":
        return message
    text, thinking = _TAGS.sub("", message["content"]), _TAGS.sub("", message.get("reasoning_content", ""))
    if "tool_calls" in message:
        text, thinking = "", "\n\n".join(filter(None, [thinking, text]))
    return {**message, "content": text, **({"thinking": thinking} if thinking else {})}


FORMATS = [HarmonyFormat()]

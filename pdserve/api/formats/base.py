"""What a model family's format decides: how its history is shown, its reply read and its grammars built.

A reply is read in two stages: `reasoning_splitter` separates the reasoning from the answer, and `call_parser`
finds calls in the answer. Neither may depend on how the text is cut into pieces.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pdserve.api.output.events import CallParser, ReasoningSplitter
from pdserve.api.output.reasoning import ReasoningParser
from pdserve.api.prompting.lark import SPACE, TEXT, LarkBuilder, arguments_schema
from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar

TemplateMessage = dict[str, Any]
# Where a prompt leaves off: inside the reasoning, after it, or where the model may start it.
ReasoningState = Literal["open", "closed", "undecided"]


@dataclass(frozen=True)
class ModelClues:
    template: str  # empty if the checkpoint has none
    model_type: str
    architectures: Sequence[str]
    has_token: Callable[[str], bool]

    @property
    def knows_tools(self) -> bool:
        return "tools" in self.template


@dataclass(frozen=True)
class ReplyRules:
    """What one request allows its reply to be."""

    functions: Sequence[Function]  # that may be called
    forced: bool  # the answer is calls and nothing else
    binds_calls: bool  # a grammar must check the calls, even if they are not forced
    parallel: bool
    output: Grammar | None  # of an answer that is not calls
    state: ReasoningState  # "closed" also if the reply is not to reason
    budget: int | None

    def schema_of(self, function: Function) -> dict[str, Any]:
        """What a grammar asks of a call's arguments: all of the schema, or only its type."""
        schema = arguments_schema(function)
        if self.forced or function.strict:
            return schema
        return {"type": "object"} if schema.get("type") == "object" else {}


class ModelFormat(ABC):
    """Subclass it in a file of this folder, and list the instances in that file's `FORMATS`."""

    names: tuple[str, ...] = ()  # for --tool-call-parser
    reasoning_names: tuple[str, ...] = ()  # for --reasoning-parser
    priority = 0  # of the formats that recognise a model, the highest wins
    think_open, think_close = "<think>", "</think>"
    markers: tuple[str, ...] = ()  # that may be tokens: parsers see them, and grammars name them by id
    stop_markers: tuple[str, ...] = ()  # tokens that end a reply, if the tokenizer has them
    call_openers: tuple[str, ...] = ()  # any of these starts calls
    fallback_template: str | None = None  # for a checkpoint that has none
    translates_schemas = False  # its arguments are not JSON, so llguidance does not see their schema
    always_parsed = False  # the answer has framing, so the splitter runs even if there is no reasoning

    @abstractmethod
    def recognises(self, model: ModelClues) -> bool: ...

    # The prompt

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        """OpenAI's messages, as this family's templates need them. Any reply must be accepted back."""
        return messages

    def template_variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        variables = {"enable_thinking": thinking, "reasoning_effort": effort}
        return {name: value for name, value in variables.items() if value is not None}

    # Reasoning

    def reasons(self, model: ModelClues) -> bool:
        return self.think_close in model.template or self.think_open in model.template

    def reasoning_state(self, prompt: str, prefill: str) -> ReasoningState:
        """`prefill` is the start of the reply, if the request gave one. It follows `prompt`."""
        end = prompt[-256:].rstrip()
        opened, closed = prefill.rfind(self.think_open), prefill.rfind(self.think_close)
        if opened > closed or (closed < 0 and end.endswith(self.think_open.rstrip())):
            return "open"
        return "closed" if prefill.strip() or end.endswith(self.think_close) else "undecided"

    def reasoning_splitter(self, state: ReasoningState) -> ReasoningSplitter:
        return ReasoningParser(self.think_open, self.think_close, state == "open")

    def thought_rule(self, lark: LarkBuilder, budget: int | None) -> str:
        """The reasoning after its opening tag, with its closing tag."""
        if (close := lark.token(self.think_close)) is not None:
            count = "*" if budget is None else f"{{0,{budget}}}"
            return f"<[{close}]>" if budget == 0 else f"<[^{close}]>{count} <[{close}]>"
        if budget is not None:
            raise Refused(400, f"A thinking budget needs a tokenizer with a token for {self.think_close}.")
        return lark.text_until(self.think_close)

    def reply_rule(self, lark: LarkBuilder, rules: ReplyRules, answer: str | None) -> str:
        """The reasoning and then `answer`, which is None if the answer may be anything."""
        if rules.state == "closed":
            return answer or "<[*]>*"
        thought = self.thought_rule(lark, rules.budget)
        first = lark.token(lark.split(self.think_open)[0])
        if answer is None:  # the reasoning cannot be opened again, which would escape the budget
            answer = "<[*]>*" if first is None else f"<[^{first}]>*"
        else:
            thought += f" {SPACE}?"
        if rules.state == "open":
            return f"{thought} ({answer})"
        opener = lark.literal(self.think_open)
        return f"({opener if first is not None else lark.rule(opener, 'lazy')} {thought})? ({answer})"

    # Calls

    @abstractmethod
    def call_parser(self, functions: Sequence[Function]) -> CallParser: ...

    @abstractmethod
    def calls_rule(self, lark: LarkBuilder, rules: ReplyRules, opened: bool = False) -> str:
        """One call, or with `rules.parallel` several. If `opened`, the first of `call_openers` is left out.

        Arguments follow their schema if the calls are forced or the function is strict.
        """

    def text_or_calls_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str:
        """Any text, in which a call's opener starts a valid call."""
        calls = f"{lark.text_until(self.call_openers[0])} ({self.calls_rule(lark, rules, opened=True)})"
        return f"({calls}){'*' if rules.parallel else '?'} {TEXT}?"

    def answer_rule(self, lark: LarkBuilder, rules: ReplyRules) -> str | None:
        """What follows the reasoning. None if it may be anything."""
        if rules.forced:
            return self.calls_rule(lark, rules)
        if rules.output is not None:
            output = lark.embed(rules.output)
            return f"({self.calls_rule(lark, rules)}) | {output}" if rules.functions else output
        return self.text_or_calls_rule(lark, rules) if rules.binds_calls else None


def one_call_per_message(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """For templates that take a single call in a message: each call is followed by its own result."""
    rest, split = messages[::-1], []
    while rest:
        message = rest.pop()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        order = {call.get("id"): number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for number, call in enumerate(calls):
            start = {"role": "assistant", "content": ""} if number else message
            split += [{**start, "tool_calls": [call]}, *results[number : number + 1]]
        split += results[len(calls) :]
    return split

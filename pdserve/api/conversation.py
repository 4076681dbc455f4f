"""A request for a conversation's next message, in no protocol's words. Each protocol decodes into this."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pdserve.api.schemas.requests import Function, Options
from pdserve.common.request import Grammar


@dataclass(frozen=True)
class PastCall:
    name: str
    arguments: str | dict[str, Any]  # as text, it may be JSON that was cut short
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message of the history. The result of each call is a turn of its own, with the role `tool`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    calls: list[PastCall] = field(default_factory=list)
    call_id: str | None = None  # the call that a tool's turn answers
    name: str | None = None
    images: list[str] = field(default_factory=list)  # URLs. `content` marks their places: see images/parts.py


@dataclass(frozen=True, kw_only=True)
class Conversation:
    turns: list[Turn]
    options: Options = field(default_factory=Options)  # sampling and stopping
    logprobs: int | None = None  # alternatives to list
    output: Grammar | None = None  # of the answer; reasoning and calls are outside it

    tools: list[Function] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # the prompt lists every tool, but only these may be called
    parallel_calls: bool = True

    thinking: bool | None = None  # None: as the template has it
    effort: str | None = None  # "none" turns thinking off, and any other turns it on
    thinking_budget: int | None = None  # the most tokens between the reasoning's tags
    separate_reasoning: bool = True  # False leaves it in the text, with its tags

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template has written them
    documents: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[str]:
        return [url for turn in self.turns for url in turn.images]

    @property
    def shown_tools(self) -> list[Function]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def wants_thinking(self) -> bool | None:
        """None if the request does not say. A template variable wins, as it does in the prompt."""
        for name in ("enable_thinking", "thinking"):
            if isinstance(value := self.template_variables.get(name), bool):
                return value
        return self.thinking if self.effort is None else self.effort != "none"

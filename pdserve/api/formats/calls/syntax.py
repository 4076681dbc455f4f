"""How a family writes its calls."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from pdserve.api.formats.calls.cursor import Cursor, Emit, Reader, words
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.rules import CallRules
from pdserve.api.formats.calls.schemas import ToolSchema


class ArgumentSyntax(Protocol):
    @property
    def opener(self) -> str:
        """What arguments start with."""

    def read(self, cursor: Cursor, parameters: ToolSchema, ends: tuple[str, ...], emit: Emit) -> Reader[None]:
        """Emit the arguments as JSON. `ends` are the markers that may follow them."""

    def write(self, arguments: Any) -> str:
        """The arguments as the model would write them."""

    def can_name(self, key: str) -> bool:
        """Whether an argument with this name can be written and read back."""

    def rule(self, lark: CallRules, parameters: ToolSchema) -> str:
        """The grammar of arguments that are valid."""


@dataclass(frozen=True)
class CallLayout:
    """section_open  call_open NAME name_close ARGUMENTS call_close  separator  call_open ...  section_close

    The grammar asks for the whitespace given here. The parser takes any, and does without the section's tags.
    """

    call_open: str
    name_close: str
    arguments: ArgumentSyntax
    call_close: str
    section_open: str = ""
    section_close: str = ""
    separator: str = ""
    section_per_call: bool = False
    fence: str = ""  # between the arguments and `call_close`; unlike a marker, it may occur in them too
    name_pattern: str = "(.*)"  # finds the name in what stands before `name_close`
    numbered: bool = False  # the name is written as an id, functions.NAME:0

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return _first_words(self.section_open, self.call_open)

    @cached_property
    def ends(self) -> tuple[str, ...]:
        return (*self.openers, *_first_words(self.call_close, self.section_close))

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Calls, each with a `name` and `arguments`, as the model would write them."""
        written = [
            self.call_open
            + (f"functions.{call['name']}:{number}" if self.numbered else call["name"])
            + f"{self.name_close}{self.arguments.write(call['arguments'])}{self.fence}{self.call_close}"
            for number, call in enumerate(calls)
        ]
        return self.section_open + self.between.join(written) + self.section_close

    @property
    def has_json_arguments(self) -> bool:
        return isinstance(self.arguments, JsonArguments)

    @property
    def between(self) -> str:
        if self.section_per_call:
            return self.section_close + self.separator + self.section_open
        return self.separator


def _first_words(*literals: str) -> tuple[str, ...]:
    return tuple(words(literal)[0] for literal in literals if literal.strip())

"""A request's tools as functions, which is all that models know. A custom tool has one parameter, `input`."""

from typing import Any

from pydantic_core import from_json

from pdserve.api.protocols.responses.lark_regex import lark_to_regex
from pdserve.api.protocols.responses.schemas import ChosenTools, ResponsesRequest, ResponsesTool
from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused
from pdserve.common.grammar import MAX_GRAMMAR_CHARS
from pdserve.common.request import Grammar


def custom_input(arguments: str) -> str:
    """What a custom tool's call has as input, even if it was cut short or has other parameters."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments if parsed else ""


class OfferedTools:
    def __init__(self, body: ResponsesRequest) -> None:
        tools = body.tools or []
        for number, tool in enumerate(tools):
            _check(tool, f"tools[{number}]")
        self.custom = {tool.name for tool in tools if tool.type == "custom"}
        self.choice, self.allowed = _choice(body.tool_choice)
        self.parallel = body.parallel_tool_calls is not False
        if isinstance(body.tool_choice, ChosenTools) and body.tool_choice.type != "allowed_tools":
            self.parallel = False
        self._callable = [tool.name for tool in tools] if self.allowed is None else list(self.allowed)
        # A forced tool whose grammar no `pattern` can express. The model's answer itself is then its input.
        self.answer_tool: str | None = None
        self.answer_grammar: Grammar | None = None
        self.functions = [self._function(tool, f"tools[{number}]") for number, tool in enumerate(tools)]
        if self.answer_tool:
            self.choice, self.allowed = "auto", []

    def _function(self, tool: ResponsesTool, param: str) -> Function:
        name = tool.name or ""
        if tool.type == "function":
            return Function(name, tool.description, tool.parameters, tool.strict)
        description, text = tool.description, {"type": "string"}
        if (wanted := tool.format) and wanted.type == "grammar":
            if not (wanted.syntax and wanted.definition) or len(wanted.definition) > MAX_GRAMMAR_CHARS:
                message = (
                    f"A grammar needs `syntax`, and a `definition` of at most {MAX_GRAMMAR_CHARS} characters."
                )
                raise Refused(400, message, f"{param}.format")
            pattern: str | None = wanted.definition
            if wanted.syntax == "lark":
                description = f"{description or ''}\nThe input follows this Lark grammar:\n{pattern}".lstrip()
                pattern = self._lark_pattern(name, wanted.definition, f"{param}.format")
            if pattern:
                text["pattern"] = f"^(?:{pattern})$"
        schema = {"properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Function(name, description, {"type": "object", **schema}, "pattern" in text or None)

    def _lark_pattern(self, name: str, grammar: str, param: str) -> str | None:
        try:
            return lark_to_regex(grammar)
        except ValueError as error:
            if self.choice == "required" and self._callable == [name]:
                self.answer_tool, self.answer_grammar = name, Grammar("ebnf", f"%llguidance {{}}\n{grammar}")
            elif self.choice != "none" and name in self._callable:
                message = (
                    f"The grammar of {name!r} can be used only if `tool_choice` forces that tool: {error}."
                )
                raise Refused(400, message, param) from None
            return None


def _check(tool: ResponsesTool | ChosenTools, param: str) -> None:
    if tool.type not in ("function", "custom"):
        message = f"Tools of type {tool.type!r} are not supported: only `function` and `custom` tools are."
        raise Refused(400, message, f"{param}.type")
    if tool.name is None:
        raise Refused(400, f"`{param}.name` is missing.", f"{param}.name")
    if isinstance(tool, ResponsesTool):
        others = set(tool.allowed_callers or ()) - {"direct"}
        asked = {"defer_loading": tool.defer_loading, "async": tool.is_async, "allowed_callers": others}
        for name, value in asked.items():
            if value:
                raise Refused(400, f"`{param}.{name}` is not supported.", f"{param}.{name}")


def _choice(choice: str | ChosenTools | None) -> tuple[Any, list[str] | None]:
    if not isinstance(choice, ChosenTools):
        return choice or "auto", None
    if choice.type != "allowed_tools":
        _check(choice, "tool_choice")
        return "required", [choice.name or ""]
    if choice.mode is None or choice.tools is None:
        raise Refused(400, "`allowed_tools` needs `mode` and `tools`.", "tool_choice")
    for number, tool in enumerate(choice.tools):
        _check(tool, f"tool_choice.tools[{number}]")
    return choice.mode, [tool.name or "" for tool in choice.tools]

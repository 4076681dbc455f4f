"""What a request's tools mean for its prompt, its grammar and the reading of its reply."""

import json
from dataclasses import dataclass
from typing import Any

from pdserve.api.output.tool_calls import FORCED, HERMES, LLAMA3, MISTRAL, ToolCallParser, ToolFormat
from pdserve.api.prompting.tool_grammar import forced_calls, optional_calls
from pdserve.api.protocols.schemas import ChatRequest, Tool
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat
    names: list[str]
    parallel: bool
    grammar: Grammar | None = None

    def parser(self) -> ToolCallParser:
        return ToolCallParser(self.format, self.names, self.parallel)


def knows_tools(template: str) -> bool:
    return "tools" in template


def tool_format(parser: str, template: str) -> ToolFormat | None:
    if parser != "auto":
        return {"llama3": LLAMA3, "mistral": MISTRAL}.get(parser, HERMES)
    if not knows_tools(template) or (HERMES.opener in template and "<function=" not in template):
        return HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA3 if LLAMA3.opener in template or "ipython" in template else None


def plan_tool_use(
    body: ChatRequest, layout: ToolFormat | None, vocabulary: Vocabulary, answer: Grammar | None
) -> ToolUse | None:
    """None when the reply is not to be searched for calls. `answer` is the request's response format."""
    functions = [tool.function for tool in body.tools or ()]
    choice = body.tool_choice or "auto"
    parallel = body.parallel_tool_calls is not False
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if len({function.name for function in functions}) < len(functions):
        raise Refused(400, "Two tools have the same name.", "tools")
    if isinstance(choice, Tool):
        functions, parallel = [f for f in functions if f.name == choice.function.name], False
    if not functions:
        raise Refused(400, "`tool_choice` asks for a tool that is not in `tools`.", "tool_choice")
    names = [function.name for function in functions]
    if choice != "auto":
        return ToolUse(FORCED, names, parallel, forced_calls(functions, parallel))
    if layout is None:
        message = "This model's format of tool calls is not known: set --tool-call-parser, or force a call."
        raise Refused(400, message, "tool_choice")
    if answer is None and not any(function.strict for function in functions):
        return ToolUse(layout, names, parallel)
    return ToolUse(layout, names, parallel, optional_calls(layout, functions, vocabulary, answer, parallel))


def inline_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], layout: ToolFormat
) -> list[dict[str, Any]]:
    """For a template that would drop them: the tools, earlier calls and their results as ordinary text."""

    def written(call: object) -> str:
        return layout.opener + json.dumps(call, ensure_ascii=False) + layout.closer

    def inline(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        calls = "".join(written(call["function"]) for call in message.get("tool_calls", ()))
        return {"role": message["role"], "content": message["content"] + calls} if calls else message

    inlined = [inline(message) for message in messages]
    if not tools:
        return inlined
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = written({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
    guide = f"You can call these functions:\n{listing}\nTo call one, write {example}"
    if inlined[0]["role"] == "system":
        return [{**inlined[0], "content": f"{inlined[0]['content']}\n\n{guide}"}, *inlined[1:]]
    return [{"role": "system", "content": guide}, *inlined]

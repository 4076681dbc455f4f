"""What a request's tools mean for its prompt, its grammar and the reading of its reply."""

import json
from dataclasses import dataclass
from typing import Any

from pdserve.api.planner import json_grammar
from pdserve.api.schemas import ChatRequest, Function, Tool
from pdserve.api.toolcalls import FORCED, HERMES, LLAMA3, MISTRAL, ToolCallParser, ToolFormat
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


def plan_tool_use(body: ChatRequest, layout: ToolFormat | None) -> ToolUse | None:
    """None when the reply is not to be searched for calls."""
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
        return ToolUse(FORCED, names, parallel, json_grammar(_calls_schema(functions, parallel)))
    if layout is None:
        message = "This model's format of tool calls is not known: set --tool-call-parser, or force a call."
        raise Refused(400, message, "tool_choice")
    return ToolUse(layout, names, parallel)


def _calls_schema(functions: list[Function], parallel: bool) -> dict[str, Any]:
    definitions, calls = {}, []
    for number, function in enumerate(functions):
        home = f"#/$defs/tool{number}"
        parameters = function.parameters or {"additionalProperties": False}
        definitions[f"tool{number}"] = {**_moved(parameters, home), "type": "object"}
        fields = {"name": {"const": function.name}, "arguments": {"$ref": home}}
        calls.append(
            {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        )
    most = {} if parallel else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _moved(schema: Any, home: str) -> Any:
    """A schema whose references to its own root still hold once it lives at `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = home + target[1:]
    return moved


def spell_out_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], layout: ToolFormat
) -> list[dict[str, Any]]:
    """For a template that would drop them: the tools, and earlier calls, as ordinary text."""

    def written(call: object) -> str:
        return layout.opener + json.dumps(call, ensure_ascii=False) + layout.closer

    spelled = [
        {**message, "content": message["content"] + "".join(written(c["function"]) for c in calls)}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]
    if not tools:
        return spelled
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = written({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
    guide = f"You can call these functions:\n{listing}\nTo call one, write {example}"
    if spelled[0]["role"] == "system":
        return [{**spelled[0], "content": f"{spelled[0]['content']}\n\n{guide}"}, *spelled[1:]]
    return [{"role": "system", "content": guide}, *spelled]

"""Grammars that constrain tool calls to their schemas."""

import json
from typing import Any

from pdserve.api.output import reasoning
from pdserve.api.output.tool_calls import LLAMA3, MISTRAL, ToolFormat
from pdserve.api.prompting.jobs import json_grammar
from pdserve.api.protocols.schemas import Function
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.grammar import JSON_LAYOUT
from pdserve.common.request import Grammar


def forced_calls(functions: list[Function], parallel: bool) -> Grammar:
    """A JSON list of calls and nothing else, whatever the model's own format."""
    call, definitions = _call_schema(functions, "arguments", strict_only=False)
    return json_grammar({**_list_of(call, parallel), "$defs": definitions})


def optional_calls(
    layout: ToolFormat,
    functions: list[Function],
    vocabulary: Vocabulary,
    answer: Grammar | None,
    parallel: bool,
) -> Grammar:
    """Calls in the model's own format; or else `answer`, a JSON schema, or without one any text."""
    call, definitions = _call_schema(functions, "parameters" if layout is LLAMA3 else "arguments", True)
    calls = {**(_list_of(call, parallel) if layout is MISTRAL else call), "$defs": definitions}

    def tokens(*markers: str) -> list[str]:
        return [f"<[{token}]>" for token in sorted(vocabulary.ids_of(markers))]

    def either_way(marker: str) -> str:
        """A marker may be plain text, or a special token, which llguidance does not match as text."""
        return " | ".join([json.dumps(marker), *tokens(marker)])

    rules = [f"opener: {either_way(layout.opener)}", f"calls: {_json_rule(calls)}"]
    rules.append(
        f"body: SPACE? calls SPACE? ({either_way(layout.closer)})" if layout.closer else "body: SPACE? calls"
    )
    all_calls = "opener? body" if layout.may_omit_opener else "opener body"
    if parallel:
        all_calls += ' ("; " calls)*' if layout.may_omit_opener else " (SPACE? opener body)*"
    if answer is not None:
        rules += [f"start: {all_calls} | answer", f"answer: {_json_rule(json.loads(answer.text))}"]
    else:
        # A lazy rule ends at its first match, so text cannot run past a plain-text opener.
        rules.append(f"opened[lazy]: TEXT {json.dumps(layout.opener)}")
        opened = " | ".join(["opened", *tokens(layout.opener)])
        parts = " | ".join(["TEXT", f"({opened}) body", *tokens(reasoning.OPEN, reasoning.CLOSE)])
        if layout.may_omit_opener:  # a reply that starts as JSON then has to be a call
            first = " | ".join([r"/\s*[^\s{\[]/", *tokens(reasoning.OPEN)])
            rules.append(f"start: {all_calls} | ({first}) ({parts})*")
        else:
            rules.append(f"start: ({parts})*")
    return Grammar("ebnf", "\n".join(["%llguidance {}", *rules, r"SPACE: /[ \n]{1,2}/", "TEXT: /(?s:.*)/"]))


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": JSON_LAYOUT, **schema})


def _list_of(call: dict[str, Any], parallel: bool) -> dict[str, Any]:
    return {"type": "array", "items": call, "minItems": 1, **({} if parallel else {"maxItems": 1})}


def _call_schema(
    functions: list[Function], key: str, strict_only: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema of one call, with its arguments under `key`, and the `$defs` that it needs."""
    definitions, calls = {}, []
    for number, function in enumerate(functions):
        home = f"#/$defs/tool{number}"
        parameters = function.parameters or {"additionalProperties": False}
        arguments = _moved(parameters, home) if function.strict or not strict_only else {}
        definitions[f"tool{number}"] = {**arguments, "type": "object"}
        fields = {"name": {"const": function.name}, key: {"$ref": home}}
        calls.append(
            {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        )
    return {"anyOf": calls}, definitions


def _moved(schema: Any, home: str) -> Any:
    """A schema whose references to its own root still resolve once it is moved to `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = home + target[1:]
    return moved

"""Reads a tool's JSON schema, for formats whose arguments are not JSON."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pdserve.common.errors import Refused

Json = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_STEPS = 100_000  # nested `anyOf` and `allOf` multiply, and `$ref`s may form a cycle
MAX_DEPTH = 64
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def unusable(problem: str) -> Refused:
    return Refused(400, f"A tool's parameters are not usable: {problem}.", "tools")


@dataclass(eq=False)
class ToolSchema:
    """One tool's schema."""

    root: Json
    _steps: int = field(default=0, init=False)

    def variants(self, schema: Any, depth: int = 0) -> list[Json]:
        """The alternatives that `schema` allows, each with one `type`, and no `$ref`, `anyOf` or `enum`.

        Several `pattern`s may apply at once, so they are listed under `patterns`.
        """
        self._spend(1, depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [{"type": name} for name in TYPES]
        own = {
            key: value
            for key, value in schema.items()
            if key not in ("$ref", "allOf", "anyOf", "oneOf", "enum")
        }
        if "pattern" in own:
            own["patterns"] = [own.pop("pattern")]
        types = own.get("type", TYPES)
        found = [{**own, "type": name} for name in ([types] if isinstance(types, str) else types)]
        required = [[part] for part in schema.get("allOf", ())]
        required += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            required.append([self._resolve(schema["$ref"])])
        choices = [
            [v for option in options for v in self.variants(option, depth + 1)] for options in required
        ]
        for values in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
            if values is not None:
                choices.append([{"type": type_of(value), "const": value} for value in values])
        for choice in choices:
            found = [both for one in found for other in choice if (both := self._intersect(one, other))]
        return found

    @cached_property
    def objects(self) -> list[Json]:
        """The alternatives for the arguments. Those that are constants list each value as a property."""
        objects = [variant for variant in self.variants(self.root) if variant["type"] == "object"]
        if not objects:
            raise unusable("this model writes arguments by name, so their schema must allow an object")
        return [_by_property(each["const"]) if "const" in each else each for each in objects]

    def types_of(self, key: str) -> set[str]:
        """The types that the argument `key` may have. A schema that cannot be read says nothing."""
        try:
            objects = self.objects
            schemas = [o["properties"][key] for o in objects if key in o.get("properties", ())]
            for variant in () if schemas else objects:
                schemas += [
                    variant.get("additionalProperties", False),
                    *variant.get("patternProperties", {}).values(),
                ]
            return {variant["type"] for schema in schemas for variant in self.variants(schema)} or {*TYPES}
        except (Refused, TypeError, AttributeError):
            return {*TYPES}

    def standalone(self, schema: Any) -> Json:
        """A part of the schema, with the definitions that it refers to."""
        names: dict[str, str] = {}
        references: list[str] = []

        def moved(node: Any) -> Any:
            if isinstance(node, list):
                return [moved(item) for item in node]
            if not isinstance(node, dict):
                return node
            copy: Json = {}
            for key, value in node.items():
                if key == "$ref":
                    if value not in names:
                        names[value] = f"d{len(names)}"
                        references.append(value)
                    copy[key] = f"#/$defs/{names[value]}"
                elif key in ("properties", "patternProperties"):
                    copy[key] = {name: moved(part) for name, part in value.items()}
                elif key == "patterns":
                    copy["allOf"] = [{"pattern": pattern} for pattern in value]
                elif key not in ("$defs", "definitions", "$id", "$anchor", "$schema", "description"):
                    copy[key] = value if key in _DATA else moved(value)
            return copy

        result = moved(schema if isinstance(schema, dict) else {"allOf": [schema]})
        for reference in references:  # the list grows as definitions refer to others
            result.setdefault("$defs", {})[names[reference]] = moved(self._resolve(reference))
        return dict(result)

    def _resolve(self, reference: str) -> Any:
        resource, _, fragment = reference.partition("#")
        try:
            node: Any = _find(self.root, "$id", resource) if resource else self.root
            if fragment and not fragment.startswith("/"):
                return _find(node, "$anchor", fragment)
            for step in unquote(fragment).split("/")[1:]:
                node = node[
                    int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise unusable(f"the reference {reference[:100]!r} leads nowhere") from None
        return node

    def _intersect(self, one: Json, other: Json) -> Json | None:
        self._spend(1 + len(one.get("properties", ())) + len(other.get("properties", ())))
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = {**one, **other, "type": min(types)}
        for key in one.keys() & other.keys():
            if key == "const" and json.dumps(one[key]) != json.dumps(other[key]):
                return None
            if key in _LOWER_BOUNDS or key in _UPPER_BOUNDS:
                both[key] = (max if key in _LOWER_BOUNDS else min)(one[key], other[key])
            elif key in ("required", "patterns"):
                both[key] = [*one[key], *other[key]]
            elif key in ("items", "additionalProperties"):
                both[key] = (
                    one[key] is not False and other[key] is not False and {"allOf": [one[key], other[key]]}
                )
        if "properties" in both:
            names = {**one.get("properties", {}), **other.get("properties", {})}
            both["properties"] = {
                name: _all_of(_property(one, name), _property(other, name)) for name in names
            }
        return both

    def _spend(self, steps: int, depth: int = 0) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS or depth > MAX_DEPTH:
            raise unusable("the schema has too many alternatives, or a reference that only leads to itself")


def _by_property(constant: Json) -> Json:
    properties = {key: {"const": value} for key, value in constant.items()}
    return {"type": "object", "properties": properties, "required": [*constant]}


def _property(schema: Json, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _all_of(one: Any, other: Any) -> Any:
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _find(root: Any, keyword: str, name: str) -> Any:
    nodes = [root]
    for node in nodes:
        if isinstance(node, dict) and node.get(keyword) == name:
            return node
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    raise LookupError(name)

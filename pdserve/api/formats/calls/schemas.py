"""Reads a tool's JSON schema, for formats whose arguments are not JSON."""

import json
import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator

from pdserve.common.errors import Refused

Json = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_STEPS = 100_000  # nested `anyOf` and `allOf` multiply, and `$ref`s may form a cycle
MAX_DEPTH = 64
PATTERN_STEPS = 1000  # what compiling a pattern counts as
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_BOUND_OF_SIZE = {"string": "Length", "array": "Items", "object": "Properties"}
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def unusable(problem: str) -> Refused:
    return Refused(400, f"A tool's parameters are not usable: {problem}.", "tools")


def malformed(tool: str, error: Exception) -> Refused:
    return unusable(f"the schema of {tool[:128]!r} is malformed ({str(error)[:200]})")


# What reading a schema raises if its keywords have values of the wrong type.
MALFORMED = (TypeError, AttributeError, KeyError, ValueError, ArithmeticError, RecursionError, SchemaError)


@dataclass(eq=False)
class ToolSchema:
    """One tool's schema."""

    root: Json
    max_steps: int = MAX_STEPS
    _steps: int = field(default=0, init=False)
    _patterns: dict[str, SchemaValidator] = field(default_factory=dict, init=False)

    def variants(self, schema: Any, depth: int = 0) -> list[Json]:
        """The alternatives that `schema` allows, each with one `type`, and no `$ref`, `anyOf` or `enum`.

        Several `pattern`s may apply at once, so they are listed under `patterns`. Each of the
        `properties` includes the `patternProperties` that match its name.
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
        if isinstance(own.get("items"), list):  # the older spelling of a tuple
            own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", True)
        if "patternProperties" in own and "properties" in own:
            own["properties"] = {
                name: reduce(_all_of, self._by_patterns(own, name), part)
                for name, part in own["properties"].items()
            }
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
        return [each for each in found if "const" not in each or self._allows_its_constant(each, depth)]

    def writable(self, schema: Any, *markers: str) -> list[Json]:
        """The variants, less the constant strings that have one of `markers`, which would end the value."""
        variants = self.variants(schema)
        kept = [
            each
            for each in variants
            if not (each["type"] == "string" and any(marker in each.get("const", "") for marker in markers))
        ]
        if variants and not kept:
            raise unusable(f"this model cannot write a string that has {' or '.join(markers)} in it")
        return kept

    def property_of(self, schema: Json, name: str) -> Any:
        """The schema of the property `name` of a variant."""
        if name in schema.get("properties", ()):
            return schema["properties"][name]
        parts = self._by_patterns(schema, name)
        return reduce(_all_of, parts) if parts else schema.get("additionalProperties", True)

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
        except (Refused, *MALFORMED):
            return {*TYPES}

    def standalone(self, schema: Any, with_descriptions: bool = False) -> Json:
        """A part of the schema, with the definitions that it refers to."""
        names: dict[str, str] = {}
        references: list[str] = []
        dropped = {"$defs", "definitions", "$id", "$anchor", "$schema", "x-guidance"}
        dropped |= set() if with_descriptions else {"description"}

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
                elif key not in dropped:
                    copy[key] = value if key in _DATA else moved(value)
            return copy

        result = moved(schema if isinstance(schema, dict) else {"allOf": [schema]})
        for reference in references:  # the list grows as definitions refer to others
            result.setdefault("$defs", {})[names[reference]] = moved(self._resolve(reference))
        # These options say what the schema means. Those for whitespace would clash with the tags.
        options = self.root.get("x-guidance", {})
        if kept := {name: options[name] for name in ("lenient", "coerce_one_of") if name in options}:
            result["x-guidance"] = kept
        return dict(result)

    def _by_patterns(self, schema: Json, name: str) -> list[Any]:
        return [part for p, part in schema.get("patternProperties", {}).items() if self._matches(p, name)]

    def _matches(self, pattern: str, text: str) -> bool:
        """With Rust's engine, which takes linear time. Python's could stall the router for good."""
        self._spend(1 if pattern in self._patterns else PATTERN_STEPS)
        if pattern not in self._patterns:
            self._patterns[pattern] = SchemaValidator({"type": "str", "pattern": pattern})
        return self._patterns[pattern].isinstance_python(text)

    def _allows_its_constant(self, schema: Json, depth: int) -> bool:
        value, kind = schema["const"], schema["type"]
        if kind in ("integer", "number"):
            return bool(
                schema.get("minimum", value) <= value <= schema.get("maximum", value)
                and schema.get("exclusiveMinimum", -math.inf)
                < value
                < schema.get("exclusiveMaximum", math.inf)
                and not ("multipleOf" in schema and _exact(value) % _exact(schema["multipleOf"]))
            )
        if (size := _BOUND_OF_SIZE.get(kind)) is None:
            return True
        if not schema.get(f"min{size}", 0) <= len(value) <= schema.get(f"max{size}", math.inf):
            return False
        if kind == "string":
            return all(self._matches(pattern, value) for pattern in schema.get("patterns", ()))
        if kind == "array":
            parts = [(_item(schema, index), item) for index, item in enumerate(value)]
        elif value.keys() >= {*schema.get("required", ())}:
            parts = [(self.property_of(schema, name), item) for name, item in value.items()]
        else:
            return False
        return all(
            part is True or self.variants(_all_of(part, {"const": item}), depth + 1) for part, item in parts
        )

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
            elif key == "multipleOf":
                first, second = _exact(one[key]), _exact(other[key])
                multiple = first * (first / second).denominator
                both[key] = int(multiple) if multiple.denominator == 1 else float(multiple)
            elif key in ("items", "additionalProperties"):
                both[key] = (
                    one[key] is not False and other[key] is not False and {"allOf": [one[key], other[key]]}
                )
        if "prefixItems" in both:
            count = max(len(one.get("prefixItems", ())), len(other.get("prefixItems", ())))
            self._spend(count)
            both["prefixItems"] = [_all_of(_item(one, at), _item(other, at)) for at in range(count)]
        if "patternProperties" in both:
            both["patternProperties"] = {
                pattern: _all_of(_of_pattern(one, pattern), _of_pattern(other, pattern))
                for pattern in both["patternProperties"]
            }
        if "properties" in both:
            names = {**one.get("properties", {}), **other.get("properties", {})}
            both["properties"] = {
                name: _all_of(self.property_of(one, name), self.property_of(other, name)) for name in names
            }
        return both

    def _spend(self, steps: int, depth: int = 0) -> None:
        self._steps += steps
        if self._steps > self.max_steps or depth > MAX_DEPTH:
            raise unusable("the schema has too many alternatives, or a reference that only leads to itself")


def _by_property(constant: Json) -> Json:
    properties = {key: {"const": value} for key, value in constant.items()}
    return {"type": "object", "properties": properties, "required": [*constant]}


def _of_pattern(schema: Json, pattern: str) -> Any:
    return schema.get("patternProperties", {}).get(pattern, schema.get("additionalProperties", True))


def _item(schema: Json, index: int) -> Any:
    prefix = schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))


def _all_of(one: Any, other: Any) -> Any:
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _find(root: Any, keyword: str, name: str) -> Any:
    nodes = [root]
    for node in nodes:
        if isinstance(node, dict) and node.get(keyword) == name:
            return node
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    raise LookupError(name)

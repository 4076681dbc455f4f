"""The parts of a grammar for calls.

llguidance's lexer is greedy and never backs up. So literals are split into words and single characters, and
free text is one lexeme together with the marker that ends it.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from pdserve.api.formats.calls.schemas import Json, ToolSchema, unusable
from pdserve.api.prompting.lark import LarkBuilder

ANY_TEXT = "/(?s:.*)/"
_NOTHING = '"a" & "b"'
_KEY = "/[A-Za-z0-9_]([A-Za-z0-9_. -]{0,126}[A-Za-z0-9_])?/"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = "([2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9](0[48]|{_BY_FOUR})|{_BY_FOUR}00)-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_HEX = "[0-9A-Fa-f]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+W|[0-9]+[YMD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS % 3}::{_GROUPS % 2}",
    "uri": rf"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"


def matching(pattern: str) -> str:
    """A schema's `pattern` matches anywhere in a string unless it is anchored."""
    branches, depth, start = [], 0, 0
    for piece in re.finditer(r"\\.|\[\^?(?:\\.|[^\]])*\]|[()|]|\Z", pattern):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if piece[0] in ("|", "") and depth <= 0:
            branch, start = pattern[start : piece.start()], piece.end()
            branch = branch[1:] if branch.startswith("^") else "(?s:.*)" + branch
            branches.append(branch[:-1] if re.search(r"(?<!\\)(\\\\)*\$\Z", branch) else branch + "(?s:.*)")
    ascii_only = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as in JSON Schema, and unlike Rust
    return regex(re.sub(r"\\.", lambda found: ascii_only.get(found[0], found[0]), "|".join(branches)))


def string_of(schema: Json) -> str:
    """The lexeme for a string that is written without quotes or escapes."""
    parts = [f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"]
    parts += map(matching, schema.get("patterns", ()))
    if "const" in schema:
        parts.append(quoted(schema["const"]))
    if schema.get("format") in STRING_FORMATS:
        parts.append(regex(STRING_FORMATS[schema["format"]]))
    return " & ".join(parts)


def without(*markers: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(quoted, markers))}) {ANY_TEXT})"


class CallRules:
    """Each method returns an expression to use in other rules."""

    def __init__(self, lark: LarkBuilder) -> None:
        from pdserve.common.grammar import MAX_GRAMMAR_CHARS  # the command line starts without llguidance

        self._lark = lark
        self._limit = MAX_GRAMMAR_CHARS
        self._size = 0

    def rule(self, body: str) -> str:
        return self.recursive(("rule", body), lambda: body)

    def recursive(self, key: object, body: Callable[[], str]) -> str:
        return self._lark.define(key, lambda: self._counted(body()))

    def lexeme(self, body: str) -> str:
        return self._lark.define(("lexeme", body), lambda: self._counted(body), terminal=True)

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)) or self.lexeme(_NOTHING))

    def literal(self, text: str) -> str:
        parts: list[str] = []
        for part in self._lark.split(text):
            is_token = self._lark.token(part) is not None
            parts += [self._lark.literal(part)] if is_token else map(quoted, re.findall(r"(?as)\w+|.", part))
        return self.rule(" ".join(parts)) if parts else ""

    def text_until(self, text: str, end: str) -> str:
        """The lexeme `text`, which must not contain `end`, and then `end`."""
        parts = self._lark.split(end)
        spelled = "" if self._lark.token(parts[0]) is not None else parts[0]
        head = self.lexeme(f"({text}) {quoted(spelled)}" if spelled else text)
        return self.rule(f"{head} {self.literal(end.removeprefix(spelled))}")

    def json(self, schema: Json) -> str:
        return self.recursive(("json", text := json.dumps(schema)), lambda: self._json(schema, text))

    def _json(self, schema: Json, text: str) -> str:
        self._counted(text)
        return self._lark.json(schema)

    def _counted(self, text: str) -> str:
        self._size += len(text)
        if self._size > self._limit:
            raise unusable(f"their grammar has more than {self._limit} characters")
        return text

    def members(
        self,
        parameters: ToolSchema,
        schema: Json,
        member: Callable[[str, object], str],
        other: Callable[[str, object], str],
        separator: str = "",
        order: Callable[[Iterable[str]], Sequence[str]] = list,
    ) -> str:
        """An object's members. `member` writes one with a given key, and `other` one with a key's lexeme."""
        required = dict.fromkeys(schema.get("required", ()))
        additional = schema.get("additionalProperties", True)
        patterns = schema.get("patternProperties", {})
        declared = {
            key: parameters.property_of(schema, key) for key in [*schema.get("properties", ()), *required]
        }
        optional = [key for key in declared if key not in required and parameters.variants(declared[key])]
        missing = max(0, schema.get("minProperties", 0) - len(required))
        required |= dict.fromkeys(optional[:missing])
        room = schema["maxProperties"] - len(required) if "maxProperties" in schema else None
        optional, missing = optional[missing:][:room], max(0, missing - len(optional))

        new_key = " & ".join([_KEY, *(f"~{quoted(key)}" for key in declared)])
        others = [
            other(f"{new_key} & {matching(pattern)}", part)
            for pattern, part in patterns.items()
            if parameters.variants(part)
        ]
        # A model that may invent arguments does, so they are allowed only where the schema asks for them.
        if additional is not False and (
            "additionalProperties" in schema or "properties" not in schema or missing
        ):
            others.append(other(" & ".join([new_key, *(f"~{matching(p)}" for p in patterns)]), additional))
        most = None if room is None else room - len(optional)

        # Built from the end: `first` is the remaining members at the object's start, and `later` after one.
        first = later = ""
        comma = self.literal(separator)
        if others and most != 0:
            one = self.either(others)
            later = self.repeated(f"{comma} {one}", missing, most)
            first = self.separated(one, comma, missing, most)
        for key in reversed(order(key for key in declared if key in required or key in optional)):
            one = member(key, declared[key])
            if key in required:
                first, later = self.rule(f"{one} {later}"), self.rule(f"{comma} {one} {later}")
            else:
                first = self.rule(f"{one} {later} | {first}" if first else f"({one} {later})?")
                later = self.rule(f"({comma} {one})? {later}")
        return first

    def repeated(self, item: str, least: int, most: int | None) -> str:
        return "" if most == 0 else self.rule(f"({item}){{{least},{'' if most is None else most}}}")

    def separated(self, item: str, comma: str, least: int, most: int | None) -> str:
        if most == 0:
            return ""
        rest = self.repeated(f"{comma} {item}", max(0, least - 1), None if most is None else most - 1)
        return self.rule(f"{item} {rest}" if least else f"({item} {rest})?")

"""Builds a grammar in llguidance's Lark syntax. Each method returns an expression to use in other rules."""

import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar

if TYPE_CHECKING:
    from pdserve.api.vocabulary import Vocabulary

TEXT = "TEXT"  # any text, but no token that the tokenizer added, such as a marker
SPACE = "SPACE"  # one or two spaces or newlines
_DECIDE_THE_TYPE = frozenset({"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"})


def arguments_schema(function: Function) -> dict[str, Any]:
    """The schema of a call's arguments. They are an object unless the tool's schema says otherwise."""
    schema = function.parameters or {"additionalProperties": False}
    return {**schema, "type": "object"} if _DECIDE_THE_TYPE.isdisjoint(schema) else schema


class LarkBuilder:
    def __init__(self, vocabulary: "Vocabulary", markers: Sequence[str]) -> None:
        """llguidance never matches an added token as text, so `markers` that are tokens are named by id."""
        self._rules: dict[tuple[str, str], str] = {}
        self._names: dict[object, str] = {}
        self._definitions: list[str] = []
        self._tokens = {marker: token for marker in markers for token in vocabulary.ids_of([marker])}

    def rule(self, body: str, attributes: str = "") -> str:
        """The name of a rule with this body. `attributes` are llguidance's, such as `lazy`."""
        return self._rules.setdefault((body, attributes), f"r{len(self._rules)}")

    def define(self, key: object, body: Callable[[], str], terminal: bool = False) -> str:
        """The rule or terminal for `key`. It is named before its body is built, so it may be recursive."""
        if key not in self._names:
            name = self._names[key] = f"{'D' if terminal else 'd'}{len(self._names)}"
            self._definitions.append(f"{name}: {body()}")
        return self._names[key]

    def token(self, marker: str) -> int | None:
        """None if the tokenizer has no single token for the marker."""
        return self._tokens.get(marker)

    def split(self, text: str) -> list[str]:
        """The text in parts, of which each marker that is a token is one."""
        markers = sorted(self._tokens, key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return [part for part in parts if part]

    def literal(self, text: str) -> str:
        """Exactly this text, with the markers in it as tokens."""
        parts = (
            f"<[{self._tokens[part]}]>" if part in self._tokens else json.dumps(part, ensure_ascii=False)
            for part in self.split(text)
        )
        return f"({' '.join(parts)})" if text else '""'

    def text_until(self, marker: str) -> str:
        """Any text up to the first `marker`, and the marker."""
        # A lazy rule ends at its first match, so text cannot run past a marker that is spelled out.
        spelled = self.rule(f"{TEXT} {json.dumps(marker, ensure_ascii=False)}", "lazy")
        has_token = any(part in self._tokens for part in self.split(marker))
        return f"({spelled} | {TEXT}? {self.literal(marker)})" if has_token else spelled

    def json(self, schema: dict[str, Any]) -> str:
        """JSON that satisfies the schema. The schema stays a document of its own, so its references hold."""
        return self.embed(Grammar("json_schema", json.dumps(schema, ensure_ascii=False)))

    def embed(self, grammar: Grammar) -> str:
        """A sentence of a request's own grammar."""
        from pdserve.common.grammar import as_lark_expression  # the command line starts without llguidance

        try:
            return self.rule(as_lark_expression(grammar))
        except ValueError as error:
            raise Refused(400, str(error)) from None

    def grammar(self, start: str) -> Grammar:
        rules = [
            f"{name}[{attributes}]: {body}" if attributes else f"{name}: {body}"
            for (body, attributes), name in self._rules.items()
        ]
        terminals = [rf"{SPACE}: /[ \n]{{1,2}}/", f"{TEXT}: /(?s:.*)/"]
        return Grammar(
            "ebnf", "\n".join(["%llguidance {}", f"start: {start}", *rules, *self._definitions, *terminals])
        )

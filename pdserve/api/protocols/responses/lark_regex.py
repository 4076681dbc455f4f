"""Turns a Lark grammar without recursion into a regular expression.

Most models write a tool's input inside a JSON string. llguidance can constrain such a string to a
`pattern`, and then takes care of the escapes, but it cannot constrain one to a grammar.
"""

import json
import re

from pdserve.common.grammar import MAX_GRAMMAR_CHARS

_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+|(?://|\#).*|->[ \t]*\w+)
    |"(?:\\.|[^"\\\n])*"(?:i|[ ]*\.\.[ ]*"(?:\\.|[^"\\\n])*")?
    |/(?:\\.|[^/\\\n])+/[ims]*
    |~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{\d*,?[ ]*\d*\}
    |%?[\w.]+|(?s:.)""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]"}
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {  # what `%import common.NAME` gives
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def lark_to_regex(grammar: str) -> str:
    """Raises ValueError, with what stands in the way."""
    try:
        return _Translator(grammar).expand("start")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() or ord(c) > 127 else f"\\x{ord(c):02x}" for c in text)


def _string(token: str) -> str:
    try:
        text, end = json.JSONDecoder().raw_decode(token)
        if rest := token[end:].strip(" .i"):
            return f"[{_literal(text)}-{_literal(json.loads(rest))}]"
    except ValueError:
        raise ValueError(f"the string {token[:40]} is malformed") from None
    return f"(?{token[end:]}:{_literal(text)})"


class _Translator:
    def __init__(self, grammar: str) -> None:
        self._definitions: dict[str, list[str]] = {}
        self._expanded: dict[str, str] = {}
        self._open: set[str] = set()
        self._size = 0
        statements: list[list[str]] = [[]]
        for token in (match[0] for match in _TOKEN.finditer(grammar) if not match["skip"]):
            if token == "\n":
                statements.append([])
                continue
            while token == "|" and not statements[-1] and len(statements) > 1:  # it continues a rule
                statements.pop()
            statements[-1].append(token)
        ignored = []
        for first, *rest in filter(None, statements):
            if first == "%ignore":
                ignored.append(rest)
            elif first == "%import":
                self._import(rest)
            else:
                self._define(rest if first in "?!" else [first, *rest])
        self._ignored = ""
        if ignored:
            self._ignored = f"(?:{'|'.join(self._alternatives(each[::-1], False) for each in ignored)})*"

    def expand(self, name: str) -> str:
        if name not in self._expanded:
            if name in self._open:
                raise ValueError(f"the rule {name[:40]} is recursive")
            if name not in self._definitions:
                raise ValueError(f"{name[:40]} is not defined")
            self._open.add(name)
            self._expanded[name] = self._alternatives(self._definitions[name][::-1], not name.isupper())
        return self._expanded[name]

    def _define(self, tokens: list[str]) -> None:
        if tokens[1:2] != [":"]:
            raise ValueError(f"{' '.join(tokens)[:40]!r} is not a plain rule")
        self._definitions[tokens[0].partition(".")[0]] = tokens[2:]

    def _import(self, tokens: list[str]) -> None:
        names = [name.removeprefix("common.") for name in tokens if name not in ("common", "(", ")", ",")]
        for name in names:
            if name not in _COMMON:
                raise ValueError(f"{name[:40]} cannot be imported")
            self._expanded[name] = f"(?:{_COMMON[name]})"

    def _alternatives(self, stack: list[str], in_rule: bool, closer: str | None = None) -> str:
        """Take tokens from the end of `stack`, up to `closer`. `in_rule` is false inside a terminal."""
        parts = []
        while (token := stack.pop() if stack else None) != closer:
            if token is None:
                raise ValueError(f"a {closer} is missing")
            if token == "|":
                parts.append("|")
            elif (token in "?*+" or token[0] in "~{") and parts and parts[-1] != "|":
                count = re.sub(r"^~(.*)", r"{\1}", token.replace(" ", "").replace("..", ","))
                parts[-1] = f"(?:{parts[-1]}){count.replace('{,', '{0,')}"
            else:
                parts.append(self._atom(token, stack, in_rule))
            self._size += len(parts[-1])
            if self._size > 32 * MAX_GRAMMAR_CHARS:  # rules that each repeat the next grow exponentially
                raise ValueError("it is too large")
        return f"(?:{''.join(parts)})"

    def _atom(self, token: str, stack: list[str], in_rule: bool) -> str:
        if token in _CLOSERS:
            return self._alternatives(stack, in_rule, _CLOSERS[token]) + ("?" if token == "[" else "")
        if token[0] == '"':
            terminal = _string(token)
        elif token[0] == "/" and len(token) > 1:
            pattern, _, flags = token[1:].rpartition("/")
            terminal = f"(?{flags}:{pattern})"
        elif not token.isidentifier():
            raise ValueError(f"{token[:40]!r} is not understood")
        elif token.isupper():
            terminal = self.expand(token)
        else:
            return self.expand(token)
        return terminal + self._ignored if in_rule else terminal

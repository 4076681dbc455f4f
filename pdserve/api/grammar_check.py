"""Refuses a bad grammar before any worker sees it.

Compiling can take minutes for a hostile grammar, and a thread cannot be stopped. So all but short schemas
and regexes are tried in a child process, which is this module, under a limit on CPU time.
"""

import functools
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from llguidance import LLTokenizer

from pdserve.common.card import ModelCard
from pdserve.common.grammar import (
    GrammarCompiler,
    check_length,
    index_vocabulary,
    require_tokenizer,
    unusable,
)
from pdserve.common.request import Grammar

IN_PROCESS_CHARS = 4096
CPU_SECONDS = 4
REMEMBERED = 256


class GrammarCheck:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._over_bytes = GrammarCompiler(LLTokenizer("byte"))  # spares the router indexing the vocabulary
        self._problem = functools.lru_cache(REMEMBERED)(self._find_problem)

    def check(self, grammar: Grammar) -> None:
        """Thread-safe. Raises ValueError with a message for the client."""
        require_tokenizer(self._card)
        check_length(grammar)
        if problem := self._problem(grammar):
            raise ValueError(problem)

    def _find_problem(self, grammar: Grammar) -> str:
        if grammar.kind != "ebnf" and len(grammar.text) <= IN_PROCESS_CHARS:
            return _try(self._over_bytes, grammar)
        names_tokens = grammar.kind == "ebnf" and "<" in grammar.text
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=msgspec.msgpack.encode((grammar, self._card if names_tokens else None)),
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])},
        )
        if child.returncode < 0:
            return str(unusable(grammar, f"it is too complex to compile in {CPU_SECONDS} s"))
        child.check_returncode()
        return child.stdout.decode()


def _try(compiler: GrammarCompiler, grammar: Grammar) -> str:
    try:
        compiler.compile(grammar)
    except ValueError as error:
        return str(error)
    return ""


def _child(question: bytes) -> str:
    grammar, card = msgspec.msgpack.decode(question, type=tuple[Grammar, ModelCard | None])
    try:
        compiler = GrammarCompiler(index_vocabulary(card) if card else LLTokenizer("byte"))
    except ValueError as error:
        return str(error)
    limit = round(time.process_time()) + CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    return _try(compiler, grammar)


if __name__ == "__main__":
    sys.stdout.buffer.write(_child(sys.stdin.buffer.read()).encode())

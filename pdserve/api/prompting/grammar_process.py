"""The process that tries grammars for grammar_check. It ends when its standard input closes.

It forks for each grammar. A fork starts in milliseconds with everything loaded, and can be killed when its
time is up or its client has left.
"""

import contextlib
import os
import signal
import sys
from multiprocessing.connection import Connection, Pipe, wait

import msgspec
from llguidance import LLTokenizer

from pdserve.common.card import ModelCard
from pdserve.common.grammar import GrammarCompiler, index_vocabulary
from pdserve.common.request import Grammar
from pdserve.common.system.children import die_with_parent

GIVE_UP = b""  # sent in place of a grammar: stop trying the last one


class Verdict(msgspec.Struct, frozen=True):
    """The answer to every grammar. One that is not `finished` ran out of time, or was given up."""

    finished: bool
    problem: str = ""


def _compile(compiler: GrammarCompiler, grammar: Grammar) -> Verdict:
    try:
        compiler.compile(grammar)
    except ValueError as error:
        return Verdict(True, str(error))
    return Verdict(True)


def _try_in_fork(
    compiler: GrammarCompiler, grammar: Grammar, cpu_seconds: float, parent: Connection
) -> bytes:
    reader, writer = Pipe(duplex=False)
    own_pid = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            die_with_parent(parent=own_pid)
            parent.close()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal kills the process
            writer.send_bytes(msgspec.msgpack.encode(_compile(compiler, grammar)))
        finally:
            os._exit(0)
    writer.close()
    try:
        with reader, contextlib.suppress(EOFError):
            if reader in wait([reader, parent]):
                return reader.recv_bytes()
        return msgspec.msgpack.encode(Verdict(False))
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(parent: Connection) -> None:
    card, cpu_seconds = msgspec.msgpack.decode(parent.recv_bytes(), type=tuple[ModelCard | None, float])
    compiler, refusal = None, b""
    try:
        compiler = GrammarCompiler(index_vocabulary(card) if card else LLTokenizer("byte"))
    except ValueError as error:
        refusal = msgspec.msgpack.encode(Verdict(True, str(error)))
    while True:
        if (message := parent.recv_bytes()) != GIVE_UP:
            grammar = msgspec.msgpack.decode(message, type=Grammar)
            parent.send_bytes(_try_in_fork(compiler, grammar, cpu_seconds, parent) if compiler else refusal)


if __name__ == "__main__":
    die_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(sys.stdin.fileno()))

"""Refuses a bad grammar before any worker sees it.

Compiling can take minutes for a hostile grammar, and a thread cannot be stopped, so it happens in other
processes (grammar_process). Every grammar first gets a short try, which is enough for nearly all. The rest
queue again for a long one. So a slow grammar delays a quick one by a short try at most.
"""

import asyncio
import logging
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import msgspec

import pdserve
from pdserve.api.prompting import grammar_process
from pdserve.api.prompting.grammar_process import Verdict
from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused
from pdserve.common.grammar import check_length, require_tokenizer, unusable
from pdserve.common.request import Grammar
from pdserve.common.system.children import spawn, stop

log = logging.getLogger(__name__)

CPU_SECONDS = (0.1, 4.0)  # the short try, and the long one
CACHED_VERDICTS = 256
POLL_SECONDS = 0.02


class GrammarCheck:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        # Indexing the vocabulary takes a second, and only a grammar that names tokens needs it.
        self._over_bytes = [_Checker(None, seconds) for seconds in CPU_SECONDS]
        self._over_tokens = [_Checker(card, seconds) for seconds in CPU_SECONDS]

    def check(self, grammar: Grammar) -> None:
        """`check_async`, blocking. It takes a thread, since a notebook's already runs an event loop."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, self.check_async(grammar)).result()

    async def check_async(self, grammar: Grammar) -> None:
        """Raises ValueError with a message for the client. Cancelling it ends its wait or its compilation."""
        require_tokenizer(self._card)
        check_length(grammar)
        names_tokens = grammar.kind == "ebnf" and "<" in grammar.text
        for checker in self._over_tokens if names_tokens else self._over_bytes:
            verdict = await checker.verdict(grammar)
            if verdict.problem:
                raise ValueError(verdict.problem)
            if verdict.finished:
                return
        raise unusable(grammar, f"it is too complex to compile in {CPU_SECONDS[-1]:g} s")


class _Checker:
    """One process, started when first needed, and the queue of grammars that wait for it.

    A request queues one grammar at a time, so requests take turns.
    """

    def __init__(self, card: ModelCard | None, cpu_seconds: float) -> None:
        self._verdicts: dict[Grammar, Verdict] = {}
        self._settings = (card, cpu_seconds)
        self._thread = ThreadPoolExecutor(1, "grammar-check")
        self._pipe: Connection | None = None

    async def verdict(self, grammar: Grammar) -> Verdict:
        if known := self._verdicts.get(grammar):
            return known
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._verdict, grammar, abandoned))
        finally:
            abandoned.set()

    def _verdict(self, grammar: Grammar, abandoned: threading.Event) -> Verdict:
        if known := self._verdicts.get(grammar):
            return known
        verdict = self._ask(grammar, abandoned)
        if verdict.finished or not abandoned.is_set():
            self._verdicts[grammar] = verdict
            if len(self._verdicts) > CACHED_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def _ask(self, grammar: Grammar, abandoned: threading.Event) -> Verdict:
        for _ in range(2):  # the process may have been killed since its last use
            try:
                pipe = self._pipe = self._pipe or self._start()
                pipe.send_bytes(msgspec.msgpack.encode(grammar))
                while not pipe.poll(POLL_SECONDS):
                    if abandoned.is_set():
                        pipe.send_bytes(grammar_process.GIVE_UP)
                        break
                return msgspec.msgpack.decode(pipe.recv_bytes(), type=Verdict)
            except (OSError, EOFError) as error:
                log.warning("the process that checks grammars has failed: %r", error)
                self._pipe = None
        raise Refused(503, "The grammar could not be checked: try again shortly.")

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            # It must import the same pdserve as this process, and nothing from the working directory.
            path = os.pathsep.join([str(Path(pdserve.__path__[0]).parent), *sys.path])
            env = {**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
            child = spawn(grammar_process.__name__, env=env, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        weakref.finalize(ours, stop, [child])
        ours.send_bytes(msgspec.msgpack.encode(self._settings))
        return ours

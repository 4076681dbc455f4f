"""Compiles a request's grammar on another thread, and holds its messages back until then."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from pdserve.common.messages import Cancel, Leg, Redirect, Submit, ToWorker
from pdserve.engine.grammar import Grammars
from pdserve.worker.core import WorkerCore
from pdserve.worker.mailbox import Mailbox


class GrammarGate:
    def __init__(
        self, core: WorkerCore, grammars: Grammars, mailbox: Mailbox, clock: Callable[[], float]
    ) -> None:
        self.held: dict[Leg, list[ToWorker]] = {}
        self._core, self._grammars, self._mailbox, self._clock = core, grammars, mailbox, clock
        self._threads = ThreadPoolExecutor(2, "grammar")

    def holds(self, session: bytes, message: ToWorker) -> bool:
        """If so, the core gets the message later."""
        if not isinstance(message, Submit | Redirect | Cancel):
            return False
        leg = Leg(session, message.request, message.attempt)
        if leg in self.held:
            self.held[leg].append(message)
        elif isinstance(message, Submit) and message.sampling.grammar:
            self.held[leg] = [message]
            compiling = self._threads.submit(self._grammars.compile, message.sampling.grammar)
            compiling.add_done_callback(partial(self._mailbox.post, self._release, leg))
        return leg in self.held

    def _release(self, leg: Leg, done: Future[None]) -> None:
        messages = self.held.pop(leg)
        if error := done.exception():
            return self._core.outbox.announce(leg, "error", f"the grammar does not compile: {error}")
        for message in messages:
            self._core.handle(leg.session, message, self._clock())

"""Compiles a request's grammar on another thread, and defers its messages until that is done."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from pdserve.common.messages import AttemptId, Cancel, Redirect, Submit, ToWorker
from pdserve.engine.sampling.grammar import Grammars
from pdserve.worker.core import WorkerCore
from pdserve.worker.mailbox import Mailbox


class GrammarQueue:
    def __init__(
        self, core: WorkerCore, grammars: Grammars, mailbox: Mailbox, clock: Callable[[], float]
    ) -> None:
        self.deferred: dict[AttemptId, tuple[Future[None], list[ToWorker]]] = {}
        self._core, self._grammars, self._mailbox, self._clock = core, grammars, mailbox, clock
        self._threads = ThreadPoolExecutor(2, "grammar")

    def defer(self, session: bytes, message: ToWorker) -> bool:
        """Whether the message was deferred. If so, the core gets it later."""
        if not isinstance(message, Submit | Redirect | Cancel):
            return False
        id = AttemptId(session, message.request, message.attempt)
        grammar = message.sampling.grammar if isinstance(message, Submit) else None
        if id in self.deferred:
            compiling, messages = self.deferred[id]
            messages.append(message)
            if isinstance(message, Cancel):
                compiling.cancel()  # a client that has left must not keep others waiting for these threads
        elif grammar and not self._grammars.is_compiled(grammar):
            compiling = self._threads.submit(self._grammars.compile, grammar)
            self.deferred[id] = compiling, [message]
            compiling.add_done_callback(partial(self._mailbox.post, self._release, id))
        return id in self.deferred

    def _release(self, id: AttemptId, done: Future[None]) -> None:
        _, messages = self.deferred.pop(id)
        if done.cancelled():
            return
        if error := done.exception():
            return self._core.outbox.announce(id, "error", f"the grammar does not compile: {error}")
        for message in messages:
            self._core.handle(id.session, message, self._clock())

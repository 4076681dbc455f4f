"""The worker's one loop. It owns the core and the sockets, and never waits for anything but events.

Steps are launched on one thread and awaited on another, and transports have their own, so messages
and heartbeats flow during the longest step. Whatever those threads finish comes back by the mailbox.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import psutil
import zmq

from pdserve.cache.host_tier import HostCopy
from pdserve.common.clock import AwakeClock
from pdserve.common.config import PatienceConfig
from pdserve.common.messages import Frame
from pdserve.engine.execution.runner import LaunchedStep
from pdserve.engine.step import Step, StepResult
from pdserve.handoff.outbox import Write
from pdserve.transfer.transport import Transport, WriteResult
from pdserve.worker.compiling import GrammarGate
from pdserve.worker.core import WorkerCore
from pdserve.worker.mailbox import Mailbox
from pdserve.worker.ranks import Ranks
from pdserve.worker.sockets import ControlSockets
from pdserve.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1


class WorkerLoop:
    def __init__(
        self,
        core: WorkerCore,
        ranks: Ranks,
        sockets: ControlSockets,
        transports: Mapping[str, Transport],
        patience: PatienceConfig,
    ) -> None:
        self._core = core
        self._ranks = ranks
        self._engine = engine = ranks.engine
        self._sockets = sockets
        self._transports = transports
        self._clock = AwakeClock()
        self._mailbox = Mailbox()
        self._launcher = engine.launcher
        self._waiter = ThreadPoolExecutor(1, "wait", engine.enter_thread)
        self._grammars = GrammarGate(core, engine.grammars, self._mailbox, self._clock)
        engine.masks.on_ready = partial(self._mailbox.post, lambda: None)  # wakes the loop to plan a step
        threads = [pool.submit(threading.get_ident).result() for pool in (self._launcher, self._waiter)]
        clocks = [time.pthread_getcpuclockid(thread) for thread in threads]
        self._watchdog = Watchdog(patience.watchdog_timeout, lambda: sum(map(time.clock_gettime, clocks)))
        self._patience = patience
        self._drain_deadline: float | None = None
        self._running = True

    def post(self, call: Callable[[], None]) -> None:
        """Have the loop make this call. Safe from any thread, and from a signal handler."""
        self._mailbox.post(call)

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        core, poller, tick_due = self._core, zmq.Poller(), 0.0
        poller.register(self._sockets.listener, zmq.POLLIN)
        poller.register(self._mailbox.fd, zmq.POLLIN)
        while self._running:
            readable = dict(poller.poll(int(TICK_SECONDS * 1000)))
            if self._mailbox.fd in readable:
                self._mailbox.run()
            now = self._clock()
            if self._sockets.listener in readable:
                for session, message in self._sockets.receive():
                    if not self._grammars.holds(session, message):
                        core.handle(session, message, now)
            if now >= tick_due:
                tick_due = now + TICK_SECONDS
                self._tick(now)
            core.advance(now)
            self._flush(now)  # tokens and pages leave before time is spent on planning
            while core.scheduler.steps_in_flight < self._engine.depth and (step := core.plan(now)):
                self._waiter.submit(self._wait, step, self._launcher.submit(self._engine.runner.launch, step))
            self._flush(now)
        core.say_goodbye()
        self._flush(self._clock())

    def _wait(self, step: Step, launching: Future[LaunchedStep]) -> None:
        outcome: StepResult | BaseException
        progress = self._engine.runner.progress
        try:
            for layers in progress.follow(step.layer_groups):
                self._mailbox.post(self._core.layers_done, layers, progress.layers)
            outcome = launching.result().result()
        except BaseException as error:
            outcome = error
        self._mailbox.post(self._landed, outcome)

    def _landed(self, outcome: StepResult | BaseException) -> None:
        if isinstance(outcome, BaseException):
            raise outcome  # the device's state is unknown: the worker exits, and routers move its requests
        self._core.step_done(outcome, self._clock())

    def _tick(self, now: float) -> None:
        for sender in self._core.suspects:
            if sender.machine == self._core.info.machine and _has_exited(sender.pid):
                self._core.peer_exited(sender.id, now)
        core, scheduler = self._core, self._core.scheduler
        core.stalled = self._watchdog.is_stalled(scheduler.steps_in_flight > 0, scheduler.counters.steps, now)
        core.tick(now)
        self._sockets.close_idle(now)
        if core.draining:
            self._drain_deadline = self._drain_deadline or now + self._patience.drain_timeout
            if (core.drained and not self._grammars.held) or now > self._drain_deadline:
                log.info("exiting with %d requests left", len(core.sequences))
                self.stop()

    def _flush(self, now: float) -> None:
        out = self._core.outbox.drain()
        for session, outputs in out.outputs.items():
            self._sockets.reply(session, Frame(outputs))
        for address, envelope in out.letters:
            self._sockets.post(address, envelope, now)
        for session, reply in out.replies:
            self._sockets.reply(session, reply)
        for peer in out.forgotten:
            for transport in self._transports.values():
                transport.forget(peer.id)
        for write in out.writes:
            peer, endpoint = write.route.peer, write.route.endpoint
            done = partial(self._mailbox.post, _written, write)
            self._transports[endpoint.transport].write(peer.id, endpoint, write.ticket, write.spans, done)
        for job in out.nonce_jobs:
            self._ranks.nonces.run(job, partial(self._mailbox.post, job.report))
        for copy in self._core.host_copies():
            self._ranks.copy(copy.to_host, copy.pairs, partial(self._mailbox.post, _copied, copy))
        for note in out.notes:
            log.info("%s", note)


def _copied(copy: HostCopy, error: str | None, seconds: float) -> None:
    if error:  # as after a failed step, the device's state is unknown
        raise RuntimeError(f"copying pages of the host cache failed: {error}")
    copy.report(seconds)


def _written(write: Write, result: WriteResult) -> None:
    write.report(result.error, result.settled)


def _has_exited(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False

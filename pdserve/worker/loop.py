"""The worker's event loop. It owns the core and the sockets, and never waits for anything but events.

Steps and transfers run on the executor's threads, so messages and heartbeats flow during the longest step.
"""

import logging
from functools import partial

import psutil
import zmq

from pdserve.common.config.worker import ShutdownConfig
from pdserve.common.messages import Envelope
from pdserve.common.peers import WorkerRef
from pdserve.common.system.clock import AwakeClock
from pdserve.engine.step import Step
from pdserve.worker.core import WorkerCore
from pdserve.worker.driver import Driver
from pdserve.worker.executor.executor import Executor
from pdserve.worker.grammar_queue import GrammarQueue
from pdserve.worker.sockets import ControlSockets
from pdserve.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1


class _RealPlatform:
    def __init__(
        self, core: WorkerCore, executor: Executor, sockets: ControlSockets, clock: AwakeClock
    ) -> None:
        self._core, self._executor, self._sockets, self._clock = core, executor, sockets, clock
        transfers = executor.transfers
        self.write, self.disconnect, self.copy = transfers.write, transfers.disconnect, transfers.copy
        self.run_nonce_job, self.reply = transfers.run_nonce_job, sockets.reply

    def post(self, address: str, envelope: Envelope) -> None:
        self._sockets.post(address, envelope, self._clock())

    def log(self, text: str) -> None:
        log.info("%s", text)

    def launch(self, step: Step) -> None:
        core = self._core
        self._executor.submit(step, core.layers_done, lambda result: core.step_done(result, self._clock()))

    def has_exited(self, peer: WorkerRef) -> bool:
        try:
            process = psutil.Process(peer.pid)
            return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


class WorkerLoop:
    def __init__(
        self, core: WorkerCore, executor: Executor, sockets: ControlSockets, shutdown: ShutdownConfig
    ) -> None:
        engine = executor.engine
        self._core, self._sockets, self._mailbox, self._clock = core, sockets, executor.mailbox, AwakeClock()
        self._driver = Driver(core, _RealPlatform(core, executor, sockets, self._clock), engine.depth)
        self._grammars = GrammarQueue(core, engine.grammars, self._mailbox, self._clock)
        engine.masks.on_ready = partial(self._mailbox.post, lambda: None)  # wakes the loop to plan a step
        self._watchdog = Watchdog(shutdown.watchdog_timeout, executor.cpu_seconds)
        self._drain_timeout = shutdown.drain_timeout
        self._drain_deadline: float | None = None
        self._running = True
        self.post = self._mailbox.post

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        poller, tick_due = zmq.Poller(), 0.0
        poller.register(self._sockets.listener, zmq.POLLIN)
        poller.register(self._mailbox.fd, zmq.POLLIN)
        while self._running:
            readable = dict(poller.poll(int(TICK_SECONDS * 1000)))
            if self._mailbox.fd in readable:
                self._mailbox.run()
            now = self._clock()
            if self._sockets.listener in readable:
                for session, message in self._sockets.receive():
                    if not self._grammars.defer(session, message):
                        self._core.handle(session, message, now)
            if now >= tick_due:
                tick_due = now + TICK_SECONDS
                self._tick(now)
            self._driver.pump(now)
        self._driver.say_goodbye()

    def _tick(self, now: float) -> None:
        core, scheduler = self._core, self._core.scheduler
        self._driver.tick(
            now, self._watchdog.is_stalled(bool(scheduler.in_flight), scheduler.counters.steps, now)
        )
        self._sockets.close_idle(now)
        if core.draining:
            self._drain_deadline = self._drain_deadline or now + self._drain_timeout
            if (core.drained and not self._grammars.deferred) or now > self._drain_deadline:
                log.info("exiting with %d requests left", len(core.attempts))
                self.stop()

"""Joins the dispatcher to the registry, the workers' sockets and the API, all on one event loop."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import zmq.asyncio
from msgspec.structs import replace

from pdserve.api.backend import Listener
from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused
from pdserve.common.messages import (
    Card,
    Drain,
    Flush,
    Flushed,
    GetCard,
    Profiled,
    StartProfile,
    StopProfile,
    ToRouter,
    ToWorker,
)
from pdserve.common.peers import Role, WorkerInfo, mismatch
from pdserve.common.request import Delta, Job, Timings
from pdserve.registry.directory import Directory
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.dispatch.driver import RouterDriver
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.server.connection import WorkerSession
from pdserve.router.server.multiprocess.aborts import SharedAborts
from pdserve.router.server.multiprocess.board import Board
from pdserve.router.server.quotas import Quotas
from pdserve.router.server.sglang_front import RoomPairing
from pdserve.router.server.spec import RouterSpec
from pdserve.router.workers.readiness import ClusterReadiness
from pdserve.router.workers.state import Worker

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
FLUSH_SECONDS = 10.0
MAX_SOCKETS = 8192  # a worker's session takes three, and ZeroMQ's default is 1,023

# Called several times a second, with the requests that have ended, the ITLs, and the notes.
Observer = Callable[[list[RoutedRequest], list[float], list[Note]], None]


class Router:
    def __init__(
        self, spec: RouterSpec, directory: Directory, clock: Callable[[], float], board: Board | None = None
    ) -> None:
        """The queue limit and the first readiness are those of all the processes on the `board`."""
        self._board = board or Board()
        self._quotas = Quotas(self._board)
        pairing = RoomPairing(spec.front) if spec.front else None
        self.dispatcher = Dispatcher(secrets.token_hex(6), spec.routing, spec.slo, pairing)
        self._driver = RouterDriver(self.dispatcher, self)
        self.observers: list[Observer] = []
        self._access = spec.access
        self._directory = directory
        self.clock = clock
        self._readiness = ClusterReadiness(spec.expected_workers)
        self._obstacle: str | None = "the router is starting"
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        # The first socket starts ZeroMQ's threads, which abort the process if no descriptor is free by then.
        self._context.socket(zmq.PAIR).close()
        self._sessions: dict[str, WorkerSession] = {}
        self._listeners: dict[str, Listener] = {}
        self._timings: dict[str, Timings] = {}
        self._card: ModelCard | None = None
        self._valid_cards: list[ModelCard] = []  # all that workers with this fingerprint have sent
        self._card_from: WorkerInfo | None = None
        self._card_asked: str | None = None
        # By number: the worker that was asked, and its answer, which is None if it leaves first.
        self._questions: dict[int, tuple[str, asyncio.Future[Flushed | Profiled | None]]] = {}
        self._question_numbers = itertools.count()
        self._aborts = SharedAborts(self._board)

    @property
    def obstacle(self) -> str | None:
        """Why no request can be served now, or None."""
        siblings = None if self._board.all_were_ready else "the router's other processes are starting"
        return self._obstacle or siblings

    @property
    def workers(self) -> dict[str, Worker]:
        return self.dispatcher.membership.workers

    @property
    def ready(self) -> list[Worker]:
        return self.dispatcher.membership.ready

    @property
    def card(self) -> ModelCard:
        if self._card is None:
            raise self._not_ready()
        return self._card

    @property
    def longest_request(self) -> int:
        sizes = (worker.info.longest_request for worker in self.ready)
        return max(sizes, default=self.card.context_length)

    def check_ready(self) -> None:
        if self._obstacle:
            raise self._not_ready()

    def start(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        self.check_ready()
        self._abort(self._aborts.take())  # first, so that an earlier abort cannot end these jobs
        self._fetch_card()  # drops the card if other workers have taken over since the last tick
        if any(job.card and job.card not in self._valid_cards for job, _ in jobs):
            raise Refused(503, "The served model changed while the request was being read. Send it again.")
        new = [job for job, _ in jobs]
        self._quotas.set_open(self.dispatcher.open_by_tenant)
        self._quotas.check(new)
        try:
            self.dispatcher.start(new, self.clock(), self._board.reserve(len(new)))
        finally:
            self._board.set_waiting(self.dispatcher.unanswered)
        self._quotas.started(new)
        self._listeners.update((job.id, listener) for job, listener in jobs)
        self._driver.flush_messages()

    def cancel(self, job_id: str, ending: Literal["cancelled", "stop"] = "cancelled") -> None:
        self._forget(job_id)
        self.dispatcher.cancel(job_id, ending)
        self._driver.flush_messages()

    def timings(self, job_id: str) -> Timings:
        return self._timings.get(job_id) or Timings()

    def drain(self, worker_id: str) -> None:
        self._check_known(worker_id)
        self._sessions[worker_id].send(Drain())

    def set_role(self, worker_id: str, role: Role | None) -> None:
        self._check_known(worker_id)
        worker = self.workers[worker_id]
        if worker.state != "ready":
            raise Refused(409, f"Worker {worker_id} is {worker.state}, so its role cannot change.")
        self.dispatcher.membership.set_role(worker, role)
        self._driver.flush_messages()

    def abort(self, rid: str | None) -> None:
        """End the request with this id, or with None all, in whichever of the router's processes it runs."""
        self._aborts.publish(rid)
        self._abort({rid})

    async def flush_caches(self) -> None:
        await self.ask_workers(Flush(0), FLUSH_SECONDS, "flushed its cache")

    async def ask_workers(
        self, message: Flush | StartProfile | StopProfile, seconds: float, what: str
    ) -> dict[str, Any]:
        """Send every ready worker the message, under a new number, and return the answers by worker id."""
        numbers = {worker.id: next(self._question_numbers) for worker in self.ready}
        answers = {worker_id: asyncio.get_running_loop().create_future() for worker_id in numbers}
        for worker_id, number in numbers.items():
            self._questions[number] = worker_id, answers[worker_id]
            self._sessions[worker_id].send(replace(message, number=number))
        try:
            async with asyncio.timeout(seconds):
                for worker_id, answer in answers.items():
                    if await answer is None:
                        raise Refused(503, f"Worker {worker_id} left before it confirmed that it {what}.")
        except TimeoutError:
            raise Refused(503, f"A worker did not confirm that it {what}.") from None
        finally:
            for number in numbers.values():
                del self._questions[number]
        return {worker_id: answer.result() for worker_id, answer in answers.items()}

    async def run(self) -> None:
        try:
            while True:
                self.tick()
                await asyncio.sleep(TICK_SECONDS)
        except Exception as error:
            log.critical("the router's main task has failed, so this process stops: %r", error)
            raise
        finally:
            for session in self._sessions.values():
                session.close()
            self._sessions.clear()
            self._context.destroy(linger=0)  # `term` would wait for ever for a socket left open

    def tick(self) -> None:
        now = self.clock()
        self._abort(self._aborts.take())
        self._driver.tick(self._directory.listing(), now)
        self._fetch_card()
        obstacle = self._readiness.obstacle(self.workers.values(), now)
        self._obstacle = obstacle or (None if self._card else "the model's description is on its way")
        self._board.heartbeat(is_ready=self._obstacle is None)

    # The driver's platform

    def connect(self, info: WorkerInfo) -> str | None:
        heard, broken = partial(self._heard, info.id), partial(self._broken, info.id)
        try:
            self._sessions[info.id] = WorkerSession(self._context, info.address, self._access, heard, broken)
        except (zmq.ZMQError, OSError) as error:  # the process has run out of file descriptors
            log.error("cannot open a session with worker %s, and will try again: %s", info.id, error)
            return f"the router could not open a socket ({error})"
        return None

    def disconnect(self, worker_id: str) -> None:
        if session := self._sessions.pop(worker_id, None):
            session.close()
        for asked, answer in self._questions.values():
            if asked == worker_id and not answer.done():
                answer.set_result(None)

    def send(self, messages: list[tuple[str, ToWorker]]) -> None:
        # Before a client can get a token, and send its next request to another process.
        self._board.set_waiting(self.dispatcher.unanswered)
        if self._board.siblings:
            self._quotas.set_open(self.dispatcher.open_by_tenant)
        for worker_id, message in messages:
            if session := self._sessions.get(worker_id):
                session.send(message)

    def deliver(self, job_id: str, delta: Delta, timings: Timings) -> None:
        if listener := self._listeners.get(job_id):
            self._timings[job_id] = timings
            try:
                listener(delta)
            except Exception:  # one reply's fault must not end the session that all others share
                log.exception("request %s failed in the API layer", job_id)
                self.cancel(job_id)
            if delta.finish or delta.failure:
                self._forget(job_id)

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(when - self.clock(), callback)

    def record(self, ended: list[RoutedRequest], itls: list[float], notes: list[Note]) -> None:
        for note in notes:
            log.info("%s", note.text)
        self._quotas.ended(ended)
        for observe in self.observers:
            observe(ended, itls, notes)

    def _abort(self, rids: set[str | None]) -> None:
        if rids:
            self.dispatcher.abort(rids)
            self._driver.flush()

    def _check_known(self, worker_id: str) -> None:
        if worker_id not in self._sessions:
            known = ", ".join(self._sessions) or "none"
            raise Refused(404, f"No worker has the id {worker_id!r}. Those here are: {known}.")

    def _fetch_card(self) -> None:
        ready = self.ready
        if not ready or any(worker.id == self._card_asked for worker in ready):
            return
        if self._card_from and mismatch(self._card_from, ready[0].info):
            self._card = self._card_from = None  # every worker was replaced, by those of another model
            self._valid_cards.clear()
        # A rolling update may change the chat template or the served name, and keep the fingerprint.
        if self._card_from is None or self._card_from.id not in self.workers:
            self._card_asked = ready[0].id
            self._sessions[ready[0].id].send(GetCard())

    def _heard(self, worker_id: str, message: ToRouter) -> None:
        if isinstance(message, Card):
            self._card, self._card_from = message.card, self.workers[worker_id].info
            self._card_asked = None
            if message.card not in self._valid_cards:
                self._valid_cards.append(message.card)
        elif isinstance(message, Flushed | Profiled):
            if (question := self._questions.get(message.number)) and not question[1].done():
                question[1].set_result(message)
        else:
            self.dispatcher.handle(worker_id, message, self.clock())
            self._driver.flush()

    def _broken(self, worker_id: str, reason: str) -> None:
        self._directory.mark_unreachable(worker_id)
        self.dispatcher.leave(worker_id, reason, self.clock())
        self._driver.flush()

    def _forget(self, job_id: str) -> None:
        self._listeners.pop(job_id, None)
        self._timings.pop(job_id, None)

    def _not_ready(self) -> Refused:
        return Refused(503, f"The cluster is not ready: {self._obstacle}.")

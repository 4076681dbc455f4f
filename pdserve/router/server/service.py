"""Joins the dispatchers to the registry, the workers' sockets and the API, all on one event loop."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import zmq.asyncio

from pdserve.api.backend import Listener, Served
from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused
from pdserve.common.messages import (
    Answer,
    Card,
    Drain,
    Flush,
    Question,
    Status,
    ToRouter,
    ToWorker,
)
from pdserve.common.peers import Role, WorkerInfo
from pdserve.common.request import Delta, Job, Timings
from pdserve.common.tenants import Tenant
from pdserve.registry.directory import Directory
from pdserve.router.adapters.names import AdapterNames
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.fleet.fleet import Fleet
from pdserve.router.fleet.version import ModelVersion
from pdserve.router.server.connection import WorkerSession
from pdserve.router.server.multiprocess.aborts import SharedAborts
from pdserve.router.server.multiprocess.board import Board
from pdserve.router.server.multiprocess.waiting import SharedWaiting
from pdserve.router.server.questions import NoAnswer, Questions
from pdserve.router.server.quotas import Quotas
from pdserve.router.server.sglang_front import RoomPairing
from pdserve.router.server.spec import RouterSpec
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
        self.fleet = Fleet(secrets.token_hex(6), spec.routing, spec.slo, self, spec.expected_workers, pairing)
        self.adapters = AdapterNames(self.fleet)
        self.observers: list[Observer] = []
        self._access = spec.access
        self._directory = directory
        self.clock = clock
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        # The first socket starts ZeroMQ's threads, which abort the process if no descriptor is free by then.
        self._context.socket(zmq.PAIR).close()
        self._sessions: dict[str, WorkerSession] = {}
        self._listeners: dict[str, Listener] = {}
        self._running_on: dict[str, ModelVersion] = {}  # by job
        self._timings: dict[str, Timings] = {}
        self.questions = Questions(lambda worker_id, question: self.send([(worker_id, question)]))
        self._aborts, self._waiting = SharedAborts(self._board), SharedWaiting(self._board)

    @property
    def obstacle(self) -> str | None:
        """Why no request can be served now, or None."""
        if obstacle := self.fleet.obstacle:
            return "; ".join(filter(None, [obstacle, self._directory.problem]))
        return None if self._board.all_were_ready else "the router's other processes are starting"

    @property
    def workers(self) -> dict[str, Worker]:
        return {id: worker for each in self.fleet.versions for id, worker in each.membership.workers.items()}

    @property
    def ready(self) -> list[Worker]:
        return [worker for version in self.fleet.versions for worker in version.membership.ready]

    @property
    def card(self) -> ModelCard:
        """That of the first model."""
        if not (served := self.served()):
            raise Refused(503, f"The cluster is not ready: {self.fleet.obstacle}.")
        return served[0].card

    def served(self, tenant: Tenant | None = None) -> list[Served]:
        versions = (each for model in self.fleet.usable_by(tenant) for each in model.versions.values())
        models = [Served(each.card, each.longest_request) for each in versions if each.card]
        return models + self.adapters.served(tenant)

    def resolve(self, name: str | None, tenant: Tenant | None = None) -> Served:
        return self.adapters.resolve(name, self.clock(), tenant)

    def check_ready(self) -> None:
        if obstacle := self.fleet.obstacle:
            raise Refused(503, f"The cluster is not ready: {obstacle}.")

    def start(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        new = [job for job, _ in jobs]
        self._abort(self._aborts.take())  # first, so that an earlier abort cannot end these jobs
        model, version = self.fleet.owner(new[0].card or self.card)
        model.check_open(version)
        self._quotas.set_open(self._open_jobs)
        if new[0].tenant and new[0].tenant.tokens_per_minute:  # charge the replies that have just ended
            for each in list(self.fleet.versions):
                each.driver.flush_records()
        self._quotas.check(new)
        elsewhere = (
            self._board.reserve(model.given_name, len(new)) + model.unanswered - version.dispatcher.unanswered
        )
        try:
            version.dispatcher.start(
                new,
                self.clock(),
                elsewhere,
                lambda: self._waiting.elsewhere(model.given_name) + model.unanswered_by_kind(without=version),
            )
        finally:
            self._board.set_waiting(model.given_name, model.unanswered)
        self._quotas.started(new)
        self._listeners.update((job.id, listener) for job, listener in jobs)
        self._running_on.update((job.id, version) for job in new)
        version.driver.flush_messages()

    def cancel(self, job_id: str, ending: Literal["cancelled", "stop"] = "cancelled") -> None:
        if version := self._running_on.get(job_id):
            self._forget(job_id)
            version.dispatcher.cancel(job_id, ending)
            version.driver.flush_messages()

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
        version = self.fleet.version_of(worker_id)
        version.membership.set_role(worker, role)
        version.driver.flush_messages()

    def abort(self, rid: str | None) -> None:
        """End the request with this id, or with None all, in whichever of the router's processes it runs."""
        self._aborts.publish(rid)
        self._abort({rid})

    async def flush_caches(self) -> None:
        await self.ask_workers(Flush(0), FLUSH_SECONDS, "flushed its cache")

    async def ask_workers(self, question: Question, seconds: float, what: str) -> dict[str, Any]:
        """Every ready worker's answer, by its id. `questions.ask` chooses workers, and never raises."""
        answers = await self.questions.ask([worker.id for worker in self.ready], question, seconds)
        for worker_id, answer in answers.items():
            if isinstance(answer, NoAnswer):
                raise Refused(503, f"Worker {worker_id} did not confirm that it {what}: {answer.error}.")
        return answers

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
        self._abort(self._aborts.take())
        self.fleet.tick(self._directory.listing(), self.clock())
        self.adapters.tick(self.clock())
        if not any(self.fleet.versions):
            self.record([], [], [])  # refusals are counted before any worker has joined, too
        self._waiting.publish({model.given_name: model.unanswered_by_kind() for model in self.fleet.models})
        self._board.heartbeat(is_ready=self.fleet.obstacle is None)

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
        self.questions.left(worker_id)

    def send(self, messages: list[tuple[str, ToWorker]]) -> None:
        # Before a client can get a token, and send its next request to another process.
        if self._board.siblings:
            for model in self.fleet.models:
                self._board.set_waiting(model.given_name, model.unanswered)
            self._quotas.set_open(self._open_jobs)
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
        for version in list(self.fleet.versions) if rids else ():
            version.dispatcher.abort(rids)
            version.driver.flush()

    def _open_jobs(self, tenant: str) -> int:
        return sum(version.dispatcher.open_by_tenant[tenant] for version in self.fleet.versions)

    def _check_known(self, worker_id: str) -> None:
        if worker_id not in self._sessions:
            known = ", ".join(self._sessions) or "none"
            raise Refused(404, f"No worker has the id {worker_id!r}. Those here are: {known}.")

    def _heard(self, worker_id: str, message: ToRouter) -> None:
        version = self.fleet.version_of(worker_id)
        if isinstance(message, Card):
            version.take_card(worker_id, message.card)
        elif isinstance(message, Answer):
            self.questions.answered(message)
        else:
            version.dispatcher.handle(worker_id, message, self.clock())
            if isinstance(message, Status):  # or /health could vouch for new workers with the old card
                version.refresh_card()
            version.driver.flush()

    def _broken(self, worker_id: str, reason: str) -> None:
        self._directory.mark_unreachable(worker_id)
        version = self.fleet.version_of(worker_id)
        version.dispatcher.leave(worker_id, reason, self.clock())
        version.driver.flush()

    def _forget(self, job_id: str) -> None:
        self._listeners.pop(job_id, None)
        self._running_on.pop(job_id, None)
        self._timings.pop(job_id, None)

"""The router without its sockets or clock: it owns every request, and keeps its token log.

A request is given to a *source*, which computes it, and usually to a *target*, which takes it over
after a hand-off. Each of these legs has its own attempt number. Tokens are accepted by position, so a
repeated one does nothing, and a leg that has been dropped is not heard at all. When the leg that holds
the request is lost, the log is submitted again elsewhere: the client sees a pause, and no other sign.

The driver calls `join`, `leave`, `handle` and `tick`, and after each call empties `messages` and `deltas`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve.common.config import RoutingConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import (
    Cancel,
    Export,
    Frame,
    Import,
    Output,
    Ping,
    Redirect,
    Status,
    Submit,
    ToWorker,
)
from pdserve.common.peers import WorkerInfo, mismatch
from pdserve.common.request import Delta, Failure, Job, Timings
from pdserve.router.fleet import Worker
from pdserve.router.placement import Placement, choose_target, place

PING_INTERVAL = 0.25
HOMELESS_TIMEOUT = 30.0  # seconds that a started request waits for any worker at all


@dataclass(eq=False)
class _Leg:
    worker: Worker
    attempt: int
    key: str = ""  # of the hand-off that a target waits for
    prompt_tokens: int = 0  # what it adds to its worker's load
    decode_tokens: int = 0


@dataclass(eq=False)
class _Request:
    job: Job
    generated: list[int] = field(default_factory=list)
    source: _Leg | None = None
    target: _Leg | None = None
    retries: int = 0
    homeless_since: float = 0.0
    timings: Timings = field(default_factory=Timings)

    @property
    def size(self) -> int:
        return len(self.job.prompt) + self.job.sampling.max_tokens


class Dispatcher:
    def __init__(self, name: str, config: RoutingConfig) -> None:
        self.workers: dict[str, Worker] = {}
        self.messages: list[tuple[str, ToWorker]] = []  # by worker id
        self.deltas: list[tuple[str, Delta, Timings]] = []  # by job id
        self.notes: list[str] = []  # for the log
        self._name = name  # keeps the hand-off keys of different routers apart
        self._config = config
        self._requests: dict[str, _Request] = {}
        self._homeless: dict[str, _Request] = {}
        self._unanswered = 0  # requests with no token yet
        self._attempts = itertools.count(1)
        self._ping_due = 0.0

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state == "ready"]

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def start(self, jobs: Sequence[Job]) -> None:
        """Start all of the jobs, or raise Refused and start none."""
        if not self.ready:
            raise Refused(503, "no worker is ready")
        if self._unanswered and self._unanswered + len(jobs) > self._config.max_queued_requests:
            raise Refused(429, f"{self._unanswered} requests are already waiting: try again shortly")
        requests = [_Request(job) for job in jobs]
        longest = max(worker.info.longest_request for worker in self.ready)
        for request in requests:
            if request.size > longest:
                raise Refused(400, f"prompt and reply need {request.size} tokens, but the limit is {longest}")
            if request.job.id in self._requests:
                raise Refused(400, f"a request with the id {request.job.id} is already running")
        placement, previous = None, None
        for request in requests:
            job = request.job
            # The samples of one prompt go together, so that they share its prefill.
            is_sibling = previous and job.sampling.has_siblings and previous.job.prompt == job.prompt
            if not (is_sibling and previous and previous.size == request.size):
                placement = self._place(request)
            assert placement
            self._requests[job.id] = previous = request
            self._unanswered += 1
            self._submit(request, placement)

    def cancel(self, job_id: str) -> None:
        if request := self._requests.get(job_id):
            self._close(request)

    def join(self, info: WorkerInfo, now: float) -> Worker:
        """Add a worker that the registry lists. It is refused if it differs from those already here."""
        if info.id in self.workers:
            return self.workers[info.id]
        others = (other for other in self.workers.values() if other.state != "refused")
        problem = next((found for other in others if (found := mismatch(other.info, info))), None)
        worker = self.workers[info.id] = Worker(info, now, "refused" if problem else "connecting", problem)
        if problem:
            self.notes.append(f"worker {info.id} is refused: {problem}")
        else:
            self._ping(worker)
        return worker

    def leave(self, worker_id: str, reason: str, now: float) -> None:
        """Forget a worker whose connection has broken, and move its requests."""
        if worker := self.workers.pop(worker_id, None):
            self.notes.append(f"worker {worker_id} has left: {reason}")
            self._evacuate(worker, reason, now)

    def handle(self, worker_id: str, message: Frame | Status, now: float) -> None:
        worker = self.workers.get(worker_id)
        if worker is None or worker.state == "refused":
            return
        if isinstance(message, Frame):
            for output in message.outputs:
                self._accept(worker, output, now)
        elif message.id != worker_id:
            self.leave(worker_id, f"{message.id} now answers at its address", now)
        else:
            worker.report(message, now)
            if worker.state != "ready":
                worker.state, worker.problem = "ready", None
                self.notes.append(f"{worker.info.role} worker {worker_id} is ready at {worker.info.address}")
                self._ping_due = now  # so that its partners link to it at once
        worker.heard_at = now

    def tick(self, now: float) -> None:
        pinging = now >= self._ping_due
        if pinging:
            self._ping_due = now + PING_INTERVAL
        for worker in list(self.workers.values()):
            if worker.state == "refused":
                continue
            if now - worker.heard_at > self._config.worker_timeout and worker.state != "unresponsive":
                worker.state, worker.problem = "unresponsive", f"it does not answer at {worker.info.address}"
                self.notes.append(f"worker {worker.id} is passed over: {worker.problem}")
                self._evacuate(worker, worker.problem, now)
            if pinging:
                self._ping(worker)
        for request in list(self._homeless.values()):
            if placement := self._place(request):
                del self._homeless[request.job.id]
                self._submit(request, placement)
            elif now - request.homeless_since > HOMELESS_TIMEOUT:
                self._fail(request, 503, "no worker is left that can continue the request")

    def _ping(self, worker: Worker) -> None:
        is_prefill = worker.info.role == "prefill"
        partners = (
            [other.info.ref for other in self.ready if other.info.role == "decode"] if is_prefill else []
        )
        self.messages.append((worker.id, Ping(partners)))

    def _fitting(self, request: _Request) -> list[Worker]:
        return [worker for worker in self.ready if request.size <= worker.info.longest_request]

    def _place(self, request: _Request) -> Placement | None:
        return place(self._fitting(request), request.job.sampling.max_tokens - len(request.generated) > 1)

    def _submit(self, request: _Request, placement: Placement) -> None:
        export = self._add_target(request, placement.target) if placement.target else None
        request.source = self._add_leg(request, placement.source, next(self._attempts), export)
        self._charge(
            request.source, len(request.job.prompt) + len(request.generated), 0 if export else request.size
        )

    def _add_target(self, request: _Request, worker: Worker) -> Export:
        attempt = next(self._attempts)
        key = f"{self._name}/{attempt}"
        request.target = self._add_leg(request, worker, attempt, Import(key))
        request.target.key = key
        self._charge(request.target, 0, request.size)
        return Export(key, worker.info.ref)

    def _add_leg(
        self, request: _Request, worker: Worker, attempt: int, handoff: Export | Import | None
    ) -> _Leg:
        job, sampling, tokens = request.job, request.job.sampling, request.job.prompt
        if request.generated:
            sampling, tokens = replace(sampling, score_prompt_from=None), tokens + request.generated
        self.messages.append((worker.id, Submit(job.id, attempt, tokens, len(job.prompt), sampling, handoff)))
        worker.requests.add(job.id)
        return _Leg(worker, attempt)

    @staticmethod
    def _charge(leg: _Leg, prompt_tokens: int, decode_tokens: int) -> None:
        leg.worker.prompt_tokens += prompt_tokens - leg.prompt_tokens
        leg.worker.decode_tokens += decode_tokens - leg.decode_tokens
        leg.prompt_tokens, leg.decode_tokens = prompt_tokens, decode_tokens

    def _drop(self, request: _Request, leg: _Leg | None, cancel: bool = True) -> None:
        """Stop listening to a leg. `cancel` is false if its worker has already ended it."""
        if leg is None:
            return
        self._charge(leg, 0, 0)
        leg.worker.requests.discard(request.job.id)
        if cancel and leg.worker.id in self.workers:
            self.messages.append((leg.worker.id, Cancel(request.job.id, leg.attempt)))
        if leg is request.source:
            request.source = None
        else:
            request.target = None

    def _accept(self, worker: Worker, output: Output, now: float) -> None:
        request = self._requests.get(output.request)
        if request is None:
            return
        leg = (
            request.source if request.source and request.source.attempt == output.attempt else request.target
        )
        if leg is None or leg.attempt != output.attempt or leg.worker is not worker:
            return
        if output.tokens:
            self._log_tokens(request, leg, output, now)
        elif output.event == "error":
            self._fail(request, 400, output.detail)
        elif output.event == "lost":
            self._lose(request, leg, output.detail, now)
        elif output.event == "handed_off":
            self._drop(request, leg, cancel=False)
            if not request.target or request.target.key != output.detail:
                self._retry(request, "it was handed to a worker that had been given up", now)
        elif output.event == "kept" and request.target and request.target.key == output.detail:
            self._drop(request, request.target)
            self._charge(leg, leg.prompt_tokens, request.size)

    def _log_tokens(self, request: _Request, leg: _Leg, output: Output, now: float) -> None:
        if leg is request.target:  # it has accepted the commit, so the source has let go
            self._drop(request, request.source, cancel=False)
            request.source, request.target = leg, None
        elif leg.prompt_tokens:
            self._charge(leg, 0, leg.decode_tokens)
        known = len(request.job.prompt) + len(request.generated) - output.position
        if known < 0:
            return self._retry(request, f"tokens from {leg.worker.id} went missing", now)
        if output.timings and (not request.generated or request.timings.first_decode_ms is None):
            request.timings = output.timings
        tokens = output.tokens[known:] if known else output.tokens
        if not tokens:
            return
        delta = Delta(tokens, output.logprobs and output.logprobs[known:])
        if not request.generated:
            delta.prompt = output.prompt
            self._unanswered -= 1
        request.generated += tokens
        self.deltas.append((request.job.id, delta, request.timings))
        if output.event == "stop" or output.event == "length":
            delta.finish = output.event
            self._drop(request, leg, cancel=request.target is not None)
            self._close(request)

    def _lose(self, request: _Request, leg: _Leg, reason: str, now: float) -> None:
        source = request.source
        if leg is source or source is None:
            return self._retry(request, f"{leg.worker.id}: {reason}", now)
        # The source still has the KV: it sends that elsewhere, or else decodes.
        self._drop(request, leg)
        others = [worker for worker in self._fitting(request) if worker is not leg.worker]
        moved = leg.worker not in self.ready
        target = choose_target(source.worker, others) if moved else None
        export = self._add_target(request, target) if target else None
        self._charge(source, source.prompt_tokens, 0 if export else request.size)
        self.messages.append((source.worker.id, Redirect(request.job.id, source.attempt, export)))

    def _retry(self, request: _Request, reason: str, now: float) -> None:
        self._drop(request, request.source)
        self._drop(request, request.target)
        request.retries += 1
        if request.retries > self._config.max_retries:
            return self._fail(
                request, 502, f"the request failed on {request.retries} attempts, last on {reason}"
            )
        self.notes.append(f"request {request.job.id} continues elsewhere after {reason}")
        if placement := self._place(request):
            self._submit(request, placement)
        else:
            request.homeless_since, self._homeless[request.job.id] = now, request

    def _evacuate(self, worker: Worker, reason: str, now: float) -> None:
        for job_id in sorted(worker.requests):
            request = self._requests[job_id]
            leg = request.source if request.source and request.source.worker is worker else request.target
            assert leg
            self._lose(request, leg, reason, now)

    def _fail(self, request: _Request, status: int, message: str) -> None:
        self.deltas.append((request.job.id, Delta([], failure=Failure(status, message)), request.timings))
        self._close(request)

    def _close(self, request: _Request) -> None:
        self._drop(request, request.source)
        self._drop(request, request.target)
        self._unanswered -= not request.generated
        self._homeless.pop(request.job.id, None)
        del self._requests[request.job.id]

"""The router without its sockets or clock: it owns every request, and keeps its token log.

A request queues here until there is room to decode it. It is then given to a *source*, which computes
it, and usually to a *target*, which takes it over after a hand-off. Tokens are accepted by position, so
a repeated one does nothing, and an assignment that has been dropped is not heard at all. When the worker
that holds a request is lost, the log is submitted again elsewhere: the client sees only a pause. A
draining worker's requests are given a target in mid-reply, and move with their KV.

A request stays with the weights that it began with. If workers with other weights take over, it fails.

The roster keeps the workers' states. What both decide goes into the outbox.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from pdserve.common.config.routing import RoutingConfig
from pdserve.common.config.slo import SloConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import AttemptOutput, Cancel, Export, Frame, Import, Redirect, Status, Submit
from pdserve.common.peers import WorkerInfo, mismatch
from pdserve.common.request import Delta, Failure, Job
from pdserve.router.dispatch.crashes import CrashBudget
from pdserve.router.dispatch.outbox import Note, Outbox
from pdserve.router.dispatch.queue import RequestQueue
from pdserve.router.dispatch.requests import Assignment, RoutedRequest
from pdserve.router.placement.placer import Placement, Placer, choose_drain_target, choose_target
from pdserve.router.placement.roles import RolePlanner
from pdserve.router.placement.slo import SloTargets
from pdserve.router.workers.membership import Membership
from pdserve.router.workers.state import Worker

MOVE_INTERVAL = 0.5  # between attempts to move one request


class Dispatcher:
    def __init__(self, name: str, config: RoutingConfig, slo: SloConfig | None = None) -> None:
        self.outbox = Outbox()
        self.requests: dict[str, RoutedRequest] = {}
        self.unanswered = 0  # requests with no token yet
        self._name = name  # keeps the hand-off keys of different routers apart
        self._config = config
        self._slo = targets = SloTargets.of(config, slo or SloConfig())
        self._placer = Placer(name, config, targets)
        roles = RolePlanner(name, self._placer.costs) if "roles" in targets.uses else None
        self.membership = Membership(config, roles, self.outbox)
        self.queue = RequestQueue(self._placer, config.max_retries)
        self._serving: WorkerInfo | None = None  # a worker with the fingerprint that all requests began with
        self._withholding: dict[RoutedRequest, None] = {}
        self._numbers = itertools.count(1)

    def start(self, jobs: Sequence[Job], now: float) -> None:
        """Start all of one HTTP request's jobs, or raise Refused and start none."""
        if not self.membership.ready:
            raise Refused(503, "No worker is ready.")
        if self.unanswered and self.unanswered + len(jobs) > self._config.max_queued_requests:
            raise Refused(429, f"{self.unanswered} requests are already waiting: try again shortly.")
        budget = CrashBudget(self._config.max_retries) if len(jobs) > 1 else None
        requests = [RoutedRequest(job, next(self._numbers), now, budget=budget) for job in jobs]
        longest = max(worker.info.longest_request for worker in self.membership.ready)
        for request in requests:
            if request.size > longest:
                raise Refused(
                    400, f"Prompt and reply need {request.size} tokens, but the limit is {longest}."
                )
            if request.job.id in self.requests:
                raise Refused(400, f"A request with the id {request.job.id} is already running.")
        for request in requests:
            self.requests[request.job.id] = request
            self.unanswered += 1
            self._enqueue(request)
        self._dispatch(now)

    def cancel(self, job_id: str, ending: Literal["cancelled", "stop"] = "cancelled") -> None:
        """`ending` is for the record: the API layer also cancels a reply that has reached a stop string."""
        if request := self.requests.get(job_id):
            request.ending = ending
            self._close(request)

    def leave(self, worker_id: str, reason: str, now: float) -> None:
        """Forget a worker, and move its requests."""
        if worker := self.membership.remove(worker_id, reason):
            self._evacuate(worker, reason, now)
            self._dispatch(now)

    def handle(self, worker_id: str, message: Frame | Status, now: float) -> None:
        worker = self.membership.workers.get(worker_id)
        if worker is None:
            return
        worker.heard_at = now
        if worker.state == "refused":
            return
        if isinstance(message, Frame):
            for output in message.outputs:
                self._accept(worker, output, now)
        elif message.id != worker_id:
            self.leave(worker_id, f"{message.id} now answers at its address", now)
        else:
            self._check_fingerprint(worker)
            self.membership.report(worker, message, now)
            self._follow_state(worker, now)
        self._dispatch(now)

    def tick(self, now: float) -> None:
        self.release_due(now)
        for worker in self.membership.time_out(now):
            self._follow_state(worker, now)
        for worker in self.membership.workers.values():
            if worker.state == "draining":
                self._move_off(worker, now)
        if self.membership.ping_if_due(now):
            self._review(now)
        self._dispatch(now)

    @property
    def release_at(self) -> float | None:
        """When `release_due` must be called. A tick could come too late for a first token's limit."""
        return min(map(self._slo.latest_release, self._withholding)) if self._withholding else None

    def release_due(self, now: float) -> None:
        for request in [each for each in self._withholding if now >= self._slo.latest_release(each)]:
            self._release(request, now)

    def _review(self, now: float) -> None:
        ready = self.membership.ready
        for request in self.queue.stranded(ready, self._config.failover_timeout, now):
            self._fail(request, 503, "No worker is left that can continue the request.")
        self.queue.promote_overdue(now)
        self._placer.costs.learn(ready)
        self.membership.review_roles(now)

    # Taking requests off a worker

    def _check_fingerprint(self, worker: Worker) -> None:
        """The roster admits another fingerprint only after every worker with the old one has left.

        From then on it refuses the old one, so there is nothing for the open requests to wait for.
        """
        if self._serving and self._serving.fingerprint != worker.info.fingerprint:
            message = (
                "The workers that began this request are gone, and those that replaced them serve another "
                f"model ({mismatch(self._serving, worker.info)}). Send the request again."
            )
            for request in list(self.requests.values()):
                self._fail(request, 503, message)
        self._serving = worker.info

    def _follow_state(self, worker: Worker, now: float) -> None:
        self.queue.may_move = True
        if worker.state == "unresponsive":
            self._evacuate(worker, worker.problem or worker.state, now)

    def _evacuate(self, worker: Worker, reason: str, now: float) -> None:
        self._count_crash(worker, reason)
        for job_id in sorted(worker.requests):
            request = self.requests[job_id]
            held = request.source if request.source and request.source.worker is worker else request.target
            assert held
            self._lose(request, held, reason, now)

    def _count_crash(self, worker: Worker, reason: str) -> None:
        """Once for each HTTP request, however many of its jobs the worker held."""
        budgets = {request.budget for request in self.requests.values() if request.budget}
        for budget in budgets:
            budget.count_crash(worker)
        if spent := {budget for budget in budgets if budget.crashes > self._config.max_retries}:
            for request in [each for each in self.requests.values() if each.budget in spent]:
                self._give_up(request, worker, reason)

    def _move_off(self, worker: Worker, now: float) -> None:
        """A hand-off that is under way, in either direction, is left to finish first."""
        for job_id in sorted(worker.requests):
            request = self.requests[job_id]
            if request.target or now < request.move_due:
                continue
            request.move_due = now + MOVE_INTERVAL
            if refuge := choose_drain_target(worker, request.usable(self.membership.ready)):
                self._redirect(request, refuge, now)
                text = f"request {job_id} moves from {worker.id} to {refuge.id}"
                self.outbox.notes.append(Note("moved", text, worker.id, job_id))

    # Placing requests

    def _enqueue(self, request: RoutedRequest) -> None:
        self.queue.add(request)

    def _dispatch(self, now: float) -> None:
        if self.queue.may_move:
            for request, placement in self.queue.place(self.membership.ready, now):
                request.placed_at = request.placed_at or now
                self._submit(request, placement, now)

    def _submit(self, request: RoutedRequest, placement: Placement, now: float) -> None:
        export = self._add_target(request, placement.target, now) if placement.target else None
        request.source = self._assign(request, placement.source, next(self._numbers), export, now)
        self._placer.placed(request, request.source.attempt, placement, now)
        request.source.charge(request.known, 0 if export else request.footprint)

    def _add_target(self, request: RoutedRequest, worker: Worker, now: float) -> Export:
        attempt = next(self._numbers)
        key = f"{self._name}/{attempt}"
        request.target = self._assign(request, worker, attempt, Import(key), now)
        request.target.key = key
        request.target.charge(0, request.footprint)
        return Export(key, worker.info.ref)

    def _assign(
        self,
        request: RoutedRequest,
        worker: Worker,
        attempt: int,
        handoff: Export | Import | None,
        now: float,
    ) -> Assignment:
        job, sampling, tokens = request.job, request.job.sampling, request.job.prompt
        if request.generated:
            sampling, tokens = replace(sampling, score_prompt_from=None), tokens + request.generated
        submit = Submit(
            job.id, attempt, tokens, len(job.prompt), sampling, handoff, self._slo.limits(request, now)
        )
        self.outbox.messages.append((worker.id, submit))
        worker.requests.add(job.id)
        if request.budget:
            request.budget.add(worker)
        is_last = request.is_on_last_attempt(self._config.max_retries)
        worker.last_attempts += is_last
        return Assignment(worker, attempt, is_last_attempt=is_last)

    def _redirect(self, request: RoutedRequest, target: Worker | None, now: float) -> None:
        """The source has the KV: it sends that to `target`, or with None decodes."""
        source = request.source
        assert source
        export = self._add_target(request, target, now) if target else None
        source.charge(source.prompt_tokens, 0 if export else request.footprint)
        self.outbox.messages.append((source.worker.id, Redirect(request.job.id, source.attempt, export)))

    def _drop(self, request: RoutedRequest, held: Assignment | None, cancel: bool = True) -> None:
        """Stop listening to an assignment. `cancel` is false if its worker has already ended it."""
        if held is None:
            return
        held.charge(0, 0)
        self.queue.may_move = True
        held.worker.requests.discard(request.job.id)
        held.worker.last_attempts -= held.is_last_attempt
        cancel = cancel and held.worker.id in self.membership.workers
        if request.budget:
            request.budget.remove(held.worker, cancel)
        if cancel:
            self.outbox.messages.append((held.worker.id, Cancel(request.job.id, held.attempt)))
        if held is request.source:
            request.source = None
        else:
            request.target = None

    # What workers say of requests

    def _accept(self, worker: Worker, output: AttemptOutput, now: float) -> None:
        request = self.requests.get(output.request)
        if request is None:
            return
        held = (
            request.source if request.source and request.source.attempt == output.attempt else request.target
        )
        if held is None or held.attempt != output.attempt or held.worker is not worker:
            return
        if output.tokens:
            self._log_tokens(request, held, output, now)
        elif output.event == "error":
            self._fail(request, 400, output.detail)
        elif output.event == "failed":  # not retried: every worker has the same weights
            self._fail(request, 500, output.detail)
        elif output.event == "lost":
            self._lose(request, held, output.detail, now)
        elif output.event == "handed_off":
            self._drop(request, held, cancel=False)
            if not request.target or request.target.key != output.detail:
                self._retry(request, worker, "the worker that it was handed to had been given up")
        elif output.event == "kept" and request.target and request.target.key == output.detail:
            self._drop(request, request.target)
            held.charge(held.prompt_tokens, request.footprint)
            self.outbox.notes.append(
                Note("kept", f"request {output.request} stays on {worker.id}", worker.id, output.request)
            )

    def _log_tokens(
        self, request: RoutedRequest, held: Assignment, output: AttemptOutput, now: float
    ) -> None:
        if held is request.target:  # it has accepted the commit, so the source has let go
            self._drop(request, request.source, cancel=False)
            request.source, request.target = held, None
        elif held.prompt_tokens:
            held.charge(0, held.decode_tokens)
            self.queue.may_move = True
        repeated = request.known - output.position
        if repeated < 0:
            return self._retry(request, held.worker, "some of its tokens went missing")
        if output.timings and request.timings.first_decode_ms is None:
            waited = ((request.placed_at or now) - request.arrived_at) * 1000
            request.timings = replace(output.timings, queue_ms=(output.timings.queue_ms or 0) + waited)
        tokens = output.tokens[repeated:] if repeated else output.tokens
        if not tokens:
            return
        delta = Delta(tokens, output.logprobs and output.logprobs[repeated:])
        if request.generated:
            if request.withheld:
                self._release(request, now)
            self.outbox.itls.append(gap := now - request.last_token_at)
            request.max_itl, request.last_token_at = max(request.max_itl, gap), now
            self.outbox.deltas.append((request.job.id, delta, request.timings))
        else:
            delta.prompt, request.withheld = output.prompt, delta
            request.cached_tokens = output.prompt.cached_tokens if output.prompt else 0
            self.unanswered -= 1
            self._withholding[request] = None
            # The wait for the second token is the hand-off's. Before the first, there is time to spare.
            hides_handoff = "hold" in self._slo.uses and request.target
            if output.event or not hides_handoff or now >= self._slo.latest_release(request):
                self._release(request, now)
        request.generated += tokens
        if output.event == "stop" or output.event == "length":
            delta.finish = request.ending = output.event
            self._drop(request, held, cancel=request.target is not None)
            self._close(request)

    def _release(self, request: RoutedRequest, now: float) -> None:
        """Pass the first token on."""
        assert request.withheld
        self.outbox.deltas.append((request.job.id, request.withheld, request.timings))
        request.withheld, request.first_token_at, request.last_token_at = None, now, now
        del self._withholding[request]

    def _lose(self, request: RoutedRequest, held: Assignment, reason: str, now: float) -> None:
        if held is request.source or request.source is None:
            return self._retry(request, held.worker, reason)
        self._drop(request, held)
        # A target that is alive and turned the hand-off down would only be chosen again and again.
        is_gone = held.worker not in self.membership.ready
        self._redirect(
            request,
            choose_target(request.source.worker, request.usable(self.membership.ready)) if is_gone else None,
            now,
        )

    def _retry(self, request: RoutedRequest, worker: Worker, reason: str) -> None:
        self._drop(request, request.source)
        self._drop(request, request.target)
        request.retries += not worker.is_draining
        if request.retries > self._config.max_retries:
            return self._give_up(request, worker, reason)
        text = f"request {request.job.id} leaves {worker.id} after {len(request.generated)} tokens: {reason}"
        self.outbox.notes.append(Note("failover", text, worker.id, request.job.id))
        self._enqueue(request)

    def _give_up(self, request: RoutedRequest, worker: Worker, reason: str) -> None:
        attempts = self._config.max_retries + 1
        message = f"The request failed on {attempts} attempts, the last on {worker.id}: {reason}."
        self._fail(request, 502, message)

    def _fail(self, request: RoutedRequest, status: int, message: str) -> None:
        if request.withheld:
            self.outbox.deltas.append((request.job.id, request.withheld, request.timings))
        request.ending, request.failure = "failed", Failure(status, message)
        self.outbox.deltas.append((request.job.id, Delta([], failure=request.failure), request.timings))
        self._close(request)

    def _close(self, request: RoutedRequest) -> None:
        if not request.source and not request.target:
            self.queue.discard(request)
        self._drop(request, request.source)
        self._drop(request, request.target)
        self._withholding.pop(request, None)
        self.unanswered -= not request.generated
        self.outbox.ended.append(self.requests.pop(request.job.id))

"""The router's logic, without sockets or a clock: it owns every request and keeps its token log.

A request queues here until there is room to decode it. It is then given to a *source*, which computes it,
and usually to a *target*, which takes it over after a hand-off. `states.py` lists the legal transitions.

Tokens are accepted by position, so a repeated one does nothing, and output from a dropped assignment is
ignored. When a worker is lost, the token log is submitted again elsewhere. A draining worker's requests
are given a target in mid-reply, and move with their KV.

A request stays with the weights that it began with. If workers with other weights take over, it fails,
unless a trainer has paused generation to update them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Literal, Protocol

from msgspec.structs import replace

from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import AttemptOutput, Export, Frame, Import, Status
from pdserve.common.peers import WorkerInfo, mismatch
from pdserve.common.request import Delta, Failure, Job
from pdserve.common.tenants import Flow
from pdserve.common.updates import WeightsStatus
from pdserve.router.dispatch.assigner import Assigner
from pdserve.router.dispatch.images import check_image_memory
from pdserve.router.dispatch.job_group import JobGroup
from pdserve.router.dispatch.outbox import Note, Outbox
from pdserve.router.dispatch.queue import RequestQueue
from pdserve.router.dispatch.replies import ReplyStreams
from pdserve.router.dispatch.requests import Assignment, RoutedRequest
from pdserve.router.dispatch.unanswered import Kind, Unanswered
from pdserve.router.placement.cost_model import CostModel
from pdserve.router.placement.placer import Placement, Placer, choose_drain_target, choose_target
from pdserve.router.placement.roles import RolePlanner
from pdserve.router.placement.slo import SloTargets
from pdserve.router.workers.membership import Membership
from pdserve.router.workers.state import Worker

MOVE_INTERVAL = 0.5  # between attempts to move one request
SHED = (
    "The queue is full, and this request gave way to one with a higher priority, or to a tenant with fewer "
    "waiting: try again shortly."
)
UPDATED = "The weights were updated in mid-reply, with no pause before it. Send the request again."


class ExternalPairing(Protocol):
    """Hand-offs that another router has arranged. This dispatcher then has only one worker."""

    def handoff_for(self, job: Job) -> Export | Import | None:
        """None for an ordinary job. Raises Refused."""

    def translate(self, worker_id: str, frame: Frame, dispatcher: "Dispatcher") -> Iterator[AttemptOutput]:
        """The worker's outputs, as the dispatcher should see them."""


class Dispatcher:
    def __init__(
        self, name: str, config: RoutingConfig, slo: SloConfig, pairing: ExternalPairing | None = None
    ) -> None:
        self.outbox = Outbox()
        self.requests: dict[str, RoutedRequest] = {}
        self.open_by_tenant: Counter[str] = Counter()
        self._unanswered = Unanswered()
        self._name = name  # keeps the hand-off keys of different routers apart
        self._config, self._pairing = config, pairing
        targets = SloTargets.of(config, slo)
        costs = CostModel(targets)
        roles = RolePlanner(name, costs) if "roles" in targets.uses else None
        self.membership = Membership(config, roles, self.outbox)
        self._placer = Placer(name, config, targets, costs, self.membership.workers)
        self.queue = RequestQueue(self._placer, config.max_retries)
        self._serving: WorkerInfo | None = None  # a worker with the fingerprint that all requests began with
        self._may_place = False  # the queue or the room for it has changed, which most tokens do not do
        self._numbers = itertools.count(1)
        self._replies = ReplyStreams(targets, self.outbox)
        self._assigner = Assigner(name, config, targets, self.membership, self.outbox, self._numbers)

    @property
    def unanswered(self) -> int:
        """Requests with no token yet."""
        return self._unanswered.count

    def unanswered_by_kind(self) -> Counter[Kind]:
        return self._unanswered.counts()

    def start(
        self,
        jobs: Sequence[Job],
        now: float,
        waiting_elsewhere: int = 0,
        kinds_elsewhere: Callable[[], Counter[Kind]] = Counter,
    ) -> None:
        """Start all of one HTTP request's jobs, or raise Refused and start none.

        The requests that are `waiting_elsewhere` count against the queue's limit too.
        """
        handoffs = [self._pairing.handoff_for(job) if self._pairing else None for job in jobs]
        if not (workers := self.membership.serving):
            raise Refused(503, "No worker is ready.")
        requests = self._requests_of(jobs, now)
        longest = max(worker.info.longest_request for worker in workers)
        for request in requests:
            if request.size > longest:
                raise Refused(
                    400, f"Prompt and reply need {request.size} tokens, but the limit is {longest}."
                )
            if request.job.id in self.requests:
                raise Refused(400, f"A request with the id {request.job.id} is already running.")
        check_image_memory(jobs, self.requests.values(), self._config.max_image_memory)
        self._make_room(requests, self.unanswered + waiting_elsewhere, kinds_elsewhere)
        self.queue.assign_turns(requests)
        for request, handoff in zip(requests, handoffs, strict=True):
            self.requests[request.job.id] = request
            self._unanswered.add(request)
            self.open_by_tenant[request.flow.tenant] += 1
            if handoff:
                self._submit_paired(request, handoff, now)
            else:
                self._enqueue(request)
        self._dispatch(now)

    def cancel(self, job_id: str, ending: Literal["cancelled", "stop"] = "cancelled") -> None:
        """`ending` is for the record: the API layer also cancels a reply that has reached a stop string."""
        if request := self.requests.get(job_id):
            request.ending = ending
            self._close(request)

    def abort(self, rids: Set[str | None]) -> None:
        """End the requests that have one of these ids, or with None all. Their clients keep what they got."""
        for request in list(self.requests.values()):
            if None in rids or not rids.isdisjoint(request.job.aliases):
                request.ending = "cancelled"
                self._end_early(request, Delta([], finish="abort"))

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
        if isinstance(message, Status) and message.weights and message.id == worker_id:
            self._follow_updates(worker, message.weights, now)
        if worker.state == "refused":
            return
        if isinstance(message, Frame):
            pairing = self._pairing
            for output in pairing.translate(worker_id, message, self) if pairing else message.outputs:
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
        """When `release_due` must be called. A tick could come too late for the TTFT limit."""
        return self._replies.release_at

    def release_due(self, now: float) -> None:
        self._replies.release_due(now)

    def _review(self, now: float) -> None:
        ready = self.membership.ready
        for request in self.queue.stranded(self.membership.serving, self._config.failover_timeout, now):
            self._fail(request, 503, "No worker is left that can continue the request.")
        self._may_place |= self.queue.promote_overdue(now)
        self._placer.costs.learn(ready)
        self.membership.review_roles(now)

    # Admitting requests

    def _requests_of(self, jobs: Sequence[Job], now: float) -> list[RoutedRequest]:
        requests = [RoutedRequest(job, next(self._numbers), now) for job in jobs]
        flow = Flow(tenant.name, tenant.share) if (tenant := jobs[0].tenant) else Flow()
        group = None
        if len(jobs) > 1:
            group = JobGroup(self._config.max_retries)
            flow = replace(flow, group=f"{self._name}/{requests[0].number}")
        for request in requests:
            request.flow, request.group = flow, group
        return requests

    def _make_room(
        self, newcomers: list[RoutedRequest], waiting: int, elsewhere: Callable[[], Counter[Kind]]
    ) -> None:
        """An empty queue takes a request of any size."""
        if (excess := min(waiting, waiting + len(newcomers) - self._config.max_queued_requests)) <= 0:
            return
        shed = None if newcomers[0].job.is_probe else self._unanswered.to_shed(newcomers, excess, elsewhere())
        if shed is None:
            raise Refused(429, f"{waiting} requests are already waiting: try again shortly.")
        for request in shed:
            self._fail(request, 429, SHED)

    # Taking requests off a worker

    def _check_fingerprint(self, worker: Worker) -> None:
        """Another fingerprint is admitted only after every worker with the old one has left.

        From then on the old one is refused, so there is nothing for the open requests to wait for.
        """
        if self._serving and self._serving.fingerprint != worker.info.fingerprint:
            message = (
                "The workers that began this request are gone, and those that replaced them serve another "
                f"model ({mismatch(self._serving, worker.info)}). Send the request again."
            )
            for request in list(self.requests.values()):
                self._fail(request, 503, message)
        self._serving = worker.info

    def _follow_updates(self, worker: Worker, status: WeightsStatus, now: float) -> None:
        """After an update every request is placed afresh, so all later tokens are of the new weights."""
        updates = self.membership.updates
        aborts, edition, before = updates.control.aborts, updates.edition, self._serving
        self.membership.learn_updates(worker, status, now)
        if updates.control.aborts > aborts:
            self.abort({None})
        if updates.edition == edition or not before:
            return
        self._serving = updates.with_weights(before)
        may_continue = updates.may_continue(edition) or self._serving.fingerprint == before.fingerprint
        for request in list(self.requests.values()):
            request.hashes = []
            if request.generated and not may_continue:
                self._fail(request, 503, UPDATED)
            elif request.stage != "queued":
                self._requeue(request)

    def _follow_state(self, worker: Worker, now: float) -> None:
        self._may_place = True
        if worker.state == "unresponsive":
            self._evacuate(worker, worker.problem or worker.state, now)

    def _evacuate(self, worker: Worker, reason: str, now: float) -> None:
        lost = [worker, *self.membership.fail_with(worker, now)]
        self._count_crash(lost, reason)
        for each in lost:
            for job_id in sorted(each.requests):
                request = self.requests[job_id]
                assignment = (
                    request.source if request.source and request.source.worker is each else request.target
                )
                assert assignment
                self._lose(request, assignment, reason, now)

    def _count_crash(self, lost: list[Worker], reason: str) -> None:
        """Once for each HTTP request, however many of its jobs the worker had."""
        groups = {request.group for request in self.requests.values() if request.group}
        for group in groups:
            group.count_crash(*lost)
        if spent := {group for group in groups if group.crashes > self._config.max_retries}:
            for request in [each for each in self.requests.values() if each.group in spent]:
                self._give_up(request, lost[0], reason)

    def _move_off(self, worker: Worker, now: float) -> None:
        """A hand-off that is under way, in either direction, is left to finish first."""
        for job_id in sorted(worker.requests):
            request = self.requests[job_id]
            if request.stage != "running" or now < request.move_due:
                continue
            if request.job.sampling.pooling:  # it ends with its prompt, so there is nothing to hand off
                continue
            request.move_due = now + MOVE_INTERVAL
            if target := choose_drain_target(worker, request.usable(self.membership.ready)):
                self._assigner.redirect(request, target, now)
                text = f"request {job_id} moves from {worker.id} to {target.id}"
                self.outbox.notes.append(Note("moved", text, worker.id, job_id))

    # Placing requests

    def _enqueue(self, request: RoutedRequest) -> None:
        self.queue.add(request)
        self._may_place = True

    def _dispatch(self, now: float) -> None:
        if self._may_place:
            workers = self.membership.updates.placeable(self.membership.serving, now)
            for request, placement in self.queue.place(workers, now):
                self._submit(request, placement, now)
            self._may_place = False

    def _submit(self, request: RoutedRequest, placement: Placement, now: float) -> None:
        request.advance("place")
        request.placed_at = request.placed_at or now
        export = self._assigner.add_target(request, placement.target, now) if placement.target else None
        request.source = self._assigner.assign(
            request, placement.source, next(self._numbers), export, now, placement.donor
        )
        self._placer.placed(request, request.source.attempt, placement, now)
        request.source.charge(request.known, 0 if export else request.footprint)

    def _submit_paired(self, request: RoutedRequest, handoff: Export | Import, now: float) -> None:
        """It skips the queue: while it waited there, the other side would time the hand-off out."""
        request.advance("place")
        request.placed_at = now
        request.source = self._assigner.assign(
            request, self.membership.ready[0], next(self._numbers), handoff, now
        )
        request.source.key = handoff.key
        if isinstance(handoff, Export):
            request.source.charge(request.known, 0)
        else:
            request.source.charge(0, request.footprint)

    def _drop(self, request: RoutedRequest, assignment: Assignment | None, cancel: bool = True) -> None:
        """Stop listening to an assignment. `cancel` is false if its worker has already ended it."""
        if assignment:
            self._assigner.drop(request, assignment, cancel)
            self._may_place = True

    # Workers' outputs

    def _accept(self, worker: Worker, output: AttemptOutput, now: float) -> None:
        request = self.requests.get(output.request)
        if request is None:
            return
        source = request.source
        assignment = source if source and source.attempt == output.attempt else request.target
        if assignment is None or assignment.attempt != output.attempt or assignment.worker is not worker:
            return
        if output.tokens:
            self._on_tokens(request, assignment, output, now)
        elif output.event == "error":
            self._fail(request, 400, output.detail)
        elif output.event == "failed":  # not retried: every worker has the same weights
            self._fail(request, 500, output.detail)
        elif output.event == "wants_image":
            self._assigner.send_image(request, worker, output.detail)
        elif output.event == "lost":
            self._lose(request, assignment, output.detail, now)
        elif output.event == "handed_off":
            self._drop(request, assignment, cancel=False)
            if request.target and request.target.key == output.detail:
                request.advance("source_let_go")
            else:
                self._retry(request, worker, "the worker that it was handed to had been given up")
        elif output.event == "kept" and request.target and request.target.key == output.detail:
            request.advance("drop_target")
            self._drop(request, request.target)
            assignment.charge(assignment.prompt_tokens, request.footprint)
            text = f"request {output.request} stays on {worker.id}"
            self.outbox.notes.append(Note("kept", text, worker.id, output.request))

    def _on_tokens(
        self, request: RoutedRequest, assignment: Assignment, output: AttemptOutput, now: float
    ) -> None:
        if assignment is request.target:  # it has accepted the commit, so the source has let go
            request.advance("target_took_over")
            self._drop(request, request.source, cancel=False)
            request.source, request.target = assignment, None
            request.add_server(assignment.worker)
        elif assignment.prompt_tokens:  # its prefill is complete
            request.add_server(assignment.worker)
            assignment.charge(0, assignment.decode_tokens)
            self._may_place = True
        repeated = request.known - output.position
        if repeated < 0:
            return self._retry(request, assignment.worker, "some of its tokens went missing")
        if output.timings:
            request.set_timings(output.timings, now)
        tokens = output.tokens[repeated:] if repeated else output.tokens
        if not tokens:
            return
        delta = Delta(tokens, output.logprobs and output.logprobs[repeated:])
        delta.weight_version = self.membership.updates.label
        if request.reply == "unanswered":
            self._unanswered.remove(request)
            self._replies.begin(request, delta, output, now)
        else:
            self._replies.extend(request, delta, now)
        request.generated += tokens
        if output.event == "stop" or output.event == "length":
            delta.finish = request.ending = output.event
            self._placer.cache.finished(request, assignment.worker, now)
            if request.group:
                request.group.count_finish()
            self._drop(request, assignment, cancel=request.target is not None)
            self._close(request)

    # Failures and endings

    def _lose(self, request: RoutedRequest, assignment: Assignment, reason: str, now: float) -> None:
        if assignment is request.source or request.source is None:
            return self._retry(request, assignment.worker, reason)
        request.advance("drop_target")
        self._drop(request, assignment)
        ready = self.membership.ready
        # A target that is alive and turned the hand-off down would only be chosen again and again.
        others = [] if assignment.worker in ready else request.usable(ready)
        self._assigner.redirect(request, choose_target(request.source.worker, others), now)

    def _retry(self, request: RoutedRequest, worker: Worker, reason: str) -> None:
        if worker.state == "outdated" or self.membership.updates.is_held(self.membership.reachable):
            return self._requeue(request)  # it was given back, and nothing has failed
        if not worker.is_draining:
            request.retries += 1
        if request.retries > self._config.max_retries:
            return self._give_up(request, worker, reason)
        text = f"request {request.job.id} leaves {worker.id} after {len(request.generated)} tokens: {reason}"
        self.outbox.notes.append(Note("failover", text, worker.id, request.job.id))
        self._requeue(request)

    def _requeue(self, request: RoutedRequest) -> None:
        self._drop(request, request.source)
        self._drop(request, request.target)
        request.advance("retry")
        self._enqueue(request)

    def _give_up(self, request: RoutedRequest, worker: Worker, reason: str) -> None:
        attempts = self._config.max_retries + 1
        message = f"The request failed on {attempts} attempts, the last on {worker.id}: {reason}."
        self._fail(request, 502, message)

    def _fail(self, request: RoutedRequest, status: int, message: str) -> None:
        request.ending, request.failure = "failed", Failure(status, message)
        self._end_early(request, Delta([], failure=request.failure))

    def _end_early(self, request: RoutedRequest, last: Delta) -> None:
        if request.first_delta:
            self.outbox.deltas.append((request.job.id, request.first_delta, request.timings))
        self.outbox.deltas.append((request.job.id, last, request.timings))
        self._close(request)

    def _close(self, request: RoutedRequest) -> None:
        if request.stage == "queued":
            self.queue.remove(request)
        request.advance("end")
        self._drop(request, request.source)
        self._drop(request, request.target)
        self._replies.forget(request)
        if request.reply == "unanswered":
            self._unanswered.remove(request)
        self.open_by_tenant[request.flow.tenant] -= 1
        self.outbox.ended.append(self.requests.pop(request.job.id))

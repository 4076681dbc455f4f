"""A worker without its sockets, clock or device: events in, an outbox and steps out.

The same object runs in production and in simulation. Its driver calls, in any order, `handle` for
each message, `step_done` for each landed step, a `report` for each finished write or host copy, and `tick`
about ten times a second; then `advance`, `plan` while the device has room, `outbox.drain` and `host_copies`.
A driver that can tell also reports `layers_done` within a step, `stalled`, and `peer_exited` for `suspects`.

What happens to a request is a property of the request: complete it, export it or import it. The
worker's role only tells routers what to give it.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from pdserve.cache.host_tier import HostCopy
from pdserve.common.card import ModelCard
from pdserve.common.config import HandoffConfig
from pdserve.common.messages import (
    Cancel,
    Card,
    Drain,
    Envelope,
    Export,
    Flush,
    Flushed,
    GetCard,
    Gone,
    Grant,
    Hello,
    Import,
    Leg,
    Output,
    Ping,
    Probe,
    Probed,
    Redirect,
    Refuse,
    Revoke,
    SetRole,
    Status,
    Submit,
    ToWorker,
    Want,
)
from pdserve.common.peers import WorkerInfo, WorkerRef
from pdserve.decode.importer import Importer
from pdserve.engine.scheduling.pacing import Pacer
from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.engine.scheduling.sequence import Sequence, State, unfit
from pdserve.engine.step import Step, StepResult
from pdserve.handoff.outbox import Outbox
from pdserve.prefill.exporter import Exporter
from pdserve.transfer.gate import Tickets
from pdserve.worker.admission import Admission
from pdserve.worker.links import Links
from pdserve.worker.role import RoleKeeper

SESSION_TIMEOUT = 5.0  # seconds of silence after which a router's requests are cancelled
MAX_REQUESTS = 16384  # routers bound their own queues; this bounds their sum


class WorkerCore:
    def __init__(
        self,
        info: WorkerInfo,
        card: ModelCard,
        scheduler: Scheduler,
        gate: Tickets,
        page_bytes: Mapping[str, int],
        config: HandoffConfig,
    ) -> None:
        self.info = info
        self.card = card
        self.scheduler = scheduler
        self.pacer = Pacer(scheduler)
        self.outbox = Outbox(info.ref)
        self.links = Links(info, page_bytes, config.transfer_timeout, self.outbox)
        self.exporter = Exporter(scheduler, self.links, page_bytes, config, self.outbox)
        self.importer = Importer(scheduler, gate, info.endpoints, page_bytes, config, self.outbox)
        self.admission = Admission()
        self.draining = False
        self.stalled = False  # the driver says when its device is stuck
        self.on_ended: Callable[[Sequence], None] = lambda seq: None  # for metrics; called once for each
        self._unaware: set[bytes] = set()  # routers that may still submit to a draining worker
        self._role = RoleKeeper()
        self._sequences: dict[Leg, Sequence] = {}
        self._sessions: dict[bytes, float] = {}  # when each router was last heard
        self._checked_at_step = 0

    @property
    def sequences(self) -> list[Sequence]:
        return [seq for seq in self._sequences.values() if seq.state is not State.ENDED]

    @property
    def drained(self) -> bool:
        """Whether the worker can exit with nobody noticing."""
        return self.draining and not (self._unaware or self.sequences or self.exporter.writing)

    @property
    def suspects(self) -> set[WorkerRef]:
        return self.importer.suspects

    def drain(self) -> None:
        """Ask every router to move our requests elsewhere."""
        if not self.draining:
            self.draining, self._unaware = True, set(self._sessions)
            self.outbox.notes.append(f"draining {len(self.sequences)} requests")
            self.outbox.replies += [(session, self.status()) for session in self._sessions]

    def say_goodbye(self) -> None:
        """The last call before an exit, so that peers on other hosts need not keep pages in quarantine."""
        for peer in self.links.peers:
            if not self.exporter.may_write_to(peer):
                self.outbox.tell(peer, Gone(self.info.id))

    def handle(self, session: bytes, message: ToWorker, now: float) -> None:
        if isinstance(message, Envelope):
            return self._from_peer(message, now)
        if isinstance(message, Refuse):  # it opens no session, so a drain does not wait for this router
            if note := self.admission.refuse(message.reason, now):
                self.outbox.notes.append(note)
            return self.outbox.replies.append((session, self.status()))
        self._sessions[session] = now
        match message:
            case Submit():
                self._submit(Leg(session, message.request, message.attempt), message, now)
            case Redirect():
                self._redirect(Leg(session, message.request, message.attempt), message.export)
            case Cancel():
                if seq := self._sequences.pop(Leg(session, message.request, message.attempt), None):
                    self._end(seq, now)
                    self.on_ended(seq)
            case Ping():
                self.admission.admit(now)
                self._answer(session, message, now)
            case SetRole():
                if (role := self._role.decide(session, message)) and role != self.info.role:
                    self.info = replace(self.info, role=role)
                    self.outbox.notes.append(f"its role is now {role}")
                self.outbox.replies += [(each, self.status()) for each in self._sessions]
            case Drain():
                self.drain()
            case GetCard():
                self.outbox.replies.append((session, Card(self.card)))
            case Flush():
                self.scheduler.prefix.flush()
                self.outbox.replies.append((session, Flushed(message.number)))

    def advance(self, now: float) -> None:
        self.scheduler.admit(now)
        self.importer.advance(now)
        running = len(self.scheduler.running)
        self.exporter.advance(now)
        if len(self.scheduler.running) < running:  # a commit has made room
            self.advance(now)

    def plan(self, now: float) -> Step | None:
        step = self.scheduler.plan(self.pacer.budget(now))
        if step:
            self.pacer.launched(step, now)
        if step and step.chunks:
            step.layer_groups = self.exporter.layer_groups(step)
            self.advance(now)  # the budget is free again, so the next prompts can ask for their grants
        return step

    def layers_done(self, done: int, layers: int) -> None:
        self.exporter.layers_done(done, layers)

    def step_done(self, result: StepResult, now: float) -> None:
        self.pacer.landed(now)
        for seq in self.scheduler.apply(result):
            session, request, attempt = seq.leg
            if seq.finish in ("error", "failed"):
                self.outbox.announce(seq.leg, seq.finish, seq.error)
                continue
            tokens, logprobs = seq.tokens[-seq.gained :], seq.logprobs[-seq.gained :] or None
            output = Output(request, attempt, len(seq.tokens) - seq.gained, tokens, logprobs, seq.finish)
            if seq.timings.first_decode_ms is None:
                self._add_stages(seq, output, now)
            self.outbox.emit(session, output)

    def host_copies(self) -> list[HostCopy]:
        return self.scheduler.prefix.host.take_copies() if self.scheduler.prefix.host else []

    def tick(self, now: float) -> None:
        silent = {session for session, heard in self._sessions.items() if now - heard > SESSION_TIMEOUT}
        for session in silent:
            del self._sessions[session]
            self._role.forget(session)
        self._unaware -= silent
        for leg, seq in list(self._sequences.items()):
            if seq.state is not State.ENDED and leg.session in silent:
                self._end(seq, now)
                self.outbox.announce(leg, "lost", "the router fell silent")  # in case it was only frozen
            if seq.state is State.ENDED:
                self.on_ended(self._sequences.pop(leg))
        self.pacer.tick(now)
        self.outbox.notes += self.pacer.warnings(now)
        self.links.tick(now)
        self.exporter.tick(now)
        self.importer.tick(now)
        if self.scheduler.idle and self._checked_at_step != self.scheduler.counters.steps:
            self._checked_at_step = self.scheduler.counters.steps
            self.scheduler.pool.check()

    def peer_exited(self, peer_id: str, now: float) -> None:
        self.importer.sender_exited(peer_id, now)
        self.exporter.receiver_exited(peer_id)
        self.links.drop(peer_id)

    def status(self) -> Status:
        scheduler, host = self.scheduler, self.scheduler.prefix.host
        computing = (seq for seq in scheduler.waiting + scheduler.running if not seq.import_length)
        decoding = [len(s.tokens) for s in scheduler.running if len(s.tokens) > s.prompt_length]
        return Status(
            id=self.info.id,
            pages=scheduler.pool.counts(),
            counters=scheduler.counters,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            prompt_backlog=sum(max(0, seq.prompt_length - seq.computed) for seq in computing),
            links=self.links.states(),
            problem=self.importer.problem,
            draining=self.draining,
            stalled=self.stalled,
            role=self.info.role,
            role_is_pinned=self._role.is_pinned,
            lease_holder=self._role.lease_holder,
            decodes=len(decoding),
            decode_context=sum(decoding),
            cost=self.pacer.times.cost,
            host_pages=(len(host.held), host.total) if host else None,
        )

    def _answer(self, session: bytes, ping: Ping, now: float) -> None:
        for partner in ping.partners:
            self.links.route(partner, now)
        self._role.hear(session, ping.candidate)
        status = self.status()
        begun = (
            seq
            for seq in self.scheduler.running
            if seq.computed < seq.prompt_length and not seq.import_length
        )
        status.progress = [(seq.leg.attempt, seq.computed) for seq in begun if seq.leg.session == session]
        if ping.cache_changes is not None:
            status.news = self.scheduler.prefix.news(ping.cache_changes)
        self.outbox.replies.append((session, status))
        if ping.saw_draining:
            self._unaware.discard(session)

    def _submit(self, leg: Leg, submit: Submit, now: float) -> None:
        if leg in self._sequences:
            return
        seq = Sequence(leg, list(submit.tokens), submit.prompt_length, submit.sampling, now, submit.limits)
        self.pacer.has_limits |= submit.limits is not None
        handoff = submit.handoff
        side = self.importer if isinstance(handoff, Import) else self.exporter
        if problem := unfit(seq, self.card.vocab_size, self.info.longest_request):
            return self.outbox.announce(leg, "error", problem)
        if handoff and handoff.key in side:
            return self.outbox.announce(leg, "error", "another request is using this hand-off key")
        if len(self._sequences) >= MAX_REQUESTS:
            return self.outbox.announce(leg, "lost", f"{self.info.id} already holds {MAX_REQUESTS} requests")
        self._sequences[leg] = seq
        if isinstance(handoff, Import):
            return self.importer.begin(seq, handoff, now)
        self.scheduler.add(seq)
        if handoff:
            self.exporter.begin(seq, handoff)

    def _redirect(self, leg: Leg, export: Export | None) -> None:
        seq = self._sequences.get(leg)
        if seq is None or seq.state is State.ENDED:
            return
        if export is None or seq.finish:
            self.exporter.abandon(seq)
        elif self.importer.is_receiving(seq):
            self.outbox.announce(leg, "kept", export.key)
        elif export.key not in self.exporter:
            self.exporter.begin(seq, export)

    def _end(self, seq: Sequence, now: float) -> None:
        self.importer.abandon(seq, now)
        self.exporter.abandon(seq)
        self.scheduler.remove(seq)

    def _add_stages(self, seq: Sequence, output: Output, now: float) -> None:
        """The first token carries the prompt's report and stages; the next, the first decode step's."""
        assert seq.admitted_at is not None
        elapsed_ms, timings = (now - seq.admitted_at) * 1000, seq.timings
        if seq.report is None:
            output.prompt = seq.make_report()
            timings.queue_ms = (seq.admitted_at - seq.arrived_at) * 1000
            timings.prefill_ms, timings.prefill_worker = elapsed_ms, self.info.id
            seq.admitted_at = now
        else:
            timings.first_decode_ms, timings.decode_worker = elapsed_ms, self.info.id
        output.timings = timings

    def _from_peer(self, envelope: Envelope, now: float) -> None:
        sender, body = envelope.sender, envelope.body
        if envelope.receiver not in (None, self.info.id):
            if envelope.receiver and not isinstance(body, Gone):
                self.outbox.tell(sender, Gone(envelope.receiver))
        elif isinstance(body, Gone):
            self.peer_exited(body.id, now)
        elif isinstance(body, Hello | Probe | Probed):
            self.links.handle(sender, body, now)
        elif isinstance(body, Want | Grant | Revoke):
            self.exporter.handle(sender, body, now)
        else:
            self.importer.handle(sender, body, now)

"""The receiving side of a hand-off.

1. The request (from a router) and the Offer (from the sender) meet by key, in either order. Until
   both are here it holds nothing.
2. It queues in the scheduler like any other. Admission pins the prefix that we already have and
   reserves the rest; we open the gate for those pages and send Grant.
3. The sender writes. Only we declare success: Commit must match the ticket, the tokens and the bytes.
4. We repeat the sender's tokens to the router, and the sequence decodes.

On any other ending the gate closes, which stops every write that we perform ourselves. A one-sided
write cannot be stopped, so its pages are quarantined until the sender has drained or exited.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from pdserve.common.config import HandoffConfig
from pdserve.common.hashing import hash_tokens
from pdserve.common.messages import (
    Commit,
    Drained,
    Grant,
    Import,
    Offer,
    Output,
    Queued,
    Revoke,
    Want,
    Withdraw,
)
from pdserve.common.peers import Endpoint, WorkerRef
from pdserve.common.request import PromptReport
from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.engine.scheduling.sequence import Sequence, State
from pdserve.handoff.outbox import Outbox
from pdserve.transfer.gate import Tickets

MAX_EARLY_OFFERS = 65536
EXIT_GRACE = 2.0  # seconds for bytes that had already left a dead sender to land
QUARANTINE_LIMIT = 0.5  # with this share of the pool quarantined, nothing more is granted


@dataclass(eq=False)
class _Import:
    key: str
    seq: Sequence
    dial: str | None
    heard_at: float
    want_due: float = 0.0
    sender: WorkerRef | None = None
    offer: Offer | None = None
    grant: Grant | None = None


@dataclass
class _Quarantine:
    sender: WorkerRef
    revoke: Revoke
    pages: list[int]
    ask_at: float
    safe_at: float | None = None


class Importer:
    def __init__(
        self,
        scheduler: Scheduler,
        gate: Tickets,
        endpoints: tuple[Endpoint, ...],
        page_bytes: Mapping[str, int],
        config: HandoffConfig,
        outbox: Outbox,
    ) -> None:
        self._scheduler = scheduler
        self._gate = gate
        self._one_sided = {endpoint.transport: endpoint.one_sided for endpoint in endpoints}
        self._page_bytes = sum(page_bytes.values())
        self._config = config
        self._outbox = outbox
        self._tickets = itertools.count(1)
        self._by_key: dict[str, _Import] = {}
        self._by_seq: dict[Sequence, _Import] = {}
        self._ungranted: dict[str, _Import] = {}  # offered, and queued in the scheduler
        self._early: dict[str, tuple[WorkerRef, Offer, float]] = {}
        self._quarantine: dict[int, _Quarantine] = {}  # by ticket

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def is_receiving(self, seq: Sequence) -> bool:
        return seq in self._by_seq

    @property
    def suspects(self) -> set[WorkerRef]:
        """Senders whose exit would free quarantined pages."""
        return {entry.sender for entry in self._quarantine.values() if entry.safe_at is None}

    @property
    def problem(self) -> str | None:
        if not self._quarantine:
            return None
        pages = self._scheduler.pool.counts()
        if pages.quarantined < QUARANTINE_LIMIT * pages.total:
            return None
        senders = ", ".join(
            sorted({f"{q.sender.id} at {q.sender.address}" for q in self._quarantine.values()})
        )
        return (
            f"{pages.quarantined} of {pages.total} pages are quarantined under unfinished writes from "
            f"{senders}: wake or restart that worker, or restart this one"
        )

    def begin(self, seq: Sequence, request: Import, now: float) -> None:
        entry = self._by_key[request.key] = self._by_seq[seq] = _Import(request.key, seq, request.dial, now)
        if early := self._early.pop(request.key, None):
            self._offered(entry, early[0], early[1], now)
        self._dial(entry, now)

    def abandon(self, seq: Sequence, now: float) -> None:
        """Stop receiving, if we are. After this the sequence's pages may be released."""
        entry = self._by_seq.get(seq)
        if entry is None:
            return
        self._close(entry)
        if not entry.sender or not entry.offer:
            return
        revoke = Revoke(entry.key, entry.offer.offer, entry.grant.ticket if entry.grant else 0)
        self._outbox.tell(entry.sender, revoke)
        if entry.grant and self._one_sided[entry.offer.transport]:
            self._scheduler.pool.quarantine(entry.grant.pages)
            ask_at = now + self._config.transfer_timeout / 10
            self._quarantine[revoke.ticket] = _Quarantine(
                entry.sender, revoke, list(entry.grant.pages), ask_at
            )

    def handle(
        self, sender: WorkerRef, message: Offer | Queued | Commit | Withdraw | Drained, now: float
    ) -> None:
        if isinstance(message, Drained):
            held = self._quarantine.get(message.ticket)
            if held and held.sender == sender:
                self._scheduler.pool.release(self._quarantine.pop(message.ticket).pages)
            return
        entry = self._by_key.get(message.key)
        if entry is None:
            if isinstance(message, Offer) and len(self._early) < MAX_EARLY_OFFERS:
                self._early[message.key] = (sender, message, now)
            elif isinstance(message, Withdraw):
                self._early.pop(message.key, None)
        elif entry.sender not in (None, sender):
            return
        elif isinstance(message, Offer):
            self._offered(entry, sender, message, now)
        elif isinstance(message, Queued):
            entry.heard_at = now
        elif isinstance(message, Withdraw):
            if entry.offer is None or entry.offer.offer == message.offer:
                self._fail(entry, f"{sender.id} withdrew the hand-off", now)
        elif entry.grant and entry.grant.ticket == message.ticket:
            self._commit(entry, entry.grant, message, now)

    def advance(self, now: float) -> None:
        """Grant the pages of every import that the scheduler has admitted."""
        for entry in [entry for entry in self._ungranted.values() if entry.seq.state is State.RECEIVING]:
            assert entry.sender and entry.offer
            seq, shared = entry.seq, entry.seq.published
            del self._ungranted[entry.key]
            ticket = next(self._tickets)
            entry.grant = Grant(
                entry.key, entry.offer.offer, ticket, shared, seq.pages[shared:], len(seq.tokens)
            )
            self._gate.open(ticket, entry.grant.pages)
            self._outbox.tell(entry.sender, entry.grant)

    def tick(self, now: float) -> None:
        timeout = self._config.transfer_timeout
        self._early = {key: early for key, early in self._early.items() if now - early[2] < timeout}
        for entry in list(self._by_key.values()):
            # Before an offer, the request may be queued on the sender for any length of time; unless
            # we do the dialling, it is the router that watches over that.
            if (entry.offer or entry.dial) and now - entry.heard_at > timeout:
                self._fail(entry, f"nothing was heard from the sender for {timeout:g} s", now)
            else:
                self._dial(entry, now)
        for ticket, held in list(self._quarantine.items()):
            if held.safe_at is not None and now >= held.safe_at:
                self._scheduler.pool.release(self._quarantine.pop(ticket).pages)
            elif now >= held.ask_at:
                held.ask_at = now + timeout / 10
                self._outbox.tell(held.sender, held.revoke)

    def sender_exited(self, sender_id: str, now: float) -> None:
        """The process is known to be gone. Silence, or an expired lease, is not knowing."""
        for entry in [e for e in self._by_key.values() if e.sender and e.sender.id == sender_id]:
            self._fail(entry, f"{sender_id} has exited", now)
        for held in self._quarantine.values():
            if held.sender.id == sender_id and held.safe_at is None:
                held.safe_at = now + EXIT_GRACE

    def _dial(self, entry: _Import, now: float) -> None:
        if entry.dial and not entry.offer and now >= entry.want_due:
            entry.want_due = now + self._config.transfer_timeout / 10
            self._outbox.dial(entry.dial, Want(entry.key))

    def _offered(self, entry: _Import, sender: WorkerRef, offer: Offer, now: float) -> None:
        seq = entry.seq
        if entry.offer:
            if entry.offer == offer:
                entry.heard_at = now
                if entry.grant:
                    self._outbox.tell(sender, entry.grant)
            return
        entry.sender, entry.offer, entry.heard_at = sender, offer, now
        if offer.transport not in self._one_sided or not len(seq.tokens) <= offer.length <= seq.kv_limit:
            self._fail(entry, f"the offer from {sender.id} does not fit the request", now)
        elif problem := self.problem:
            self._fail(entry, problem, now)
        else:
            seq.import_length = offer.length
            self._ungranted[entry.key] = entry
            self._scheduler.add(seq)

    def _commit(self, entry: _Import, grant: Grant, commit: Commit, now: float) -> None:
        assert entry.offer
        seq, expected = entry.seq, len(grant.pages) * self._page_bytes
        landed = self._gate.close(grant.ticket)
        if len(seq.tokens) + len(commit.tokens) != seq.import_length + 1:
            return self._fail(entry, "the commit has the wrong number of tokens", now)
        if commit.digest != hash_tokens(b"", seq.tokens + commit.tokens):
            return self._fail(entry, "the commit is for another prompt", now)
        if commit.written != expected or not (self._one_sided[entry.offer.transport] or landed == expected):
            return self._fail(entry, f"the commit came before all {expected} bytes", now)
        self._close(entry)
        self._scheduler.counters.kv_bytes_received += expected
        seq.report, seq.timings, seq.admitted_at = commit.prompt or PromptReport(), commit.timings, now
        if commit.undrafted_from is not None:
            ours = grant.first_page * self._scheduler.config.page_size  # those pages are whole
            seq.undrafted_from = min(max(commit.undrafted_from, ours), seq.import_length)
        self._scheduler.receive(seq, commit.tokens)
        leg = seq.leg
        repeat = Output(leg.request, leg.attempt, grant.known, commit.tokens, commit.logprobs, seq.finish)
        repeat.prompt, repeat.timings = seq.report, seq.timings
        self._outbox.emit(leg.session, repeat)

    def _fail(self, entry: _Import, reason: str, now: float) -> None:
        self.abandon(entry.seq, now)
        self._scheduler.remove(entry.seq)
        self._outbox.announce(entry.seq.leg, "lost", reason)

    def _close(self, entry: _Import) -> None:
        del self._by_key[entry.key], self._by_seq[entry.seq]
        self._ungranted.pop(entry.key, None)
        if entry.grant:
            self._gate.close(entry.grant.ticket)

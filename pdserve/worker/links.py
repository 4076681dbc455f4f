"""Pairing with other workers: greet, compare fingerprints, choose a transport, and prove it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from pdserve.common.memory import SCRATCH_PAGE
from pdserve.common.messages import Hello, LinkState
from pdserve.common.peers import Endpoint, WorkerInfo, WorkerRef, mismatch
from pdserve.transfer.gate import PROBE_TICKET
from pdserve.transfer.outbox import Outbox, Route, Write
from pdserve.transfer.plan import plan_pages

UNUSED_TIMEOUTS = 6  # a link that nobody has asked for during this many time-outs is dropped


@dataclass(eq=False)
class _Link:
    peer: WorkerRef
    wanted_at: float
    heard_at: float
    greet_at: float = 0.0
    info: WorkerInfo | None = None
    route: Route | None = None
    problem: str | None = None
    probing: bool = False
    failures: list[str] = field(default_factory=list)


def usable_endpoints(ours: WorkerInfo, theirs: WorkerInfo) -> list[Endpoint]:
    """The peer's endpoints that we can reach, in our order of preference."""
    offered = {(endpoint.transport, endpoint.scope): endpoint for endpoint in theirs.endpoints}
    return [offered[key] for mine in ours.endpoints if (key := (mine.transport, mine.scope)) in offered]


def _why(endpoint: Endpoint, choices: int) -> str:
    if endpoint.scope:
        return "both are on one host"
    if endpoint.rdma:
        return "both have RDMA devices"
    return "it is the only transport that both have" if choices == 1 else "the faster ones failed"


class Links:
    def __init__(self, me: WorkerInfo, page_bytes: Mapping[str, int], timeout: float, outbox: Outbox) -> None:
        self._me = me
        self._timeout = timeout
        self._outbox = outbox
        self._links: dict[str, _Link] = {}
        scratch = [SCRATCH_PAGE]
        self._probe = [
            s for name, size in page_bytes.items() for s in plan_pages(name, size, scratch, scratch)
        ]

    @property
    def peers(self) -> list[WorkerRef]:
        return [link.peer for link in self._links.values()]

    def route(self, peer: WorkerRef, now: float) -> Route | str | None:
        """The proven route, or why there is none, or None while it is being proved."""
        link = self._link(peer, now)
        link.wanted_at = now
        self._greet(link, now)
        return link.route or link.problem

    def doubt(self, peer: WorkerRef) -> None:
        link = self._links.get(peer.id)
        if link and link.route and not link.probing:
            self._prove(link, [link.route.endpoint])

    def states(self) -> dict[str, LinkState]:
        return {
            peer_id: LinkState(link.route.endpoint.transport if link.route else None, link.problem)
            for peer_id, link in self._links.items()
        }

    def greeted(self, hello: Hello, now: float) -> None:
        if hello.wants_answer:
            self._outbox.tell(hello.info.ref, Hello(self._me, wants_answer=False))
        link = self._links.get(hello.info.id)
        if link is None:
            return
        link.heard_at, link.info = now, hello.info
        if link.route or link.probing:
            return
        candidates = usable_endpoints(self._me, hello.info)
        if problem := mismatch(self._me, hello.info):
            self._break(link, problem)
        elif candidates:
            self._prove(link, candidates)
        else:
            ours, theirs = (", ".join(e.transport for e in info.endpoints) for info in (self._me, hello.info))
            self._break(
                link,
                f"no transport joins {self._me.id} ({ours}) and {link.peer.id} ({theirs}): give both the "
                "same --disaggregation-transfer-backend, and use local only within one host",
            )

    def drop(self, peer_id: str) -> None:
        if link := self._links.pop(peer_id, None):
            self._outbox.forgotten.append(link.peer)

    def tick(self, now: float) -> None:
        for link in list(self._links.values()):
            if now - link.wanted_at > UNUSED_TIMEOUTS * self._timeout:
                self.drop(link.peer.id)
                continue
            if now - link.heard_at > self._timeout:
                silence = f"{link.peer.id} does not answer {self._me.id} at {link.peer.address}"
                # No router names a peer that has drained, and its silence is no news.
                self._break(link, silence, is_news=now - link.wanted_at < self._timeout / 2)
            self._greet(link, now)

    def _link(self, peer: WorkerRef, now: float) -> _Link:
        if peer.id not in self._links:
            self._links[peer.id] = _Link(peer, wanted_at=now, heard_at=now)
        return self._links[peer.id]

    def _greet(self, link: _Link, now: float) -> None:
        if now >= link.greet_at:
            link.greet_at = now + self._timeout / 5
            self._outbox.tell(link.peer, Hello(self._me, wants_answer=True))

    def _prove(self, link: _Link, candidates: list[Endpoint]) -> None:
        assert link.info
        link.probing = True
        route = Route(link.peer, candidates[0], link.info.total_pages)
        report = partial(self._proved, link, route, candidates[1:], [])
        self._outbox.writes.append(Write(route, PROBE_TICKET, self._probe, report))

    def _proved(
        self,
        link: _Link,
        route: Route,
        rest: list[Endpoint],
        reports: list[bool],
        error: str | None,
        settled: bool,
    ) -> None:
        reports.append(settled)
        if len(reports) > 1 or self._links.get(link.peer.id) is not link:
            return
        link.probing = False
        transport = route.endpoint.transport
        if error:
            link.failures.append(f"{transport}: {error}")
            if rest:
                return self._prove(link, rest)
            self._break(link, f"{self._me.id} cannot write to {link.peer.id} ({'; '.join(link.failures)})")
        elif not link.route:
            assert link.info
            reason = _why(route.endpoint, len(usable_endpoints(self._me, link.info)))
            tried = f" ({'; '.join(link.failures)})" if link.failures else ""
            self._outbox.notes.append(f"KV goes to {link.peer.id} over {transport}: {reason}{tried}")
            link.route, link.problem = route, None
        link.failures.clear()

    def _break(self, link: _Link, problem: str, is_news: bool = True) -> None:
        if is_news and problem != link.problem:
            self._outbox.notes.append(problem)
        if link.route:
            self._outbox.forgotten.append(link.peer)
        link.route, link.problem = None, problem

"""A worker's own HTTP front behind SGLang's router, which posts each request to both workers.

The prefill worker exports under the room's key, and answers as soon as it has its one token: the hand-off
goes on without the request. The decode worker dials it, and gives the whole reply. If the two do not
meet, prefill drops its pages and decode computes the prompt itself, so the client still gets its reply.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pdserve.api.protocols.sglang_bootstrap import RoomJob
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.config.slo import SloConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import AttemptOutput, Cancel, Export, Import
from pdserve.common.net.address import HostList, join_address
from pdserve.common.request import Job
from pdserve.registry.directory import Directory
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.dispatch.requests import Assignment, RoutedRequest
from pdserve.router.server.service import Router
from pdserve.router.server.spec import FrontSpec, RouterSpec
from pdserve.router.workers.state import Worker


class RoomDispatcher(Dispatcher):
    def __init__(self, config: RoutingConfig, slo: SloConfig, front: FrontSpec) -> None:
        super().__init__("front", config, slo)
        self._exports = front.side == "prefill"
        self._allowed = HostList(front.allowed_prefill_hosts, "--allowed-prefill-hosts")
        self._arrivals: list[tuple[RoutedRequest, RoomJob]] = []

    def start(self, jobs: Sequence[Job], now: float) -> None:
        for job in jobs:
            if isinstance(job, RoomJob) and not self._exports and job.host not in self._allowed:
                message = f"This worker may not connect to {job.host!r}: see its --allowed-prefill-hosts."
                raise Refused(403, message, "bootstrap_host")
        super().start(jobs, now)

    def _enqueue(self, request: RoutedRequest) -> None:
        """A meeting does not queue here, where the other side would take it for an orphan."""
        if isinstance(request.job, RoomJob) and request.placed_at is None:
            self._arrivals.append((request, request.job))
        else:
            super()._enqueue(request)

    def _dispatch(self, now: float) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for request, job in arrivals:
            dial = join_address("127.0.0.1" if job.host.lower() == "localhost" else job.host, job.port)
            handoff = Export(job.key) if self._exports else Import(job.key, dial)
            request.placed_at = now
            worker = self.membership.ready[0]
            request.source = held = self._assign(request, worker, next(self._numbers), handoff, now)
            held.key = job.key
            held.charge(*((request.known, 0) if self._exports else (0, request.footprint)))
        super()._dispatch(now)

    def _accept(self, worker: Worker, output: AttemptOutput, now: float) -> None:
        if output.event != "kept":
            return super()._accept(worker, output, now)
        request = self.requests.get(output.request)
        if request and request.source and request.source.attempt == output.attempt:
            request.source.key = ""  # it still owes its client the first token
        else:
            self.outbox.messages.append((worker.id, Cancel(output.request, output.attempt)))

    def _log_tokens(
        self, request: RoutedRequest, held: Assignment, output: AttemptOutput, now: float
    ) -> None:
        if self._exports and isinstance(request.job, RoomJob):
            output = replace(output, event=output.event or "length")
            if not held.key:
                self.outbox.messages.append((held.worker.id, Cancel(output.request, output.attempt)))
        super()._log_tokens(request, held, output, now)


class RoomRouter(Router):
    def __init__(
        self, spec: RouterSpec, front: FrontSpec, directory: Directory, clock: Callable[[], float]
    ) -> None:
        super().__init__(spec, directory, clock)
        self.dispatcher = RoomDispatcher(spec.routing, spec.slo, front)

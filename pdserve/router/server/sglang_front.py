"""A worker's own HTTP front behind SGLang's router, which posts each request to both workers.

The prefill worker exports under the bootstrap room's key, and answers as soon as it has its one token: the
hand-off goes on without the request. The decode worker dials it, and gives the complete reply. If the two
do not meet, prefill frees its pages and decode computes the prompt itself, so the client still gets a reply.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from pdserve.api.sglang_bootstrap import RoomJob
from pdserve.common.errors import Refused
from pdserve.common.messages import AttemptOutput, Cancel, Export, Frame, Import
from pdserve.common.net.address import HostList, join_address
from pdserve.common.request import Job
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.server.spec import FrontSpec


class RoomPairing:
    """The dispatcher's `ExternalPairing`."""

    def __init__(self, front: FrontSpec) -> None:
        self._is_prefill = front.side == "prefill"
        self._allowed = HostList(front.allowed_prefill_hosts, "--allowed-prefill-hosts")

    def handoff_for(self, job: Job) -> Export | Import | None:
        if not isinstance(job, RoomJob):
            return None
        if self._is_prefill:
            return Export(job.key)
        if job.host not in self._allowed:
            message = f"This worker may not connect to {job.host!r}: see its --allowed-prefill-hosts."
            raise Refused(403, message, "bootstrap_host")
        host = "127.0.0.1" if job.host.lower() == "localhost" else job.host
        return Import(job.key, join_address(host, job.port))

    def translate(self, worker_id: str, frame: Frame, dispatcher: Dispatcher) -> Iterator[AttemptOutput]:
        """Prefill's request ends with its first token. If the worker has kept it, it is cancelled then."""
        for output in frame.outputs:
            request = dispatcher.requests.get(output.request)
            if not request or not request.source or request.source.attempt != output.attempt:
                if output.event == "kept":
                    dispatcher.outbox.messages.append((worker_id, Cancel(output.request, output.attempt)))
            elif output.event == "kept":
                request.source.key = ""  # no hand-off will follow, but the client still needs its token
            elif output.tokens and self._is_prefill and isinstance(request.job, RoomJob):
                if not request.source.key:
                    dispatcher.outbox.messages.append((worker_id, Cancel(output.request, output.attempt)))
                yield replace(output, event=output.event or "length")
            else:
                yield output

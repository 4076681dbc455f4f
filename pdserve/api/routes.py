"""How a protocol declares its routes and its errors, and what its handlers get from the server."""

import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response

from pdserve.api.backend import Backend, Served
from pdserve.api.config import ApiConfig
from pdserve.api.http.access import for_admin, owned, tenant_of
from pdserve.api.http.bodies import Bodies, ParseThreads
from pdserve.api.http.json_size import check_json_size
from pdserve.api.http.streaming import Flusher, ReplyResponse
from pdserve.api.images.downloads import Downloads
from pdserve.api.images.sources import NeedsDownloads, RequestImages
from pdserve.api.model import Models
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.reply import ErrorShape, HttpReply, openai_error
from pdserve.api.schemas import requests
from pdserve.api.schemas.replies import Error
from pdserve.api.sglang_bootstrap import Rooms, Side
from pdserve.common.errors import Refused

Body = TypeVar("Body")
T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Response]])

INLINE_BYTES = 2048  # a body this small is parsed faster than it can be passed to a thread


@dataclass(frozen=True)
class DeclaredRoute:
    method: str
    path: str
    handler: Callable[..., Awaitable[Response]]  # a FastAPI endpoint; its docstring describes the route
    body: Any  # the types of the request's and the reply's JSON, for the OpenAPI page
    reply: Any
    generates: bool  # it runs jobs, so its errors count in the request metrics


@dataclass
class ApiProtocol:
    """Errors on its paths, and on paths below them, have its shape, whichever layer raises them."""

    error: ErrorShape = openai_error
    error_type: Any = Error  # for the OpenAPI page
    streams: bool = True  # likewise
    routes: list[DeclaredRoute] = field(default_factory=list)

    def route(
        self, method: str, path: str, body: Any = None, reply: Any = None, generates: bool = False
    ) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            self.routes.append(DeclaredRoute(method, path, handler, body, reply, generates))
            return handler

        return declare


class FrontEnd:
    """What the routes of one app share."""

    def __init__(self, backend: Backend, config: ApiConfig, side: Side | None) -> None:
        self.backend = backend
        self.config = config
        self.created = int(time.time())
        self.models = Models(backend, config)
        self._side = side
        self._bodies = Bodies(config, self._takes_images)
        self._threads, self._flusher, self._downloads = ParseThreads(), Flusher(), Downloads(config)

    def _takes_images(self, request: Request) -> bool:
        return any(each.card.images for each in self.backend.served(tenant_of(request)))

    def default_name(self, request: Request) -> str | None:
        """For routes that describe or probe a model, and whose clients know of only one."""
        return next((each.name for each in self.backend.served(tenant_of(request))), None)

    def resolve(self, request: Request, name: str | None) -> Served:
        served = self.backend.resolve(name, tenant_of(request))
        request.state.weight_version = served.weight_version
        return served

    async def planner(self, request: Request, name: str | None) -> JobPlanner:
        served = self.resolve(request, name)
        model, state = await self.models.get(served.card), request.state
        planner = JobPlanner(model, self.config, served.longest_request, state.request_id, tenant_of(request))
        return replace(planner, adapter=served.adapter, adapters=served.adapters)

    async def handle(
        self,
        request: Request,
        kind: type[Body],
        work: Callable[[Body, JobPlanner], T],
        load: Callable[[Body], Awaitable[int]] | None = None,
    ) -> T:
        """Parse the body and do `work` on it, without blocking other clients. A disconnect cancels it.

        `load` runs between the two. It fetches what the body refers to, and returns that size in bytes.
        """
        async with self._bodies.receive(request) as received:
            data, abandoned = received.data, threading.Event()

            def parse() -> Body:
                takes_ids = getattr(kind, "takes_token_ids", False)
                check_json_size(data, self.config.max_request_tokens if takes_ids else 0)
                return requests.parse(data, kind)

            def plan() -> T:
                try:
                    return work(body, replace(planner, rooms=Rooms.of(data, self._side), abandoned=abandoned))
                except RecursionError:
                    raise Refused(400, "The body is nested too deeply.") from None

            async def run(size: int, step: Callable[[], Any]) -> Any:
                if size <= INLINE_BYTES:
                    return step()
                received.watch_client()
                return await self._threads.run(size, step, abandoned)

            body = await run(len(data), parse)
            loaded = await load(body) if load else 0
            planner = await self.planner(request, _model_name(body))
            try:
                result: T = await run(len(data) + loaded, plan)
            except NeedsDownloads as needed:  # only a plan shows which URLs are of images
                received.watch_client()
                async with self._downloads.fetch(needed.urls) as files:
                    planner = replace(planner, images=RequestImages(files), grammars={})
                    result = await run(len(data) + loaded + sum(map(len, files.values())), plan)
            for grammar, param in planner.grammars.items():
                received.watch_client()
                try:
                    await planner.model.grammars.check_async(grammar)
                except ValueError as error:
                    raise Refused(400, str(error), param) from None
            return result

    def respond(self, request: Request, reply: HttpReply) -> Response:
        """Run the reply's jobs, and send what they produce."""
        for sample in reply.samples:
            ids = (request.state.request_id, reply.id_of(sample))
            aliases = tuple(alias for each in ids for alias in (owned(request, each), for_admin(each)))
            sample.job = msgspec.structs.replace(sample.job, aliases=aliases)
        with_timings = request.headers.get("x-pdserve-timings") == "1"
        return ReplyResponse(reply, self.backend, self._flusher, self.config, with_timings)


def _model_name(body: Any) -> str | None:
    """As MODEL:ADAPTER if `lora_path` gives every prompt an adapter. The key then needs no right to MODEL."""
    given = getattr(body, "lora_path", None)
    names = given if isinstance(given, list) else [given]
    if names and all(name and isinstance(name, str) for name in names) and body.model != names[0]:
        return f"{body.model or ''}:{names[0]}"
    return body.model


def front_end(request: Request) -> FrontEnd:
    front: FrontEnd = request.app.state.front_end
    return front


async def generate_reply(
    request: Request, kind: type[Body], make_reply: Callable[[Body, JobPlanner], HttpReply]
) -> Response:
    """The usual handler of a route that generates."""
    front = front_end(request)
    return front.respond(request, await front.handle(request, kind, make_reply))


def json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")

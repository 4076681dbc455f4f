"""The HTTP application.

A request is received (http/bodies), parsed (protocols/schemas), turned into jobs (prompting/jobs) by its
route's `HttpReply` (protocols/), and run (output/generation) until it ends or its client disconnects.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from pdserve import __version__
from pdserve.api.backend import Backend
from pdserve.api.config import ApiConfig
from pdserve.api.http.access import AccessMiddleware, error_response
from pdserve.api.http.bodies import Bodies, ParseThreads
from pdserve.api.http.json_size import check_json_size
from pdserve.api.http.openapi import describe_bodies
from pdserve.api.http.streaming import Flusher, ReplyResponse
from pdserve.api.model import CurrentModel
from pdserve.api.output.generation import Generation
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.protocols import schemas, tokenizing
from pdserve.api.protocols.chat import ChatReply
from pdserve.api.protocols.completions import CompletionReply
from pdserve.api.protocols.sglang_bootstrap import Rooms, Side
from pdserve.api.protocols.sglang_generate import GenerateReply
from pdserve.api.reply import HttpReply
from pdserve.common.errors import Refused

Body = TypeVar("Body")
T = TypeVar("T")

INLINE_BYTES = 2048  # a body this small is parsed faster than it can be passed to a thread
TAKE_TOKEN_IDS = (schemas.CompletionRequest, schemas.GenerateRequest, schemas.DetokenizeRequest)
HEALTH_TIMEOUT = 20.0
OPEN_PATHS = ("/health", "/docs", "/openapi.json")
MODEL_INFO = ("model_path", "tokenizer_path", "model_type", "architectures", "vocab_size", "context_length")
WHERE_ROUTES_ARE = "OpenAI's begin with /v1, the live page is /dashboard, and /openapi.json lists all."


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        return AccessMiddleware(
            super().build_middleware_stack(), self.state.api_config, self.state.open_paths
        )

    def openapi(self) -> dict[str, Any]:
        return describe_bodies(super().openapi())


def create_app(
    backend: Backend, config: ApiConfig, open_paths: Sequence[str] = (), side: Side | None = None
) -> FastAPI:
    """The API over `backend`. The caller adds /health and its own routes.

    With an API key set, those routes need it too, unless they lie under one of `open_paths`.
    `side` is set for a worker's own server, whose requests may name a `bootstrap_room`.
    """
    app = _App(title="pdserve", version=__version__, redoc_url=None)
    app.state.api_config = config
    app.state.open_paths = (*OPEN_PATHS, *open_paths)
    for kind in (Refused, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    _add_routes(app, backend, config, side)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, Refused):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}."
        if error.status_code in (404, 405):
            asked = f"{request.method} {request.scope['path'][:100]}"
            methods = (error.headers or {}).get("Allow")
            remedy = f"That path takes {methods}." if methods else WHERE_ROUTES_ARE
            message = f"There is no route {asked}. {remedy}"
        response = error_response(Refused(error.status_code, message))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return error_response(Refused(400, f"Invalid `{first['loc'][-1]}`: {first['msg']}."))
    if isinstance(error, ClientDisconnect):
        return error_response(Refused(400, "The body ended early."))
    return error_response(Refused(500, "The server failed; its log has the cause."))


def json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def _add_routes(app: FastAPI, backend: Backend, config: ApiConfig, side: Side | None) -> None:
    current_model, created = CurrentModel(backend), int(time.time())
    bodies, parse_threads, flusher = Bodies(config), ParseThreads(), Flusher()

    async def new_planner(request: Request) -> JobPlanner:
        model = await current_model.get()
        return JobPlanner(model, config, backend.longest_request, request.state.request_id)

    async def handle(request: Request, kind: type[Body], work: Callable[[Body, JobPlanner], T]) -> T:
        """Parse the body and do `work` on it, without blocking other clients. A disconnect cancels it."""
        async with bodies.receive(request) as received:
            data, planner = received.data, await new_planner(request)

            def plan() -> T:
                check_json_size(data, config.max_request_tokens if kind in TAKE_TOKEN_IDS else 0)
                try:
                    return work(schemas.parse(data, kind), replace(planner, rooms=Rooms.of(data, side)))
                except RecursionError:
                    raise Refused(400, "The body is nested too deeply.") from None

            if len(data) <= INLINE_BYTES:
                result = plan()
            else:
                received.watch_client()
                result = await parse_threads.run(len(data), plan, planner.abandoned)
            for grammar, param in planner.grammars.items():
                received.watch_client()
                try:
                    await planner.model.grammars.check_async(grammar)
                except ValueError as error:
                    raise Refused(400, str(error), param) from None
            return result

    def respond(request: Request, reply: HttpReply) -> Response:
        with_timings = request.headers.get("x-pdserve-timings") == "1"
        return ReplyResponse(reply, backend, flusher, config, with_timings)

    def listing() -> dict[str, Any]:
        return {
            "id": backend.card.name,
            "object": "model",
            "created": created,
            "owned_by": "pdserve",
            "root": backend.card.model_path,
            "max_model_len": backend.longest_request,
        }

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        """Continue one prompt or several, given as text or token ids."""
        return respond(request, await handle(request, schemas.CompletionRequest, CompletionReply))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        """Write the next message of a conversation."""
        return respond(request, await handle(request, schemas.ChatRequest, ChatReply))

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        """SGLang's native route. A stream's text, ids and logprobs are cumulative."""
        return respond(request, await handle(request, schemas.GenerateRequest, GenerateReply))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """The token ids of a text, of several, or of a conversation's prompt."""
        return json_response(await handle(request, schemas.TokenizeRequest, tokenizing.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        """The text of a list of token ids, or of several."""
        return json_response(await handle(request, schemas.DetokenizeRequest, tokenizing.detokenize))

    @app.get("/v1/models")
    async def models() -> Response:
        """The served model, in a list."""
        return json_response({"object": "list", "data": [listing()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The served model, by name."""
        if name != backend.card.name:
            raise Refused(404, f"The model served here is {backend.card.name}.", "model")
        return json_response(listing())

    @app.get("/get_model_info")
    @app.get("/model_info")
    async def model_info() -> Response:
        """Where the model came from, and its architecture."""
        card = backend.card
        named = {field: getattr(card, field) for field in MODEL_INFO}
        return json_response({**named, "served_model_name": card.name, "is_generation": True})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """The special tokens and the chat template."""
        card = backend.card
        if card.tokenizer_json is None:
            raise Refused(404, "This model is served without a tokenizer.")
        template = card.chat_templates.get("default")
        sizes = {"model_max_length": backend.longest_request, "vocab_size": card.vocab_size}
        return json_response({**card.special_tokens, "chat_template": template, **sizes})

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """200 once two tokens have really been generated, the second by a decode worker; otherwise 503."""
        planner = await new_planner(request)
        params = schemas.SamplingParams(max_new_tokens=2, temperature=0, ignore_eos=True, priority=1 << 30)
        probe = GenerateReply(schemas.GenerateRequest(input_ids=[0], sampling_params=params), planner)
        ended = asyncio.Event()
        generation = Generation(backend, probe.samples, False, None, ended.set)
        try:
            generation.start()
            await asyncio.wait_for(ended.wait(), HEALTH_TIMEOUT)
        except Refused as refused:
            raise Refused(503, refused.message) from None
        except TimeoutError:
            raise Refused(503, f"No reply was generated in {HEALTH_TIMEOUT:.0f} s.") from None
        finally:
            generation.cancel()
        if generation.failed:
            raise Refused(503, generation.failed[1].message)
        return json_response({"status": "ok"})

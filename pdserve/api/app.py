"""The HTTP application.

A request is received (http/bodies) and decoded by its protocol (protocols/), into a `Conversation` if it is
one. That becomes jobs (prompting/), which run (output/generation) until they end or the client disconnects.
The protocol's `HttpReply` encodes what they produce.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from pdserve import __version__
from pdserve.api import protocols
from pdserve.api.backend import Backend
from pdserve.api.config import ApiConfig
from pdserve.api.http.access import AccessMiddleware, error_response
from pdserve.api.http.openapi import describe_bodies
from pdserve.api.http.tenants_file import TenantKeys
from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.api.protocols.responses.store import ResponseStore
from pdserve.api.reply import ErrorShape, openai_error
from pdserve.api.routes import ApiProtocol, FrontEnd
from pdserve.api.sglang_bootstrap import Side
from pdserve.common.errors import Refused


def find_protocols() -> list[ApiProtocol]:
    """A file under protocols/ adds its routes by declaring a `PROTOCOL`."""
    found = pkgutil.walk_packages(protocols.__path__, f"{protocols.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return [module.PROTOCOL for module in modules if hasattr(module, "PROTOCOL")]


PROTOCOLS = find_protocols()
GENERATING_PATHS = frozenset(route.path for each in PROTOCOLS for route in each.routes if route.generates)
OPEN_PATHS = ("/health", "/docs", "/openapi.json")
WHERE_ROUTES_ARE = "OpenAI's begin with /v1, the live page is /dashboard, and /openapi.json lists all."
_ERROR_SHAPES = [(f"{route.path}/", each.error) for each in PROTOCOLS for route in each.routes]


def _error_shape(path: str) -> ErrorShape:
    return next((shape for prefix, shape in _ERROR_SHAPES if f"{path}/".startswith(prefix)), openai_error)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        app, state = super().build_middleware_stack(), self.state
        return AccessMiddleware(app, state.api_config, state.tenants, state.open_paths, _error_shape)

    def openapi(self) -> dict[str, Any]:
        return describe_bodies(super().openapi(), PROTOCOLS)


def create_app(
    backend: Backend,
    config: ApiConfig,
    open_paths: Sequence[str] = (),
    side: Side | None = None,
    store: ResponseStore | None = None,
) -> FastAPI:
    """The API over `backend`. The caller adds /health and its own routes.

    With an API key set, those routes need it too, unless they lie under one of `open_paths`.
    `side` is set for a worker's own server, whose requests may name a `bootstrap_room`.
    """
    app = _App(title="pdserve", version=__version__, redoc_url=None)
    app.state.api_config = config
    app.state.tenants = TenantKeys(config.tenants_file) if config.tenants_file else None
    app.state.response_store = store or ResponseStore(ResponseStoreConfig())
    app.state.open_paths = (*OPEN_PATHS, *open_paths)
    app.state.front_end = FrontEnd(backend, config, side)
    for kind in (Refused, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    for protocol in PROTOCOLS:
        for route in protocol.routes:
            app.add_api_route(route.path, route.handler, methods=[route.method])
    return app


async def _explain(request: Request, error: Exception) -> Response:
    response = error_response(_refusal(request, error), request.scope)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _refusal(request: Request, error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, HTTPException):
        if error.status_code not in (404, 405):
            return Refused(error.status_code, f"{error.detail}.")
        asked = f"{request.method} {request.scope['path'][:100]}"
        methods = (error.headers or {}).get("Allow")
        remedy = f"That path takes {methods}." if methods else WHERE_ROUTES_ARE
        return Refused(error.status_code, f"There is no route {asked}. {remedy}")
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return Refused(400, f"Invalid `{first['loc'][-1]}`: {first['msg']}.")
    if isinstance(error, ClientDisconnect):
        return Refused(400, "The body ended early.")
    return Refused(500, "The server failed; its log has the cause.")

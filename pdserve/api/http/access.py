"""The outermost middleware: it assigns a request id, checks the API key, and refuses load over the limit."""

import hmac
import re
import secrets
from collections.abc import Callable, Sequence

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.api.config import ApiConfig
from pdserve.api.http.tenants_file import TenantKeys
from pdserve.api.reply import ErrorShape, openai_error
from pdserve.common.errors import Refused
from pdserve.common.tenants import Tenant

# They show other tenants' traffic.
OPERATOR_PATHS = ("/status", "/workers", "/metrics", "/server_info", "/get_server_info", "/v1/loads")
# Keys of a request's scope.
SERVER_SEND = "pdserve.send"  # `send` as the server gave it, under no middleware
AT_LIMIT = "pdserve.at_limit"  # true if the server already has as many requests as it takes
ERROR_SHAPE = "pdserve.error_shape"  # of the protocol that the path belongs to
_SANE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")


def error_response(refused: Refused, scope: Scope | None = None) -> Response:
    headers = {}
    if refused.status in (429, 503):
        headers["Retry-After"] = str(refused.retry_after)
    elif refused.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    message = refused.message.encode(errors="replace").decode()
    shape: ErrorShape = (scope or {}).get(ERROR_SHAPE, openai_error)
    status, body = shape(Refused(refused.status, message, refused.param))
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _given_keys(headers: Headers) -> list[str]:
    """OpenAI's clients send it as a bearer token, and Anthropic's as `x-api-key`."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [
        each.strip() for each in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    ]


def _has_key(headers: Headers, key: str | None) -> bool:
    if not key:
        return False
    return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in _given_keys(headers))


def tenant_of(request: Request) -> Tenant | None:
    tenant: Tenant | None = request.state.tenant
    return tenant


def owned(request: Request, name: str) -> str:
    """An id that only this request's tenant can name."""
    return f"{tenant.name if (tenant := tenant_of(request)) else ''}/{name}"


def for_admin(name: str) -> str:
    """An id that an administrator names, whichever tenant it belongs to."""
    return f"*/{name}"


def is_admin(request: Request) -> bool:
    config: ApiConfig = request.app.state.api_config
    key = config.admin_api_key or config.api_key
    return _has_key(request.headers, key) or not (key or config.tenants_file)


async def require_admin(request: Request) -> None:
    """For administrative routes: `dependencies=[Depends(require_admin)]`."""
    if not is_admin(request):
        is_known = tenant_of(request) or _has_key(request.headers, request.app.state.api_config.api_key)
        raise Refused(
            403 if is_known else 401, "This route needs the admin API key, as `Authorization: Bearer KEY`."
        )


class AccessMiddleware:
    """Paths under `open_paths` need no API key, and are served even when the server is full."""

    def __init__(
        self,
        app: ASGIApp,
        config: ApiConfig,
        tenants: TenantKeys | None,
        open_paths: Sequence[str],
        error_shape: Callable[[str], ErrorShape],
    ) -> None:
        self._error_shape = error_shape
        self._app = app
        self._keys = (config.api_key, config.admin_api_key) if config.api_key or config.tenants_file else ()
        self._tenants = tenants
        self._open_prefixes = tuple(f"{path.rstrip('/')}/" for path in open_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _SANE_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12)
        scope.setdefault("state", {})["request_id"] = request_id
        scope[SERVER_SEND] = send
        scope[ERROR_SHAPE] = self._error_shape(scope["path"])
        id_headers = [(b"x-request-id", request_id.encode())]
        if "anthropic-version" in headers:
            id_headers.append((b"request-id", request_id.encode()))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *id_headers]
                if version := scope["state"].get("weight_version"):
                    message["headers"].append((b"x-pdserve-weight-version", version.encode()))
            await send(message)

        is_open = f"{scope['path']}/".startswith(self._open_prefixes)
        scope["state"]["tenant"] = None
        if self._tenants and not is_open:
            await self._tenants.refresh()
        refusal = None if is_open else self._refusal(scope, headers)
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send_with_id)

    def _refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        if self._keys and not any(_has_key(headers, key) for key in self._keys):
            found = map(self._tenants.find, _given_keys(headers)) if self._tenants else ()
            tenant = scope["state"]["tenant"] = next(filter(None, found), None)
            if tenant is None:
                return Refused(
                    401, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                )
            if scope["path"].rstrip("/") in OPERATOR_PATHS:
                return Refused(
                    403, "This route shows all tenants' traffic, so a tenant's key may not read it."
                )
        if scope.get(AT_LIMIT):
            return Refused(503, "The server has too many open requests: try again shortly.")
        return None

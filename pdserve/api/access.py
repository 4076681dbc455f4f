"""What every request passes first: it gets an id, and shows its key."""

import hmac
import re
import secrets
from collections.abc import Sequence

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.api.config import ApiConfig
from pdserve.api.reply import error_body
from pdserve.api.streaming import SERVER_SEND
from pdserve.common.errors import Refused

RETRY_AFTER_SECONDS = 1
_SANE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")


def error_response(refused: Refused) -> Response:
    headers = {}
    if refused.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif refused.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    message = refused.message.encode(errors="replace").decode()
    body = msgspec.json.encode(error_body(refused.status, message, refused.param))
    return Response(body, refused.status, headers, "application/json")


def _shows(headers: Headers, key: str | None) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if not key or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(token.strip().encode("latin-1"), key.encode())


async def require_admin(request: Request) -> None:
    """For administrative routes: `dependencies=[Depends(require_admin)]`."""
    config: ApiConfig = request.app.state.api_config
    key = config.admin_api_key or config.api_key
    if key and not _shows(request.headers, key):
        status = 403 if _shows(request.headers, config.api_key) else 401
        raise Refused(status, "This route needs the admin API key, as `Authorization: Bearer KEY`.")


class Gate:
    """The outermost layer. With an API key set, every path needs it but those under `open_paths`."""

    def __init__(self, app: ASGIApp, config: ApiConfig, open_paths: Sequence[str]) -> None:
        self._app = app
        self._config = config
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

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        app = self._app
        if not self._admits(scope["path"], headers):
            app = error_response(Refused(401, "Send a valid API key, as `Authorization: Bearer KEY`."))
        await app(scope, receive, send_with_id)

    def _admits(self, path: str, headers: Headers) -> bool:
        config = self._config
        if not config.api_key or f"{path}/".startswith(self._open_prefixes):
            return True
        return _shows(headers, config.api_key) or _shows(headers, config.admin_api_key)

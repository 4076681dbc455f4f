"""Calling a router's administration routes."""

import json
from dataclasses import dataclass
from typing import Any

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class AdminConfig:
    """Router"""

    url: str = setting("http://127.0.0.1:30000", "The router's URL.")
    admin_api_key: str | None = setting(None, "The router's admin key. Default: --api-key.", secret=True)
    api_key: str | None = setting(None, "The router's API key.", secret=True)


def call_router(admin: AdminConfig, method: str, path: str) -> Any:
    """--url may end in /v1, as clients' base URLs do, and may lack http://."""
    from pdserve.registry.calls import CallFailed, call

    url = (admin.url if "://" in admin.url else f"http://{admin.url}").rstrip("/").removesuffix("/v1")
    key = admin.admin_api_key or admin.api_key
    try:
        return json.loads(call(method, url, path, {"Authorization": f"Bearer {key}"} if key else {}).body)
    except CallFailed as error:
        if error.status in (401, 403):
            remedy = " (give --api-key)" if method == "GET" else " (give --admin-api-key)"
        else:
            remedy = " (check --url)" if method == "GET" or not error.status else ""
        raise UsageError(f"{error}{remedy}") from None
    except ValueError:
        raise UsageError(f"{url} does not answer as a pdserve router does: check --url") from None


def find_worker(admin: AdminConfig, worker_id: str) -> dict[str, Any] | None:
    return next(
        (worker for worker in call_router(admin, "GET", "/workers") if worker["id"] == worker_id), None
    )

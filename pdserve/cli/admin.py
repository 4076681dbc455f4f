"""Calling a router's administration routes."""

import json
from dataclasses import dataclass
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.common.settings import setting

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class AdminConfig:
    """Router"""

    url: str = setting("http://127.0.0.1:30000", "The router.")
    admin_api_key: str | None = setting(None, "The router's admin key. Default: --api-key.", secret=True)
    api_key: str | None = setting(None, "The router's API key.", secret=True)


def call_router(admin: AdminConfig, method: str, path: str) -> Any:
    from pdserve.registry.calls import CallFailed, call

    key = admin.admin_api_key or admin.api_key
    try:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return json.loads(call(method, admin.url, path, headers).body)
    except CallFailed as error:
        remedy = {0: "check --url", 401: "give --admin-api-key", 403: "give --admin-api-key"}.get(
            error.status
        )
        raise UsageError(f"{error}{f' ({remedy})' if remedy else ''}") from None
    except ValueError:
        raise UsageError(f"{admin.url} does not answer as a pdserve router does: check --url") from None


def find_worker(admin: AdminConfig, worker_id: str) -> dict[str, Any] | None:
    return next(
        (worker for worker in call_router(admin, "GET", "/workers") if worker["id"] == worker_id), None
    )

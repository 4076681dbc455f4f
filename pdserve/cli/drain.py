"""`pdserve drain`"""

import json
import time
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from pdserve.cli.bench_serve import JsonFile
from pdserve.cli.options import with_settings
from pdserve.common.errors import UsageError
from pdserve.common.settings import setting

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class AdminConfig:
    """Router"""

    url: str = setting("http://127.0.0.1:30000", "The router.")
    admin_api_key: str | None = setting(None, "The router's admin key. Default: --api-key.", secret=True)
    api_key: str | None = setting(None, "The router's API key.", secret=True)


def _call(admin: AdminConfig, method: str, path: str) -> Any:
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


@with_settings
def drain(
    admin: AdminConfig,
    worker_id: Annotated[str, typer.Argument(metavar="ID", help="The worker, as `pdserve status` lists it.")],
    wait_timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to exit.")] = 150,
    json_file: JsonFile = None,
) -> None:
    """Move a worker's requests to other workers, and wait until it has exited."""
    from urllib.parse import quote

    from pdserve.bench.results.format import check_writable, write_bytes

    check_writable(json_file)
    began = time.monotonic()
    _call(admin, "POST", f"/workers/{quote(worker_id, safe='')}/drain")
    shown = None
    while worker := next((w for w in _call(admin, "GET", "/workers") if w["id"] == worker_id), None):
        line = f"{worker_id} is {worker['state']}, with {worker['running'] + worker['waiting']} requests"
        if time.monotonic() - began > wait_timeout:
            raise UsageError(f"after {wait_timeout:g} s {line}: raise --wait-timeout, or look at its log")
        if line != shown and worker["state"] != "ready":
            print(shown := line, flush=True)
        time.sleep(POLL_SECONDS)
    seconds = round(time.monotonic() - began, 2)
    print(f"{worker_id} has gone, after {seconds:.1f} s")
    if json_file:
        result = {"format": "pdserve.drain", "version": 1, "id": worker_id, "seconds": seconds}
        write_bytes(json_file, json.dumps(result).encode() + b"\n")

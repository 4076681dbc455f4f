"""`pdserve status`, `drain` and `role`: the commands that call a running router."""

import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import quote

import msgspec
import typer

from pdserve.cli.settings.options import JsonFile, save_json, with_settings
from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError

if TYPE_CHECKING:
    from pdserve.router.metrics.overview import ClusterStatus

POLL_SECONDS = 0.2
REFRESH_SECONDS = 1.0
ROLE_SECONDS = 10.0  # for a worker to confirm its new role

WorkerId = Annotated[str, typer.Argument(metavar="ID", help="The worker, as `pdserve status` lists it.")]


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
            any_key_reads = method == "GET" and error.status == 401  # a 403 is for a tenant's key
            remedy = " (give --api-key)" if any_key_reads else " (give --admin-api-key)"
        else:
            remedy = " (check --url)" if method == "GET" or not error.status else ""
        raise UsageError(f"{error}{remedy}") from None
    except ValueError:
        raise UsageError(f"{url} does not answer as a pdserve router does: check --url") from None


def find_worker(admin: AdminConfig, worker_id: str) -> dict[str, Any] | None:
    return {worker["id"]: worker for worker in call_router(admin, "GET", "/workers")}.get(worker_id)


def _fetch_status(admin: AdminConfig) -> "ClusterStatus":
    from pdserve.router.metrics.overview import STATUS_VERSION, ClusterStatus

    try:
        overview = msgspec.convert(call_router(admin, "GET", "/status"), ClusterStatus)
    except msgspec.ValidationError:
        overview = None
    if overview is None or overview.version != STATUS_VERSION:
        raise UsageError(f"{admin.url} does not answer as a pdserve router of this version does: check --url")
    return overview


@with_settings
def status(
    admin: AdminConfig,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    json_file: JsonFile = None,
) -> None:
    """Show a cluster's workers, throughput, latency and recent events. Exits 1 if it cannot serve."""
    from rich.live import Live

    from pdserve.common.system.console import plain_console
    from pdserve.router.metrics.terminal import render

    overview, console = _fetch_status(admin), plain_console()
    save_json(json_file, overview)
    if not watch:
        console.print(render(overview))
        raise typer.Exit(1 if overview.obstacle else 0)
    with Live(render(overview), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(REFRESH_SECONDS)
            try:
                live.update(render(_fetch_status(admin)), refresh=True)
            except UsageError as error:  # the router may be restarting, so keep polling
                live.update(str(error), refresh=True)


@with_settings
def drain(
    admin: AdminConfig,
    worker_id: WorkerId,
    wait_timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to exit.")] = 150,
    json_file: JsonFile = None,
) -> None:
    """Move a worker's requests to other workers, and wait until it has exited."""
    began = time.monotonic()
    call_router(admin, "POST", f"/workers/{quote(worker_id, safe='')}/drain")
    shown = None
    while worker := find_worker(admin, worker_id):
        line = f"{worker_id} is {worker['state']}, with {worker['running'] + worker['waiting']} requests"
        if time.monotonic() - began > wait_timeout:
            raise UsageError(f"after {wait_timeout:g} s {line}: raise --wait-timeout, or look at its log")
        if line != shown and worker["state"] != "ready":
            print(shown := line, flush=True)
        time.sleep(POLL_SECONDS)
    seconds = round(time.monotonic() - began, 2)
    print(f"{worker_id} has gone, after {seconds:.1f} s")
    save_json(json_file, {"format": "pdserve.drain", "version": 1, "id": worker_id, "seconds": seconds})


@with_settings
def role(
    admin: AdminConfig,
    worker_id: WorkerId,
    wanted: Annotated[
        Literal["prefill", "decode", "colocated", "auto"],
        typer.Argument(
            metavar="ROLE", help="prefill, decode or colocated; auto lets adaptive placement change it again."
        ),
    ],
    json_file: JsonFile = None,
) -> None:
    """Change a worker's role while it serves. The role then stays until you change it."""
    call_router(admin, "POST", f"/workers/{quote(worker_id, safe='')}/role/{wanted}")
    deadline, is_pinned = time.monotonic() + ROLE_SECONDS, wanted != "auto"
    while worker := find_worker(admin, worker_id):
        if worker["role_is_pinned"] == is_pinned and wanted in (worker["role"], "auto"):
            break
        if time.monotonic() > deadline:
            raise UsageError(f"after {ROLE_SECONDS:g} s {worker_id} has not confirmed it: look at its log")
        time.sleep(POLL_SECONDS)
    else:
        raise UsageError(f"{worker_id} has left the cluster: look at its log")
    future = "stays one" if is_pinned else "adaptive placement, if it is on, may change that"
    print(f"{worker_id} is a {worker['role']} worker, and {future}")
    roles = {each["role"] for each in call_router(admin, "GET", "/workers") if each["state"] == "ready"}
    if len(roles) == 1 and roles != {"colocated"}:
        print(f"Every worker is now a {worker['role']} worker, so each both prefills and decodes.")
    result = {"id": worker_id, "role": worker["role"], "pinned": is_pinned}
    save_json(json_file, {"format": "pdserve.role", "version": 1, **result})

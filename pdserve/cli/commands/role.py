"""`pdserve role`"""

import time
from typing import Annotated, Literal

import typer

from pdserve.cli.admin import POLL_SECONDS, AdminConfig, call_router, find_worker
from pdserve.cli.settings.options import JsonFile, save_json, with_settings
from pdserve.common.errors import UsageError

WAIT_SECONDS = 10.0


@with_settings
def role(
    admin: AdminConfig,
    worker_id: Annotated[str, typer.Argument(metavar="ID", help="The worker, as `pdserve status` lists it.")],
    wanted: Annotated[
        Literal["prefill", "decode", "colocated", "auto"],
        typer.Argument(
            metavar="ROLE", help="prefill, decode or colocated; auto lets adaptive placement change it again."
        ),
    ],
    json_file: JsonFile = None,
) -> None:
    """Change a worker's role while it serves. The role then stays until you change it."""
    from urllib.parse import quote

    call_router(admin, "POST", f"/workers/{quote(worker_id, safe='')}/role/{wanted}")
    deadline, is_pinned = time.monotonic() + WAIT_SECONDS, wanted != "auto"
    while worker := find_worker(admin, worker_id):
        if worker["role_is_pinned"] == is_pinned and wanted in (worker["role"], "auto"):
            break
        if time.monotonic() > deadline:
            raise UsageError(f"after {WAIT_SECONDS:g} s {worker_id} has not confirmed it: look at its log")
        time.sleep(POLL_SECONDS)
    else:
        raise UsageError(f"{worker_id} has left the cluster: look at its log")
    future = "stays one" if is_pinned else "SLOs may change that"
    print(f"{worker_id} is a {worker['role']} worker, and {future}")
    roles = {each["role"] for each in call_router(admin, "GET", "/workers") if each["state"] == "ready"}
    if len(roles) == 1 and roles != {"colocated"}:
        print(f"Every worker is now a {worker['role']} worker, so each both prefills and decodes.")
    result = {"id": worker_id, "role": worker["role"], "pinned": is_pinned}
    save_json(json_file, {"format": "pdserve.role", "version": 1, **result})

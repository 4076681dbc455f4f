"""`pdserve drain`"""

import time
from typing import Annotated

import typer

from pdserve.cli.admin import POLL_SECONDS, AdminConfig, call_router, find_worker
from pdserve.cli.settings.options import JsonFile, save_json, with_settings
from pdserve.common.errors import UsageError


@with_settings
def drain(
    admin: AdminConfig,
    worker_id: Annotated[str, typer.Argument(metavar="ID", help="The worker, as `pdserve status` lists it.")],
    wait_timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to exit.")] = 150,
    json_file: JsonFile = None,
) -> None:
    """Move a worker's requests to other workers, and wait until it has exited."""
    from urllib.parse import quote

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

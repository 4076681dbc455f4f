"""`pdserve status`"""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.cli.admin import AdminConfig, call_router
from pdserve.cli.settings.options import JsonFile, save_json, with_settings
from pdserve.common.errors import UsageError

if TYPE_CHECKING:
    from pdserve.router.metrics.overview import ClusterStatus

REFRESH_SECONDS = 1.0


def _fetch(admin: AdminConfig) -> "ClusterStatus":
    import msgspec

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

    overview, console = _fetch(admin), plain_console()
    save_json(json_file, overview)
    if not watch:
        console.print(render(overview))
        raise typer.Exit(1 if overview.obstacle else 0)
    with Live(render(overview), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(REFRESH_SECONDS)
            try:
                live.update(render(_fetch(admin)), refresh=True)
            except UsageError as error:  # the router may be restarting, so keep polling
                live.update(str(error), refresh=True)

"""`pdserve router`"""

import logging
from functools import partial
from typing import Annotated

import typer

from pdserve.api.config import ApiConfig
from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.cli.settings.options import with_settings
from pdserve.cli.settings.sglang_flags import SglangRouterFlags
from pdserve.common.config.routing import ListenConfig, RoutingConfig, SloConfig
from pdserve.common.config.worker import ShutdownConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.secret import AccessConfig
from pdserve.observe.config import ObserveConfig
from pdserve.registry.etcd.location import EtcdConfig

log = logging.getLogger(__name__)


def _fixed(*flags: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(*flags, metavar="URL", help=f"{help} Repeatable.", rich_help_panel="Workers")


def _worker_urls(given: list[str]) -> tuple[str, ...]:
    """A worker says what its role and its bootstrap port are, so a port after a URL is ignored."""
    from pdserve.registry.calls import parse_url

    words = [word for text in given for word in text.split()]
    urls = [word for word in words if not (word.isdigit() or word.lower() == "none")]
    if words and not urls:
        raise UsageError(f"{words[0]} follows no worker's URL: write --prefill URL [PORT]")
    return tuple(dict.fromkeys(parse_url(url).geturl().rstrip("/") for url in urls))


@partial(
    with_settings, unlisted=("watchdog_timeout", "metrics_port", "crash_dump_folder", "torch_profiler_dir")
)
def router(
    listening: ListenConfig,
    routing: RoutingConfig,
    api: ApiConfig,
    responses: ResponseStoreConfig,
    access: AccessConfig,
    etcd: EtcdConfig,
    shutdown: ShutdownConfig,
    observe: ObserveConfig,
    slo: SloConfig,
    sglang: SglangRouterFlags,
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="URL")] = None,
    registry: Annotated[
        str | None,
        typer.Option(
            help="etcd://HOST,HOST/PREFIX. Default: workers register at the router.",
            rich_help_panel="Workers",
        ),
    ] = None,
    prefill: Annotated[list[str] | None, _fixed(help="A prefill worker that serves HTTP.")] = None,
    decode: Annotated[list[str] | None, _fixed(help="A decode worker that serves HTTP.")] = None,
    colocated: Annotated[
        list[str] | None, _fixed("--colocated", "--worker-urls", help="A co-located worker that serves HTTP.")
    ] = None,
) -> None:
    """Run the load balancer. Workers register at it or in etcd, or are given as a fixed list."""
    from pdserve.common.net.address import WILDCARDS, bare_host, join_address, listen_many
    from pdserve.common.system.logs import configure_logging
    from pdserve.registry.calls import parse_url
    from pdserve.registry.etcd.client import import_stubs
    from pdserve.registry.etcd.location import ETCD_PORT, is_etcd, locate_etcd
    from pdserve.router.server.serve import serve_router
    from pdserve.router.server.spec import RouterSpec

    if more and not (prefill or decode or colocated):
        raise UsageError(f"{more[0]} follows no flag: give workers' URLs with --prefill and --decode")
    urls = _worker_urls([*(prefill or ()), *(decode or ()), *(colocated or ()), *(more or ())])
    etcd_url = registry if registry and is_etcd(registry) else None
    if etcd_url:
        if urls:
            raise UsageError("workers come from --registry or from --prefill and --decode: give only one")
        locate_etcd(etcd_url, etcd)
        import_stubs()
    # Any other URL may be the router's own, from settings that it shares with its workers.
    elif registry and parse_url(registry).port == ETCD_PORT:
        raise UsageError(f"--registry {registry} looks like etcd: write it with etcd:// in front")
    listeners = listen_many(listening.host, listening.port, "--port", listening.router_processes)
    configure_logging("router", observe.log_format, observe.log_level)
    which = "that URL, with this machine's address," if bare_host(listening.host) in WILDCARDS else "that URL"
    advice = "" if etcd_url or urls else f"; give workers {which} as --registry"
    log.info("listening on http://%s%s", join_address(listening.host, listeners[0].getsockname()[1]), advice)
    if etcd != EtcdConfig() and not etcd_url:
        log.warning("the --etcd flags have no effect: add --registry etcd://HOST")
    if registry and not etcd_url:
        log.info("--registry %s is for workers: a router reads only an etcd:// one", registry)
    sglang.explain()
    spec = RouterSpec(
        routing,
        api,
        access,
        observe,
        slo,
        shutdown.drain_timeout,
        etcd_url=etcd_url,
        worker_urls=urls,
        etcd=etcd,
        responses=responses,
    )
    serve_router(listeners, spec)

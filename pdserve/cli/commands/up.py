"""`pdserve up`"""

import json
import logging
import os
import secrets
import shlex
import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pdserve.api.config import ApiConfig
from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.cli.launch.layouts import SizesByPool, lay_out
from pdserve.cli.settings.options import as_command_line, with_settings
from pdserve.cli.settings.sglang_flags import SglangWorkerFlags
from pdserve.common.config.engine import EngineConfig, HostCacheConfig
from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.routing import ListenConfig, RoutingConfig, SloConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.config.worker import ShutdownConfig, WorkerConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.secret import AccessConfig
from pdserve.observe.config import ObserveConfig

if TYPE_CHECKING:
    from pdserve.common.card import ModelCard
    from pdserve.models.spec import ModelSpec
    from pdserve.router.server.service import Router

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
Mode = Literal["null", "prefill", "decode"]


def _check_pools(
    spec: "ModelSpec", sizes: SizesByPool, modes: Sequence[str], layouts: list[EngineConfig]
) -> None:
    """The advice names plain flags, which a pool's own flags would override."""
    from pdserve.models.loading.layouts import check_topology

    for mode, layout in zip(modes, layouts, strict=True):
        try:
            check_topology(spec, layout)
        except UsageError as error:
            if not sizes.given(mode):
                raise
            raise UsageError(f"for the {mode} pool, whose sizes begin with --{mode}-: {error}") from None


def _modes(prefill: int | None, decode: int | None, colocated: int) -> list[Mode]:
    default = 0 if colocated else 1
    counts: dict[Mode, int | None] = {"prefill": prefill, "decode": decode, "null": colocated}
    modes = [mode for mode, count in counts.items() for _ in range(default if count is None else count)]
    if not modes:
        raise UsageError("there is no worker to start: raise --prefill, --decode or --colocated")
    return modes


def _example(url: str, card: "ModelCard", api: ApiConfig) -> str:
    body: dict[str, object]
    limit = {} if card.embedding else {"max_tokens": 64}
    if card.embedding:
        path, body = "embeddings", {"input": "The sky is blue." if card.tokenizer_json else [1, 2, 3]}
    elif card.chat_templates:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    else:
        prompt = "The sky is blue because" if card.tokenizer_json else [1, 2, 3]
        path, body = "completions", {"prompt": prompt}
    key = ' -H "Authorization: Bearer $PDSERVE_API_KEY"' if api.api_key or api.tenants_file else ""
    data = shlex.quote(json.dumps({"model": card.name, **body, **limit}))
    return f"curl {shlex.quote(f'{url}/v1/{path}')}{key} -H 'Content-Type: application/json' -d {data}"


@with_settings
def up(
    model: ModelConfig,
    engine: EngineConfig,
    sizes: SizesByPool,
    host_cache: HostCacheConfig,
    speculation: SpeculationConfig,
    handoff: HandoffConfig,
    listening: ListenConfig,
    routing: RoutingConfig,
    api: ApiConfig,
    responses: ResponseStoreConfig,
    access: AccessConfig,
    shutdown: ShutdownConfig,
    observe: ObserveConfig,
    slo: SloConfig,
    sglang: SglangWorkerFlags,
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name, a folder, or a shape such as 8b.", show_default=False
        ),
    ] = "",
    prefill: Annotated[
        int | None, typer.Option(min=0, help="Prefill workers. Default: 1, or 0 with --colocated.")
    ] = None,
    decode: Annotated[
        int | None,
        typer.Option(min=0, help="Decode workers. Default: 1, or 0 with --colocated or for embeddings."),
    ] = None,
    colocated: Annotated[int, typer.Option(min=0, help="Workers that do both.")] = 0,
) -> None:
    """Run a whole cluster on this machine: a router and its workers."""
    from pdserve.cli.launch.supervisor import WorkerProcess, keep_running, share_machine, wait_until_ready
    from pdserve.common.net.address import bare_host, join_address, listen_many
    from pdserve.common.system.children import stop
    from pdserve.common.system.logs import configure_logging
    from pdserve.models.loading.files import describe_model
    from pdserve.models.loading.prepare import prepare_weights
    from pdserve.router.server.serve import serve_router
    from pdserve.router.server.spec import RouterSpec

    modes = _modes(prefill, decode, colocated)
    layouts = lay_out(engine, sizes, modes)
    access = replace(access, cluster_secret=access.cluster_secret or secrets.token_hex(32))
    host_cache.check(engine.disable_radix_cache)
    spec = RouterSpec(
        routing,
        api,
        access,
        observe,
        slo,
        shutdown.drain_timeout,
        expected_workers=sum(each.attn_dp_size for each in layouts),
        responses=responses,
    )
    model = replace(model, model_path=name or model.model_path)
    listeners = listen_many(listening.host, listening.port, "--port", listening.router_processes)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bare_host(listening.host), listening.host)
    url = f"http://{join_address(host, listeners[0].getsockname()[1])}"
    configure_logging("router", observe.log_format, observe.log_level)
    files = describe_model(model)
    if files.card.embedding and decode is None and "prefill" in modes:  # a decode worker would stay idle
        modes = _modes(prefill, 0, colocated)
        layouts = lay_out(engine, sizes, modes)
        spec = replace(spec, expected_workers=sum(each.attn_dp_size for each in layouts))
    _check_pools(files.spec, sizes, modes, layouts)
    shares = share_machine(layouts)
    if host_cache.enable_hierarchical_cache:
        host_cache = replace(host_cache, hicache_ranks=sum(each.topology.ranks for each in layouts))
    prepare_weights(model, files, shares, speculation)  # one download, and one error, for all workers
    log.info("starting %d worker%s for %s", len(modes), "s" if len(modes) > 1 else "", model.model_path)

    # Our own variables are already in the settings; inherited, they would override the workers' defaults.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PDSERVE_")}
    inherited["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    workers: list[WorkerProcess] = []

    async def supervise(router: "Router") -> None:
        await wait_until_ready(workers, router, handoff.transfer_timeout)
        example = _example(url, router.card, api)
        print(f"\npdserve is ready at {url}. Ctrl-C stops it. Try:\n\n  {example}\n", flush=True)
        await keep_running(workers, router)

    ports = 0
    try:
        for mode, share in zip(modes, shares, strict=True):
            config = WorkerConfig(mode, registry=url, host="::1" if host == "::1" else "127.0.0.1")
            port = observe.metrics_port and observe.metrics_port + ports
            # A worker's attention sets each add their leader's rank to its port.
            ports += 1 + share.tp_size - share.topology.attn_tp
            own = replace(observe, metrics_port=port)
            flags, hidden = as_command_line(
                model, share, host_cache, speculation, handoff, config, access, shutdown, own
            )
            workers.append(WorkerProcess("co-located" if mode == "null" else mode, flags, inherited | hidden))
        serve_router(listeners, spec, supervise)
    finally:
        stop([worker.process for worker in workers], signal.SIGINT, STOP_SECONDS)

"""Starting and stopping a worker process."""

import gc
import logging
import os
import secrets
import signal
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

from pdserve.common.address import WILDCARDS, address_facing, bare_host, is_loopback, join_address, listen
from pdserve.common.config import EngineConfig, HandoffConfig, ModelConfig, PatienceConfig, WorkerConfig
from pdserve.common.errors import UsageError
from pdserve.common.logs import configure_logging
from pdserve.common.peers import Role, WorkerInfo
from pdserve.common.secret import AccessConfig
from pdserve.engine.engine import Engine
from pdserve.registry.embedded import HttpAnnouncer, router_host
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.gate import Gate
from pdserve.transfer.transport import TransportContext
from pdserve.worker.core import WorkerCore
from pdserve.worker.loop import WorkerLoop
from pdserve.worker.sockets import ControlSockets

log = logging.getLogger(__name__)

CLOSE_SECONDS = 2.0  # for sockets and transports, before the process exits regardless


def _advertised_host(config: WorkerConfig, registry_host: str) -> str:
    host = bare_host(config.advertise_host or config.host)
    if host not in WILDCARDS:
        return "127.0.0.1" if host == "localhost" else host
    if config.advertise_host:
        raise UsageError(f"--advertise-host {host} cannot be dialled: give this machine's address")
    try:
        return address_facing(registry_host)
    except OSError as error:
        raise UsageError(
            f"there is no route to the registry at {registry_host} ({error}): check --registry, "
            "or set --advertise-host"
        ) from None


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _run(loop: WorkerLoop) -> int:
    """The process's exit status."""
    try:
        loop.run()
    except TimeoutError as error:
        log.error("exiting: %s", error)
        return 1
    except BaseException:
        log.exception("exiting after a failure; routers will move this worker's requests")
        return 1
    return 0


def _exit(status: int) -> NoReturn:
    """An ordinary exit would wait for the threads that run steps, and one of those may be stuck."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def serve_worker(
    model: ModelConfig,
    settings: EngineConfig,
    handoff: HandoffConfig,
    config: WorkerConfig,
    access: AccessConfig,
    patience: PatienceConfig,
) -> NoReturn:
    if not config.registry:
        raise UsageError("a worker needs --registry, the URL of a router, such as http://127.0.0.1:30000")
    if not (is_loopback(config.host) or access.cluster_secret or access.allow_unauthenticated_cluster):
        raise UsageError(
            f"listening on {config.host} needs a cluster secret: give every router and worker the same "
            "PDSERVE_CLUSTER_SECRET, or on a trusted network --allow-unauthenticated-cluster"
        )
    advertised = _advertised_host(config, router_host(config.registry))
    role: Role = "colocated" if config.disaggregation_mode == "null" else config.disaggregation_mode
    name = f"{role}-{secrets.token_hex(4)}"
    configure_logging(name)
    with ExitStack() as stack:
        # Ports first: a taken one should not cost a model load to find.
        sockets = stack.enter_context(
            closing(ControlSockets(config.host, config.disaggregation_bootstrap_port, access))
        )
        listen(config.host, config.transfer_port, "--transfer-port").close()
        engine = Engine(model, settings)
        page_bytes = {key: region.page_bytes for key, region in engine.regions.items()}
        gate = Gate(page_bytes)
        context = TransportContext(
            worker_id=name,
            regions=engine.regions,
            gate=gate,
            host=bare_host(config.host),
            advertise_host=advertised,
            port=config.transfer_port,
            ib_device=handoff.disaggregation_ib_device,
            timeout=handoff.transfer_timeout,
            secret=access.key("transfer"),
        )
        transports = open_transports(handoff.disaggregation_transfer_backend, context)
        for transport in transports.values():
            stack.enter_context(closing(transport))
        info = WorkerInfo(
            id=name,
            address=join_address(advertised, sockets.port),
            role=role,
            pid=os.getpid(),
            machine=_machine(),
            fingerprint=engine.fingerprint,
            context_length=engine.card.context_length,
            page_size=settings.page_size,
            total_pages=engine.scheduler.pool.total,
            max_running=settings.max_running_requests,
            endpoints=tuple(transport.endpoint for transport in transports.values()),
        )
        core = WorkerCore(info, engine.card, engine.scheduler, gate, page_bytes, handoff)
        loop = WorkerLoop(core, engine, sockets, transports, patience)
        signal.signal(signal.SIGINT, lambda *_: loop.stop())
        signal.signal(signal.SIGTERM, lambda *_: loop.post(core.drain))
        gc.freeze()  # a full collection of start-up's objects would stall a step
        sys.setswitchinterval(0.001)
        log.info("serving %s at %s", engine.card.name, info.address)
        stack.enter_context(closing(HttpAnnouncer(config.registry, info, access)))
        status = _run(loop)
        threading.Timer(CLOSE_SECONDS, _exit, [status]).start()
    _exit(status)

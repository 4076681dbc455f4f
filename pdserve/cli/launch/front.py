"""A worker with no registry serves HTTP through a router of its own, in a child process.

The worker registers with that router as with any other, but on a private port.
"""

import logging
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

from pdserve.common.config.worker import BOOTSTRAP_PORT, WorkerConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.address import WILDCARDS, HostList, bare_host, join_address, listen, own_address
from pdserve.common.net.secret import AccessConfig
from pdserve.router.server.multiprocess.supervisor import ProcessSpec, spawn_router, stop_routers
from pdserve.router.server.spec import FrontSpec, RouterSpec

log = logging.getLogger(__name__)


def _behind_front(config: WorkerConfig, access: AccessConfig) -> WorkerConfig:
    if config.role == "colocated" and not (access.cluster_secret or access.allow_unauthenticated_cluster):
        return replace(config, host="127.0.0.1", advertise_host=None)  # it has no peers: only HTTP is public
    if config.role == "prefill" and config.disaggregation_bootstrap_port is None:
        config = replace(config, disaggregation_bootstrap_port=BOOTSTRAP_PORT)
    if bare_host(config.host) in WILDCARDS and not config.advertise_host:
        config = replace(config, advertise_host=own_address(config.host))
    return config


def _public_socket(config: WorkerConfig) -> socket.socket:
    try:
        return listen(config.host, config.port, "--port")
    except UsageError as error:  # most often the port is the router's, which the worker was meant to join
        raise UsageError(f"{error}. To join a router instead of serving HTTP, give --registry URL") from None


class HttpFront:
    def __init__(self, config: WorkerConfig, spec: RouterSpec) -> None:
        HostList(config.allowed_prefill_hosts, "--allowed-prefill-hosts")
        inner = _behind_front(config, spec.access)
        spec = replace(
            spec,
            name=f"{config.role}-http",
            routing=replace(spec.routing, failover_timeout=0),  # no other worker will come
            expected_workers=1,
            front=FrontSpec(
                None if config.role == "colocated" else config.role, config.allowed_prefill_hosts
            ),
        )
        with _public_socket(config) as public, listen("127.0.0.1", 0, "--port") as private:
            self._child = spawn_router(ProcessSpec(spec, public.fileno(), private.fileno()))
            self.worker_config = replace(inner, registry=f"http://127.0.0.1:{private.getsockname()[1]}")
            address = join_address(config.host, public.getsockname()[1])
        log.info("there is no --registry, so this worker serves HTTP itself, at http://%s", address)

    def watch(self, on_exit: Callable[[int], None]) -> None:
        threading.Thread(target=lambda: on_exit(self._child.wait()), name="front", daemon=True).start()

    def close(self) -> None:
        stop_routers(self._child)

"""Which transports a worker opens."""

import logging
from importlib.util import find_spec

from pdserve.common.errors import UsageError
from pdserve.common.net.address import is_loopback
from pdserve.transfer.backends import mooncake, nixl
from pdserve.transfer.backends.local import open_local
from pdserve.transfer.backends.tcp import open_tcp
from pdserve.transfer.io.cuda import CudaDevice, gpu_of
from pdserve.transfer.io.rdma_devices import RdmaPort, choose_ports
from pdserve.transfer.transport import Transport, TransportContext

log = logging.getLogger(__name__)

TRANSPORTS = ("local", "mooncake", "nixl", "tcp")  # in order of preference
_PACKAGES = {"mooncake": ("mooncake",), "nixl": nixl.BUILDS}


def is_installed(name: str) -> bool:
    return name not in _PACKAGES or any(find_spec(package) for package in _PACKAGES[name])


def check_choice(backend: str, ib_device: str | None) -> None:
    """Report a missing library or RDMA device before the model is loaded."""
    if not is_installed(backend):
        remedy = (mooncake if backend == "mooncake" else nixl).INSTALL
        raise UsageError(f"the transport {backend} is not installed: {remedy}")
    if ib_device and backend not in ("tcp", "local"):
        choose_ports(ib_device)


def open_transports(backend: str, context: TransportContext) -> dict[str, Transport]:
    """The transports for a `--disaggregation-transfer-backend`, by name, the preferred one first."""
    if backend not in ("auto", *TRANSPORTS):
        raise UsageError(f"there is no transport {backend!r}: choose from auto, {', '.join(TRANSPORTS)}")
    if backend == "tcp":
        return {"tcp": open_tcp(context)}
    if backend == "local":
        return {"local": open_local(context)}
    gpu = gpu_of(context.regions)
    ports = choose_ports(context.ib_device, gpu.pci_address() if gpu else None)
    if backend != "auto":
        return {backend: _open_library(backend, context, gpu, ports)}
    tcp = open_tcp(context)
    opened: dict[str, Transport] = {}
    try:
        opened |= _open_rdma(context, gpu, ports)
    except UsageError:
        tcp.close()
        raise
    try:
        opened = {"local": open_local(context), **opened}
    except UsageError as error:
        log.warning("%s", error)
    return {**opened, "tcp": tcp}


def _open_rdma(
    context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]
) -> dict[str, Transport]:
    """The first library that works, if RDMA could be of use."""
    # A worker on loopback has no peer on another host, and must not open the libraries' ports unasked.
    if not ports or (is_loopback(context.host) and not context.ib_device):
        return {}
    problems = []
    for name in filter(is_installed, _PACKAGES):
        try:
            return {name: _open_library(name, context, gpu, ports)}
        except UsageError as error:
            problems.append(str(error))
    problem = "; ".join(problems) or f"neither Mooncake nor NIXL is installed: {nixl.INSTALL}"
    if context.ib_device:
        raise UsageError(f"--disaggregation-ib-device cannot be used: {problem}")
    log.warning("%s stays unused, and KV pages go to other hosts over tcp: %s", ports[0].device, problem)
    return {}


def _open_library(
    name: str, context: TransportContext, gpu: CudaDevice | None, ports: list[RdmaPort]
) -> Transport:
    transport = (mooncake.open_mooncake if name == "mooncake" else nixl.open_nixl)(context, gpu, ports)
    if transport.endpoint.rdma:
        log.info("%s uses %s", name, ", ".join(port.device for port in ports))
    else:
        log.warning("%s runs without RDMA here; `pdserve doctor` says why", name)
    where = " on every interface" if name == "mooncake" else ""
    log.warning("%s listens%s and authenticates nobody: keep it on a trusted network", name, where)
    return transport

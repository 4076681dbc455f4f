"""The machine's RDMA ports, and the choice among them."""

import os
from dataclasses import dataclass
from pathlib import Path

from pdserve.common.errors import UsageError
from pdserve.common.system.devices import nvidia_cards, read_sysfs

ROOT = Path("/")


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: int
    state: str
    link_layer: str
    gigabits: float
    accessible: bool  # a container may see a device in /sys that it cannot open
    place: Path  # in the PCI tree
    numa_node: str
    is_efa: bool  # AWS's NIC, which has no ordinary queue pairs and is driven through libfabric

    @property
    def problem(self) -> str | None:
        if self.state != "ACTIVE":
            needs = "a subnet manager" if self.link_layer == "InfiniBand" else "its network interface up"
            return f"{self.device} port {self.number} is {self.state}: it needs a cable and {needs}"
        if not self.accessible:
            return f"{self.device} cannot be opened: load ib_uverbs, and give a container /dev/infiniband"
        return None


def rdma_ports(root: Path = ROOT) -> list[RdmaPort]:
    openable = {
        read_sysfs(verbs / "ibdev")
        for verbs in root.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
    }
    ports = []
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        device = port.parent.parent
        ports.append(
            RdmaPort(
                device=device.name,
                number=int(port.name),
                state=read_sysfs(port / "state").rpartition(" ")[2] or "UNKNOWN",
                link_layer=read_sysfs(port / "link_layer"),
                gigabits=float(read_sysfs(port / "rate").partition(" ")[0] or 0),
                accessible=device.name in openable,
                place=(device / "device").resolve(),
                numa_node=read_sysfs(device / "device/numa_node"),
                is_efa=(device / "device/driver").resolve().name == "efa",
            )
        )
    return ports


def has_peer_memory(root: Path = ROOT) -> bool:
    """Whether NVIDIA's module for GPUDirect is loaded. Without it, a NIC needs dma-buf."""
    return any((root / "sys/module" / module).exists() for module in ("nvidia_peermem", "nv_peer_mem"))


def choose_ports(wanted: str | None, gpu_pci: str | None = None, root: Path = ROOT) -> list[RdmaPort]:
    """The ports that `--disaggregation-ib-device` names, or else the working one nearest to the GPU."""
    ports = rdma_ports(root)
    names = dict.fromkeys(name.strip() for name in (wanted or "").split(",") if name.strip())
    if names:
        return [_named(name, ports) for name in names]
    working = [port for port in ports if port.problem is None]
    if not working or not gpu_pci:
        return _nearest(working, None)[:1]
    best = _nearest(working, root / "sys/bus/pci/devices" / gpu_pci)
    # GPUs that are equally near to several NICs take them in the order of their PCI addresses. Those are
    # the host's, whereas every container with one GPU calls it GPU 0.
    earlier = [gpu for gpu in nvidia_cards(root) if gpu.name < gpu_pci]
    return [best[sum(_nearest(working, gpu) == best for gpu in earlier) % len(best)]]


def _nearest(ports: list[RdmaPort], gpu: Path | None) -> list[RdmaPort]:
    ranks = {port: _rank(port, gpu and gpu.resolve()) for port in ports}
    return [port for port, rank in ranks.items() if rank == max(ranks.values())]


def _named(name: str, ports: list[RdmaPort]) -> RdmaPort:
    matches = [port for port in ports if name in (port.device, f"{port.device}:{port.number}")]
    if not matches:
        present = ", ".join(dict.fromkeys(port.device for port in ports))
        remedy = f"choose from {present}" if present else "this machine has none, so leave the flag out"
        raise UsageError(f"--disaggregation-ib-device: there is no RDMA device {name}: {remedy}")
    port = min(matches, key=lambda port: port.problem is not None)
    if port.problem:
        raise UsageError(f"--disaggregation-ib-device: {port.problem}")
    return port


def _rank(port: RdmaPort, gpu: Path | None) -> tuple[int, bool, float]:
    if gpu is None:
        return 0, False, port.gigabits
    shared_bridges = len(Path(os.path.commonpath([port.place, gpu])).parts)
    return shared_bridges, port.numa_node == read_sysfs(gpu / "numa_node"), port.gigabits

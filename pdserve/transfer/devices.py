"""The machine's RDMA ports, and the choice among them."""

import os
from dataclasses import dataclass
from pathlib import Path

from pdserve.common.errors import UsageError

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
        _read(verbs / "ibdev")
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
                state=_read(port / "state").rpartition(" ")[2] or "UNKNOWN",
                link_layer=_read(port / "link_layer"),
                gigabits=float(_read(port / "rate").partition(" ")[0] or 0),
                accessible=device.name in openable,
                place=(device / "device").resolve(),
                numa_node=_read(device / "device/numa_node"),
            )
        )
    return ports


def choose_ports(
    wanted: str | None, gpu_pci: str | None = None, gpu_index: int = 0, root: Path = ROOT
) -> list[RdmaPort]:
    """The ports that `--disaggregation-ib-device` names, or else the working one nearest to the GPU."""
    ports = rdma_ports(root)
    names = dict.fromkeys(name.strip() for name in (wanted or "").split(",") if name.strip())
    if names:
        return [_named(name, ports) for name in names]
    gpu = (root / "sys/bus/pci/devices" / gpu_pci).resolve() if gpu_pci else None
    ranks = {port: _rank(port, gpu) for port in ports if port.problem is None}
    best = [port for port, rank in ranks.items() if rank == max(ranks.values())]
    # GPUs that are equally near to several NICs take different ones.
    return [best[gpu_index % len(best)]] if best else []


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
    return shared_bridges, port.numa_node == _read(gpu / "numa_node"), port.gigabits


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

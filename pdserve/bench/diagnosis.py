"""What `pdserve doctor` looks at. Each problem comes with its remedy."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from pdserve.bench.transfer import TransferResult
from pdserve.common.errors import UsageError
from pdserve.transfer import mooncake, nixl
from pdserve.transfer.catalog import TRANSPORTS, is_installed
from pdserve.transfer.cuda import Gpu
from pdserve.transfer.devices import ROOT, RdmaPort, choose_ports, rdma_ports

TRIAL_SECONDS = 180
_SUPPORTS_DMA_BUF = 124  # a device attribute of the CUDA driver


class Check(Struct):
    subject: str
    # "absent" is an optional thing that this machine does without; "problem" is there but broken.
    status: Literal["ok", "absent", "problem"]
    detail: str
    remedy: str | None = None


class Diagnosis(Struct):
    checks: list[Check]
    version: int = 1


class _Card(Struct):
    index: int
    name: str
    gib: float
    pci: str
    dma_buf: bool


def diagnose(ib_device: str | None) -> Diagnosis:
    choose_ports(ib_device)  # a wrong name is the operator's mistake, not a finding
    ports, cards = rdma_ports(), _cards()
    has_rdma = any(port.problem is None for port in ports)
    checks = [_check_card(card, ib_device) for card in cards] or [check_no_gpu()]
    checks += check_ports(ports)
    checks.append(check_gpudirect([card.dma_buf for card in cards], has_rdma))
    checks.append(check_locked_memory(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], has_rdma))
    checks += [_try_transport(name, "cuda" if cards else "cpu", ib_device, has_rdma) for name in TRANSPORTS]
    return Diagnosis(checks)


def _cards() -> list[_Card]:
    if not os.path.exists("/dev/nvidiactl"):
        return []
    import torch

    cards = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        properties = torch.cuda.get_device_properties(index)
        speck = torch.empty(1, device=f"cuda:{index}")
        gpu = Gpu(speck.data_ptr())
        dma_buf = bool(gpu.attribute(_SUPPORTS_DMA_BUF))
        cards.append(
            _Card(index, properties.name, properties.total_memory / 2**30, gpu.pci_address(), dma_buf)
        )
    return cards


def _check_card(card: _Card, ib_device: str | None) -> Check:
    nics = ", ".join(port.device for port in choose_ports(ib_device, card.pci, card.index))
    detail = f"{card.name}, {card.gib:.0f} GiB, at {card.pci}" + (f", takes {nics}" if nics else "")
    return Check(f"GPU {card.index}", "ok", detail)


def check_no_gpu(root: Path = ROOT) -> Check:
    if (root / "dev/nvidiactl").exists():
        remedy = "install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES"
        return Check("GPU", "problem", "the NVIDIA driver is loaded, but torch sees no GPU", remedy)
    remedy = "to use one, install the NVIDIA driver, and give a container --gpus all"
    return Check("GPU", "absent", "none: workers run on the CPU", remedy)


def check_ports(ports: list[RdmaPort]) -> list[Check]:
    if not ports:
        remedy = "if the host has an RDMA NIC, install rdma-core and load the NIC's driver"
        return [Check("RDMA", "absent", "no device: KV pages go to other hosts over tcp", remedy)]
    working = any(port.problem is None for port in ports)  # a spare port without a cable is no fault
    return [
        Check(
            f"RDMA {port.device}:{port.number}",
            "ok" if port.problem is None else "absent" if working else "problem",
            f"{port.state}, {port.link_layer}, {port.gigabits:g} Gb/s",
            port.problem,
        )
        for port in ports
    ]


def check_gpudirect(dma_buf: list[bool], has_rdma: bool, root: Path = ROOT) -> Check:
    """`dma_buf` says of each GPU whether it can export its memory that way."""
    if not dma_buf:
        return Check("GPUDirect", "absent", "not needed without a GPU")
    if any((root / "sys/module" / module).exists() for module in ("nvidia_peermem", "nv_peer_mem")):
        return Check("GPUDirect", "ok", "the peer-memory module is loaded")
    if all(dma_buf):
        return Check("GPUDirect", "ok", "through dma-buf; if a library cannot register, load nvidia-peermem")
    detail = "a NIC cannot reach GPU memory: neither nvidia-peermem nor dma-buf is there"
    remedy = "modprobe nvidia-peermem, or install NVIDIA's open kernel modules"
    return Check("GPUDirect", "problem" if has_rdma else "absent", detail, remedy)


def check_locked_memory(limit: int, has_rdma: bool) -> Check:
    if limit == resource.RLIM_INFINITY:
        return Check("locked memory", "ok", "unlimited")
    detail = f"limited to {limit / 2**20:,.1f} MiB"
    if not has_rdma:
        return Check("locked memory", "ok", f"{detail}, which matters only for RDMA")
    remedy = "ulimit -l unlimited; in Docker --ulimit memlock=-1; in systemd LimitMEMLOCK=infinity"
    return Check("locked memory", "problem", f"{detail}, and RDMA locks the whole KV pool", remedy)


def _try_transport(name: str, device: str, ib_device: str | None, has_rdma: bool) -> Check:
    """Move a page between two fresh processes, so that even a crash in a library is only a finding."""
    subject = f"transport {name}"
    install = {"mooncake": mooncake.INSTALL, "nixl": nixl.INSTALL}.get(name)
    if not is_installed(name):
        return Check(subject, "absent", "not installed", install)
    try:
        result = _trial(name, device, ib_device)
    except UsageError as error:
        remedy = f"`pdserve bench transfer --transport {name}` shows the whole log"
        return Check(subject, "problem", str(error), remedy)
    over_rdma = any(row.rdma for row in result.rows)
    how = " on an RDMA device" if over_rdma else " without RDMA" if install else ""
    detail = f"moved a page of {'GPU' if device == 'cuda' else 'host'} memory{how}"
    if install and has_rdma and not over_rdma:
        return Check(subject, "problem", detail, "unset MC_FORCE_TCP")
    return Check(subject, "ok", detail)


def _trial(name: str, device: str, ib_device: str | None) -> TransferResult:
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "pdserve", "bench", "transfer", "--tokens=1", "--repeats=1"]
        command += [f"--transport={name}", f"--device={device}", f"--json={file.name}"]
        command += [f"--disaggregation-ib-device={ib_device}"] if ib_device else []
        try:
            ran = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=TRIAL_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"one page took more than {TRIAL_SECONDS} s") from None
        if ran.returncode:
            _, found, message = ran.stderr.rpartition("pdserve: error: ")
            raise UsageError(message.splitlines()[0] if found else f"it ended with status {ran.returncode}")
        return msgspec.json.decode(Path(file.name).read_bytes(), type=TransferResult)

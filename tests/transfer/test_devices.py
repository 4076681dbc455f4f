"""Choosing NICs and transports, and doctor's findings, on a made-up /sys."""

import os
import resource
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from pdserve.bench.micro.transfer.pool import SyntheticPool
from pdserve.cli import diagnosis
from pdserve.cli.diagnosis import check_gpudirect, check_locked_memory, check_no_gpu, check_ports
from pdserve.common.errors import UsageError
from pdserve.transfer import catalog
from pdserve.transfer.backends import mooncake, nixl
from pdserve.transfer.io.onesided import Target
from pdserve.transfer.io.rdma_devices import choose_ports, has_peer_memory, rdma_ports
from pdserve.transfer.transport import TransportContext

GPUS = {
    "0000:03:00.0": ("pci0/switch-a", 0),
    "0000:13:00.0": ("pci0/switch-b", 0),
    "0000:83:00.0": ("pci9", 1),
    "0000:85:00.0": ("pci9", 1),
    "0000:87:00.0": ("pci9", 1),
}


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def add_nic(root, name, place, numa, state="4: ACTIVE", rate=400, accessible=True):
    device, number = root / "sys/class/infiniband" / name, name[-1]
    put(root / "sys/devices" / place / name / "numa_node", numa)
    link(device / "device", root / "sys/devices" / place / name)
    put(device / "ports/1/state", state)
    put(device / "ports/1/rate", f"{rate} Gb/sec (4X NDR)")
    put(device / "ports/1/link_layer", "InfiniBand")
    put(root / f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
    if accessible:
        put(root / f"dev/infiniband/uverbs{number}")


@pytest.fixture
def root(tmp_path):
    for address, (place, numa) in GPUS.items():
        put(tmp_path / "sys/devices" / place / address / "numa_node", numa)
        link(tmp_path / "sys/bus/pci/devices" / address, tmp_path / "sys/devices" / place / address)
        put(tmp_path / "sys/devices" / place / address / "vendor", "0x10de")
        put(tmp_path / "sys/devices" / place / address / "class", "0x030200")
    add_nic(tmp_path, "mlx5_0", "pci0/switch-b", 0, state="1: DOWN")
    add_nic(tmp_path, "mlx5_1", "pci0/switch-a", 0, rate=25)
    add_nic(tmp_path, "mlx5_2", "pci0/switch-a", 0)
    add_nic(tmp_path, "mlx5_3", "pci8", 1)
    add_nic(tmp_path, "mlx5_4", "pci8", 1)
    add_nic(tmp_path, "mlx5_5", "pci9", 1, accessible=False)
    return tmp_path


def names(ports):
    return [port.device for port in ports]


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("0000:03:00.0", "mlx5_2"),  # the faster of two on its switch
        ("0000:13:00.0", "mlx5_2"),  # its own is down
        ("0000:83:00.0", "mlx5_3"),  # the same NUMA node
        ("0000:85:00.0", "mlx5_4"),  # it ties with the one before, though each is GPU 0 in its own pod
        ("0000:87:00.0", "mlx5_3"),
        (None, "mlx5_2"),
    ],
)
def test_a_gpu_takes_its_nearest_working_nic(root, gpu, expected):
    assert names(choose_ports(None, gpu, root)) == [expected]


def test_a_list_of_names_is_taken_as_given(root):
    assert names(choose_ports(" mlx5_4, mlx5_1:1,mlx5_4,", "0000:03:00.0", root)) == ["mlx5_4", "mlx5_1"]


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("mlx5_9", "choose from mlx5_0, "), ("mlx5_2,mlx5_0", "subnet manager"), ("mlx5_5", "/dev/infiniband")],
)
def test_a_device_that_cannot_work_is_an_error(root, name, remedy):
    with pytest.raises(UsageError, match=remedy):
        choose_ports(name, root=root)


def test_doctors_findings(root):
    ports = rdma_ports(root)
    assert [check.status for check in check_ports(ports)] == ["absent", "ok", "ok", "ok", "ok", "absent"]
    assert check_no_gpu(root).status == "absent"
    put(root / "dev/nvidiactl")
    problems = [
        *check_ports(ports[:1]),
        check_no_gpu(root),
        check_gpudirect([True, False], True, root),
        check_locked_memory(8 << 20, has_rdma=True),
    ]
    assert all(check.status == "problem" and check.remedy for check in problems)
    put(root / "sys/module/nvidia_peermem/version")
    fine = [
        check_gpudirect([False], True, root),
        check_locked_memory(8 << 20, has_rdma=False),
        check_locked_memory(resource.RLIM_INFINITY, has_rdma=True),
    ]
    assert {check.status for check in fine} == {"ok"}


def open_and_close(backend, **settings):
    pool = SyntheticPool(1, 4096, "cpu")
    transports = catalog.open_transports(backend, TransportContext("w", pool.regions, pool.gate, **settings))
    for transport in transports.values():
        transport.close()
    return list(transports)


@pytest.fixture
def no_libraries(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    for package in ("mooncake", "mooncake.engine", "nixl_cu12", "nixl_cu13"):
        monkeypatch.setitem(sys.modules, package, None)


def test_auto_opens_no_library_on_loopback(root, monkeypatch):
    monkeypatch.setattr(catalog, "choose_ports", lambda *given: choose_ports(*given, root))
    assert open_and_close("auto") == ["local", "tcp"]


def test_auto_says_why_a_nic_stays_unused(root, monkeypatch, no_libraries, network, caplog):
    monkeypatch.setattr(catalog, "choose_ports", lambda *given: choose_ports(*given, root))
    monkeypatch.setattr(catalog, "is_loopback", lambda host: False)
    assert open_and_close("auto") == ["local", "tcp"]
    assert "mlx5_2 stays unused" in caplog.text and "pip install" in caplog.text
    with pytest.raises(UsageError, match="pip install"):
        open_and_close("auto", ib_device="mlx5_2")


@pytest.mark.parametrize(
    ("backend", "remedy"),
    [("mooncake", "pip install mooncake-transfer"), ("nixl", "pip install nixl-cu"), ("ucx", "choose from")],
)
def test_a_named_transport_never_falls_back(no_libraries, backend, remedy):
    with pytest.raises(UsageError, match=remedy):
        open_and_close(backend)


@pytest.fixture
def recorders(monkeypatch, root):
    """Stand-ins for both libraries, to see what we ask of them for hardware that is not here."""
    engine, bindings = MagicMock(SUPPORT_EFA=False), MagicMock()
    calls = engine.TransferEngine()
    calls.initialize.return_value = calls.register_memory.return_value = calls.get_rpc_port.return_value = 0
    bindings.nixlAgent().getLocalMD.return_value = b""
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "mooncake.engine", engine)
    monkeypatch.setattr(nixl, "_bindings", lambda: bindings)
    monkeypatch.setattr(mooncake, "has_peer_memory", lambda: has_peer_memory(root))
    return engine, bindings.nixlAgent()


def open_on(opener, root):
    pool = SyntheticPool(1, 4096, "cpu")
    opener(
        TransportContext("w", pool.regions, pool.gate), MagicMock(index=0), choose_ports("mlx5_2", root=root)
    )


@pytest.mark.parametrize(
    ("is_loaded", "given", "expected"), [(False, None, "0"), (True, None, None), (False, "1", "1")]
)
def test_mooncake_is_told_to_use_dma_buf_without_the_peer_memory_module(
    recorders, root, is_loaded, given, expected
):
    if is_loaded:
        put(root / "sys/module/nvidia_peermem/version")
    if given:
        os.environ["WITH_NVIDIA_PEERMEM"] = given
    open_on(mooncake.open_mooncake, root)
    assert os.environ.get("WITH_NVIDIA_PEERMEM") == expected


@pytest.mark.parametrize(("gpu", "device", "reads"), [(0, None, 1), (0, "mlx5_2", 0), (None, None, 0)])
def test_mooncake_reads_back_only_what_its_tcp_copies_to_a_gpu(recorders, root, gpu, device, reads):
    pool, calls = SyntheticPool(1, 4096, "cpu"), recorders[0].TransferEngine()
    ports = choose_ports(device, root=root) if device else []
    context = TransportContext("w", pool.regions, pool.gate)
    library = mooncake.Mooncake(context, None, ports)
    calls.batch_transfer_sync_write.return_value = calls.transfer_sync_read.return_value = 0
    write = partial(library.start, Target("peer", library.contact, {}, gpu), [(1, 200, 8), (9, 100, 8)])
    assert write().wait(10)
    assert [each.args[2:] for each in calls.transfer_sync_read.call_args_list] == [(100, 1)] * reads
    if reads:
        calls.transfer_sync_read.return_value = -1
        with pytest.raises(OSError, match="read after a write"):
            write().wait(10)


@pytest.mark.parametrize("chosen_by", ["the device", "the variables"])
def test_both_libraries_are_given_efas_protocol(recorders, root, chosen_by):
    engine, agent = recorders

    def protocols():
        open_on(mooncake.open_mooncake, root)
        open_on(nixl.open_nixl, root)
        return engine.TransferEngine().initialize.call_args.args[2], agent.createBackend.call_args.args[0]

    assert protocols() == ("rdma", "UCX")
    if chosen_by == "the device":
        link(root / "sys/class/infiniband/mlx5_2/device/driver", root / "sys/bus/pci/drivers/efa")
    else:
        os.environ.update(MOONCAKE_PROTOCOL="efa", SGLANG_DISAGGREGATION_NIXL_BACKEND="LIBFABRIC")
    with pytest.raises(UsageError, match="mooncake-transfer-engine-efa-cuda13"):
        protocols()
    engine.SUPPORT_EFA = True
    assert protocols() == ("efa", "LIBFABRIC")


def test_doctor_copies_between_different_cards(monkeypatch):
    tried = []

    def trial(flags):
        name, _, sender, receiver = (flag.partition("=")[2] for flag in flags)
        tried.append((name, int(sender), int(receiver)))
        if tried[-1] == ("local", 1, 2):
            raise UsageError(f"local failed: {diagnosis.PAGES_DIFFER}")
        return SimpleNamespace(rows=[])

    monkeypatch.setattr(diagnosis, "_trial", trial)
    monkeypatch.setattr(diagnosis, "is_installed", lambda name: name != "mooncake")
    everyone = {0, 1, 2}
    checks = {c.subject: c for c in diagnosis.check_transports([{0, 1}, everyone, everyone], None, False)}
    assert tried == [("local", 0, 2), ("nixl", 0, 2), ("tcp", 0, 2), ("local", 0, 1), ("local", 1, 2)]
    assert checks["local, GPU 1 to 2"].status == "problem" and "ACS" in checks["local, GPU 1 to 2"].remedy
    assert checks["local, GPU 2 to 0"].status == "absent"
    tried.clear()
    diagnosis.check_transports([{0}], None, False)
    assert tried == [("local", 0, 0), ("nixl", 0, 0), ("tcp", 0, 0)]


def test_doctor_names_what_triton_lacks(monkeypatch, tmp_path):
    def finding():
        check = diagnosis.check_compiler(has_gpu=True)
        assert check.status == "problem" and "apt install gcc" in check.remedy
        assert diagnosis.check_compiler(has_gpu=False).status == "absent"
        return check.detail

    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "no gcc or clang" in finding()
    put(tmp_path / "gcc", "#!/bin/sh\necho 'fatal error: stdlib.h: No such file' >&2; exit 1")
    (tmp_path / "gcc").chmod(0o755)
    assert f"no {tmp_path}/Python.h" in finding()
    put(tmp_path / "Python.h")
    assert "stdlib.h" in finding()
    put(tmp_path / "gcc", "#!/bin/sh")
    assert diagnosis.check_compiler(has_gpu=True).status == "ok"

"""This machine's memory and GPUs, asked of the system and the driver so that no torch is needed."""

import contextlib
import ctypes
import os
from pathlib import Path

import psutil

DRIVER_LIBRARY = "libcuda.so.1"
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"  # as PCI numbers them


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def namespace_id(kind: str) -> str:
    """Equal for the processes of one host that share a Linux namespace of this kind, such as pid or net."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat(f'/proc/self/ns/{kind}').st_ino}"


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(memory.available, limit), min(memory.total, limit)
    return memory.available, memory.total


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None


def gpu_memory() -> list[int]:
    """Each visible GPU's total bytes. This makes no CUDA context, so it takes none of them."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    sizes = []
    for index in range(count.value):
        device, size = ctypes.c_int(), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        sizes.append(size.value)
    return sizes


def read_sysfs(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def nvidia_cards(root: Path) -> list[Path]:
    """The PCI devices that are NVIDIA GPUs, whether or not they have a driver."""
    bus = root / "sys/bus/pci/devices"
    nvidia = (pci for pci in bus.glob("*") if read_sysfs(pci / "vendor") == NVIDIA_VENDOR)
    return [pci for pci in nvidia if read_sysfs(pci / "class").startswith(DISPLAY_CLASS)]


def driver_problem(root: Path = Path("/")) -> str | None:
    """Why the driver shows no GPU, with the remedy. None if it shows one, or there is no sign of one."""
    driver, has_device = _driver(), (root / "dev/nvidiactl").exists()
    if gpu_memory() or not (driver or has_device or nvidia_cards(root)):
        return None
    if not driver and has_device:
        return (
            f"the NVIDIA driver is loaded, but its {DRIVER_LIBRARY} is not found: add its folder to "
            "LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64)"
        )
    if not driver:
        return (
            "this machine has an NVIDIA card, but no driver is visible: install one, or give this container "
            "a GPU"
        )
    status, name = driver.cuInit(0), ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    answer = (name.value or b"error %d" % status).decode() if status else "no GPU"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"the NVIDIA driver reports {answer}, and CUDA_VISIBLE_DEVICES is {visible!r}: check that"
    return f"the NVIDIA driver reports {answer}: check it with nvidia-smi"


def why_no_gpu(torch_cuda: str | None, root: Path = Path("/")) -> str | None:
    """Why a torch built for that version of CUDA sees no GPU. None if the machine shows no sign of one."""
    if not gpu_memory():
        return driver_problem(root)
    if not torch_cuda:
        return "this machine has a GPU, but torch is a CPU build: install a CUDA build of torch"
    version = ctypes.c_int()
    ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return (
        f"torch is built for CUDA {torch_cuda} and cannot use this driver, which is for CUDA "
        f"{version.value // 1000}.{version.value % 1000 // 10}: update the driver, or install a torch for it"
    )

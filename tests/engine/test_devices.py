"""Why no GPU is used, and whether a model fits, asked of a stand-in for the driver's library."""

import subprocess

import pytest
import torch

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.system import devices
from pdserve.engine.plan import choose_device, warn_of_unused_gpu
from pdserve.models.loading.files import describe_model
from pdserve.models.loading.prepare import prepare_weights

DRIVER = """
#include <stddef.h>
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)(device ? 10 : 24) << 30; return 0; }
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """No driver at first. Calling it installs one whose cuInit gives that status."""
    path = tmp_path / "libcuda.so.1"
    monkeypatch.setattr(devices, "DRIVER_LIBRARY", str(path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(status):
        command = ["gcc", "-shared", "-fPIC", f"-DSTATUS={status}", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=DRIVER, text=True, check=True)

    return install


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_each_step_from_no_card_to_a_hidden_one_is_named(driver, tmp_path, monkeypatch):
    slot = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    write(slot / "vendor", "0x10de\n")
    write(slot / "class", "0x060400\n")  # a bridge
    assert devices.why_no_gpu("13.0", tmp_path) is None
    write(slot / "class", "0x030200\n")
    assert "has an NVIDIA card, but no driver" in devices.why_no_gpu("13.0", tmp_path)
    write(tmp_path / "dev/nvidiactl")
    assert "LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64)" in devices.why_no_gpu("13.0", tmp_path)
    driver(100)
    assert "reports CUDA_ERROR_NO_DEVICE: check it with nvidia-smi" in devices.why_no_gpu("13.0", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in devices.why_no_gpu("13.0", tmp_path)


@pytest.mark.parametrize(
    ("build", "cause"), [(None, "torch is a CPU build"), ("13.0", "this driver, which is for CUDA 12.4")]
)
def test_auto_warns_and_cuda_fails_with_the_cause(driver, monkeypatch, caplog, build, cause):
    driver(0)
    monkeypatch.setattr(torch.version, "cuda", build)
    warn_of_unused_gpu(EngineConfig("cpu"))
    assert not caplog.records
    warn_of_unused_gpu(EngineConfig("auto"))
    assert "RUNNING ON THE CPU" in caplog.text and cause in caplog.text
    with pytest.raises(UsageError, match=cause):
        choose_device(EngineConfig("cuda"))


def test_weights_are_counted_on_the_card_that_will_hold_them(driver):
    def prepare(*workers, **settings):
        model = ModelConfig("8b", **settings)
        prepare_weights(model, describe_model(model), workers, SpeculationConfig())

    driver(0)
    assert devices.gpu_memory() == [24 << 30, 10 << 30]
    first, second = EngineConfig(), EngineConfig(base_gpu_id=1)
    prepare(first)
    prepare(EngineConfig(tp_size=2))
    prepare(second, quantization="fp8")
    with pytest.raises(UsageError, match=r"need 14.96 GiB on cuda:1, which has 10.00 GiB.*is --tp-size 2:"):
        prepare(second)
    with pytest.raises(UsageError, match=r"need 29.91 GiB on cuda:0"):
        prepare(first, first)
    with pytest.raises(UsageError, match="GPU 2 was asked for but the driver shows 2"):
        prepare(EngineConfig(base_gpu_id=2))

"""The few CUDA driver calls that transports need.

torch's own sharing of tensors keeps reference counts in /dev/shm, which a killed worker would leave
behind, and each of its copies releases the GIL. The driver does neither.
"""

import ctypes
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from pdserve.common.system.memory import Region

_POINTER_DEVICE_ORDINAL = 9
_STREAM_NON_BLOCKING = 1
_IPC_LAZY_ENABLE_PEER_ACCESS = 1
_HIGHEST_PRIORITY = -100  # the driver clamps it


class CudaError(OSError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaDevice:
    """The GPU on which `address` lies. Any thread may use it."""

    def __init__(self, address: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        # Queuing a copy takes microseconds; winning the GIL back from the engine can take milliseconds.
        self._queue_copy = ctypes.PyDLL("libcuda.so.1").cuMemcpyAsync
        self._queue_copy.argtypes = (c_uint64, c_uint64, c_size_t, c_void_p)
        self._set_context = ctypes.PyDLL("libcuda.so.1").cuCtxSetCurrent
        ordinal, self._device, self._context = c_int(), c_int(), c_void_p()
        self._check(
            self._driver.cuPointerGetAttribute(byref(ordinal), _POINTER_DEVICE_ORDINAL, c_uint64(address))
        )
        self._check(self._driver.cuDeviceGet(byref(self._device), ordinal))
        self._check(self._driver.cuDevicePrimaryCtxRetain(byref(self._context), self._device))
        self.index = ordinal.value

    def bind(self) -> None:
        """Make this GPU the calling thread's."""
        self._check(self._set_context(self._context))

    def call(self, function: str, *arguments: object) -> None:
        self.bind()
        self._check(getattr(self._driver, function)(*arguments), function)

    def pci_address(self) -> str:
        text = ctypes.create_string_buffer(32)
        self.call("cuDeviceGetPCIBusId", text, len(text), self._device)
        return text.value.decode().lower()

    def attribute(self, number: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    def share(self, address: int) -> tuple[bytes, int]:
        """A handle by which another process can map the allocation, and `address`'s offset in it."""
        base, handle = c_uint64(), _IpcHandle()
        self.call("cuMemGetAddressRange_v2", byref(base), None, c_uint64(address))
        self.call("cuIpcGetMemHandle", byref(handle), base)
        return bytes(handle), address - base.value

    def map(self, handle: bytes) -> tuple[int, int]:
        """The address and size of another process's allocation."""
        base, size = c_uint64(), c_size_t()
        shared = _IpcHandle.from_buffer_copy(handle)
        self.call("cuIpcOpenMemHandle_v2", byref(base), shared, _IPC_LAZY_ENABLE_PEER_ACCESS)
        self.call("cuMemGetAddressRange_v2", None, byref(size), base)
        return base.value, size.value

    def unmap(self, base: int) -> None:
        self.call("cuIpcCloseMemHandle", c_uint64(base))

    def queue_copies(self, stream: c_void_p, copies: Iterable[tuple[int, int, int]]) -> None:
        self.bind()
        for target, source, length in copies:
            if status := self._queue_copy(target, source, length, stream):
                self._driver.cuStreamSynchronize(stream)  # the earlier ones must not complete later
                self._check(status, "cuMemcpyAsync")

    def _check(self, status: int, function: str = "CUDA") -> None:
        if status:
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise CudaError(f"{function} failed: {(name.value or b'').decode() or status}")


class CopyStream:
    """A high-priority stream that never waits for the engine's, with an optional pinned buffer."""

    def __init__(self, gpu: CudaDevice, pinned_bytes: int = 0) -> None:
        self._gpu = gpu
        self._stream, pinned = c_void_p(), c_void_p()
        gpu.call("cuStreamCreateWithPriority", byref(self._stream), _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY)
        if pinned_bytes:
            gpu.call("cuMemHostAlloc", byref(pinned), c_size_t(pinned_bytes), 0)
        self.address = pinned.value or 0
        self.buffer = memoryview((ctypes.c_ubyte * pinned_bytes).from_address(self.address)).cast("B")

    def start(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Queue (target, source, length) copies between any addresses that the GPU can reach."""
        self._gpu.queue_copies(self._stream, copies)

    def wait(self) -> None:
        self._gpu.call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        self.wait()
        self._gpu.call("cuStreamDestroy_v2", self._stream)
        if self.address:
            self._gpu.call("cuMemFreeHost", c_void_p(self.address))


def gpu_of(regions: Mapping[str, Region]) -> CudaDevice | None:
    """The GPU of a worker's regions, or None if they are on the host. They are never mixed."""
    region = next(iter(regions.values()))
    return CudaDevice(region.address) if region.buffer is None else None

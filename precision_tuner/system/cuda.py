"""The few CUDA driver calls that running an engine needs."""

import sys
import weakref
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precision_tuner.system.errors import MachineError

if sys.platform != "darwin":
    from cuda.bindings import driver

_DRIVER_REMEDY = "Repair the driver until `nvidia-smi` works, or pass `--backend emulate` for a draft."
NAN_FILL = 0xFF  # in every float type


class CudaError(RuntimeError):
    pass


def call(function: str, *arguments: Any) -> Any:
    """Call a driver function, raise on failure, and return its result without the status."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def has_gpu() -> bool:
    """Whether a GPU is visible. One behind a broken driver is an error, not an absent GPU."""
    if sys.platform == "darwin":
        return False
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise MachineError(f"This machine has an NVIDIA GPU, but no CUDA driver. {_DRIVER_REMEDY}") from error
        return False
    if status.name not in ("CUDA_SUCCESS", "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
        raise MachineError(f"The NVIDIA driver failed to start ({status.name}). {_DRIVER_REMEDY}")
    return bool(status.name == "CUDA_SUCCESS")


def device_count() -> int:
    return int(call("cuDeviceGetCount")) if has_gpu() else 0


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@dataclass(frozen=True)
class Device:
    name: str
    pci_bus_id: str
    cuda_driver: str
    capability: tuple[int, int]


@cache
def device(index: int = 0) -> Device:
    """Among the visible GPUs."""
    call("cuInit", 0)
    handle = call("cuDeviceGet", index)
    name = _text(call("cuDeviceGetName", 256, handle))
    major = call("cuDeviceGetAttribute", driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    version = call("cuDriverGetVersion")
    if version // 1000 < driver.CUDA_VERSION // 1000:
        raise MachineError(
            f"The driver supports CUDA {version // 1000}, but cuda-bindings is for CUDA {driver.CUDA_VERSION // 1000}."
            f" Run `pip install 'cuda-bindings=={version // 1000}.*'`."
        )
    pci_bus_id = _text(call("cuDeviceGetPCIBusId", 32, handle))
    return Device(name, pci_bus_id, driver_version(), (major, minor))


@cache
def stream() -> int:
    """This process's stream, in the primary context, which TensorRT and ONNX Runtime use too."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    return int(call("cuStreamCreate", 0))  # blocking, so that plain copies are ordered with it


def synchronize() -> None:
    call("cuStreamSynchronize", stream())


def begin_capture() -> None:
    call("cuStreamBeginCapture", stream(), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()


class Buffer:
    """Device memory, freed with the object.

    It starts as the byte `fill`: an output that an engine never writes must not pass on what an earlier engine left
    at the same address.
    """

    def __init__(self, size: int, fill: int = NAN_FILL) -> None:
        stream()
        self.size = max(size, 1)  # TensorRT wants an address even for an empty tensor
        self.address = int(call("cuMemAlloc", self.size))
        weakref.finalize(self, driver.cuMemFree, self.address)
        call("cuMemsetD8", self.address, fill, self.size)

    @classmethod
    def holding(cls, array: NDArray[Any]) -> "Buffer":
        buffer, contiguous = cls(array.nbytes), np.ascontiguousarray(array)
        if array.nbytes:
            call("cuMemcpyHtoD", buffer.address, contiguous.ctypes.data, array.nbytes)
        return buffer

    def read(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        if array.nbytes:
            call("cuMemcpyDtoH", array.ctypes.data, self.address, array.nbytes)
        return array

"""How much room this machine has for builds, and whether its GPU is quiet."""

import time
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from precision_tuner.graph import sessions
from precision_tuner.system import cuda

_GIB = 2**30
_CORES_PER_BUILD = 2
_BUILD_BYTES = 4 * _GIB  # a builder and its kernels, on the host and on the GPU
_BUILD_BYTES_PER_WEIGHT_BYTE = 6
_CORES_PER_JOB = 4
_JOB_BYTES = 12 * _GIB
JOBS_PER_GPU = 3
JOBS_ON_A_CPU = 2  # emulation uses every core, but loading and starting do not
_QUIET_PERCENT = 5


def parallel_builds(weight_bytes: int, jobs: int = 1) -> int:
    """As many as the cores, the free memory and the free GPU memory allow, for one of so many `jobs` here."""
    need = _BUILD_BYTES + _BUILD_BYTES_PER_WEIGHT_BYTE * weight_bytes
    gpu_memory = _ask_nvml(pynvml.nvmlDeviceGetMemoryInfo)
    free = min(psutil.virtual_memory().available // jobs, gpu_memory.free if gpu_memory else need)
    return max(1, min(sessions.usable_cores() // max(_CORES_PER_BUILD, jobs), free // need))


def parallel_jobs(gpus: int) -> int:
    """For each GPU. A job's analysis and its loading of the builder leave the GPU to the others."""
    fitting = min(sessions.usable_cores() // _CORES_PER_JOB, psutil.virtual_memory().available // _JOB_BYTES)
    return max(1, min(JOBS_PER_GPU, fitting // gpus))


def wait_for_quiet_gpu(seconds: float) -> bool:
    """False if something else keeps using the GPU. The reading lags by up to a second."""
    end = time.monotonic() + seconds
    while (use := _ask_nvml(pynvml.nvmlDeviceGetUtilizationRates)) and use.gpu > _QUIET_PERCENT:
        if time.monotonic() > end:
            return False
        time.sleep(0.05)
    return True


def _ask_nvml(query: Callable[[Any], Any]) -> Any:
    """None where NVML cannot tell, as on Jetson and under MIG."""
    try:
        pynvml.nvmlInit()
        return query(pynvml.nvmlDeviceGetHandleByPciBusId(cuda.device().pci_bus_id))
    except pynvml.NVMLError:
        return None

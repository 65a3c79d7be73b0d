"""Choose the back end for a job."""

from collections.abc import Sequence
from pathlib import Path

from precision_tuner import cuda
from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.backends.onnxruntime import OnnxRuntimeBackend
from precision_tuner.backends.protocol import Backend
from precision_tuner.backends.tensorrt import TensorRTBackend
from precision_tuner.errors import InputError, MachineError
from precision_tuner.job import Job

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TensorRTBackend, OnnxRuntimeBackend, EmulateBackend)
}


def backend_named(name: str, without_a_gpu: str, plugins: Sequence[Path] = ()) -> Backend:
    """`without_a_gpu` is what the user can do instead."""
    if name.lower() not in BACKENDS:
        raise InputError(f"--backend: expected tensorrt, onnxruntime or emulate, not {name!r}.")
    for path in plugins:
        if not path.is_file():
            raise InputError(f"--plugins: there is no library at {path}. Correct the path.")
    kind = BACKENDS[name.lower()]
    backend: Backend = TensorRTBackend(plugins) if kind is TensorRTBackend else kind()
    if backend.uses_gpu and not cuda.has_gpu():
        raise MachineError(
            f"The {backend.name} back end needs an NVIDIA GPU, and none is visible. Run it on a GPU machine, or"
            f" {without_a_gpu}."
        )
    return backend


def select_backend(job: Job) -> Backend:
    """TensorRT wherever there is a GPU. It is never swapped for another because it is missing or broken."""
    name = job.backend or ("tensorrt" if cuda.has_gpu() else "emulate")
    backend = backend_named(name, "pass `--backend emulate` for a draft", job.plugins)
    if not backend.uses_gpu and job.target_latency is not None:
        if cuda.has_gpu():
            raise InputError("Emulation measures no latency. Drop either the latency target or `--backend emulate`.")
        raise MachineError(
            "A latency target needs an NVIDIA GPU, and none is visible. Run it on a GPU machine, or drop the target"
            " for a draft."
        )
    return backend

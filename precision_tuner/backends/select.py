"""Choose the back end for a job."""

from typing import Any

from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.backends.onnxruntime import OnnxRuntimeBackend
from precision_tuner.backends.protocol import Backend, BuilderSettings
from precision_tuner.backends.tensorrt import TensorRTBackend
from precision_tuner.formats.job import Job
from precision_tuner.system import cuda
from precision_tuner.system.errors import InputError, no_gpu

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (TensorRTBackend, OnnxRuntimeBackend, EmulateBackend)}


def backend_named(name: str | Backend, without_a_gpu: str, settings: BuilderSettings) -> Backend:
    """`without_a_gpu` is what the user can do instead. A back end of the caller's own is taken as it is."""
    if isinstance(name, Backend):
        return name
    if name.lower() not in BACKENDS:
        raise InputError(f"--backend: expected tensorrt, onnxruntime or emulate, not {name!r}.")
    for path in settings.plugins:
        if not path.is_file():
            raise InputError(f"--plugins: there is no library at {path}. Correct the path.")
    kind = BACKENDS[name.lower()]
    backend: Backend = TensorRTBackend(settings) if kind is TensorRTBackend else kind()
    if backend.uses_gpu and not cuda.has_gpu():
        raise no_gpu(f"The {backend.name} back end", without_a_gpu)
    return backend


def select_backend(job: Job, own: Backend | None = None, settings: BuilderSettings | None = None) -> Backend:
    """TensorRT wherever there is a GPU. It is never swapped for another because it is missing or broken."""
    name = own or job.backend or ("tensorrt" if cuda.has_gpu() else "emulate")
    backend = backend_named(name, "pass `--backend emulate` for a draft", settings or BuilderSettings.of(job))
    if not backend.uses_gpu and job.target_latency is not None:
        if cuda.has_gpu():
            raise InputError("Emulation measures no latency. Drop either the latency target or `--backend emulate`.")
        raise no_gpu("A latency target", "drop the target for a draft")
    if not backend.builds_engines and (job.max_memory or job.objective == "smallest"):
        if not cuda.has_gpu():
            raise no_gpu("A goal for memory", "drop that goal for a draft")
        raise InputError(f"Only TensorRT measures memory. Drop either that goal or `--backend {backend.name}`.")
    return backend


def take_own_backend(options: dict[str, Any]) -> Backend | None:
    """Remove from a command's options a back end that is given as an object, which no job can hold."""
    return options.pop("backend") if isinstance(options.get("backend"), Backend) else None

"""`tune build`: from a policy to an engine, with no search."""

import shutil
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from precision_tuner.backends.protocol import Backend, Latency
from precision_tuner.backends.select import backend_named
from precision_tuner.backends.worker import Worker
from precision_tuner.checking import check, job_for
from precision_tuner.child import ChildError
from precision_tuner.diagnosis.cause import Cause
from precision_tuner.errors import InputError, MachineError
from precision_tuner.files import staged, working_folder
from precision_tuner.interrupts import safe_interrupts
from precision_tuner.job import BUILD_SECONDS
from precision_tuner.search.evaluate import Progress
from precision_tuner.stored import PluginPaths, StoredPolicy

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


@dataclass(frozen=True)
class BuildResult:
    path: Path | None  # None if the engine fails the gate, and so was not written
    checked: bool
    latency: Latency | None = None
    failures: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)


@safe_interrupts
def build(
    policy: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path | None = None,
    job: str | Path | None = None,
    plugins: PluginPaths = None,
    unchecked: bool = False,
    progress: Progress = lambda _: None,
) -> BuildResult:
    """Build a policy's TensorRT engine, and write it if it passes the gate. `unchecked` needs no samples."""
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        path = Path(output or stored.beside(".engine"))
        stored.require_free(path)
        if path.exists() and path.suffix.lower() not in _ENGINE_SUFFIXES:
            raise InputError(f"{path} exists and may not be an engine. Give -o a name that ends in .engine or .plan.")
        if unchecked and (data or job):
            raise InputError("--unchecked uses no samples and no job. Drop it to check the engine.")
        settings = None if unchecked else job_for(stored, job, data, plugins)
        libraries = settings.plugins if settings else stored.plugins_from(plugins)
        backend = backend_named("tensorrt", "use `tune export` for a graph that needs none", libraries)
        if settings is None:
            progress(f"{stored.path.name}: building")
            return BuildResult(_kept(_build_unchecked(stored, backend), path), checked=False)
        result = check(stored, settings, backend, None, progress)
        if result.trial.failure:
            raise MachineError(f"The engine could not be built and run: {result.trial.failure}. Tune again here.")
        if result.trial.engine is None:
            return BuildResult(None, True, result.trial.latency, result.failures, result.causes)
        return BuildResult(_kept(result.trial.engine, path), True, result.trial.latency)


def _build_unchecked(stored: StoredPolicy, backend: Backend) -> Path:
    stored.require_same_model()
    arguments = (stored.model, stored.plan, stored.dynamic_profile)
    with closing(Worker(backend)) as worker:
        try:
            with worker.building():
                return worker.call(BUILD_SECONDS, type(backend).build, *arguments)
        except ChildError as error:
            raise MachineError(f"The engine could not be built: {error}. Tune again on this machine.") from error


def _kept(engine: Path, path: Path) -> Path:
    with staged(path) as stand_in:
        shutil.copyfile(engine, stand_in)
    return path

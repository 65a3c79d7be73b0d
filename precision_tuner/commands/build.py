"""`tune build`: from a policy to an engine, with no search."""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from precision_tuner.backends.protocol import Backend, BuilderSettings, Latency
from precision_tuner.backends.select import backend_named
from precision_tuner.backends.worker import Worker
from precision_tuner.commands.check import check
from precision_tuner.commands.inputs import policy_inputs
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import require_values
from precision_tuner.commands.stored_job import job_for
from precision_tuner.diagnosis.cause import Cause
from precision_tuner.formats.job import BUILD_SECONDS, read_job
from precision_tuner.policies.paths import relative_to_policy
from precision_tuner.policies.stored import PluginPaths, StoredPolicy
from precision_tuner.search.choice import Goal
from precision_tuner.system import cache
from precision_tuner.system.child_process import ChildError
from precision_tuner.system.destinations import Destination
from precision_tuner.system.errors import InputError, MachineError
from precision_tuner.system.files import digest_of, sha256, staged, working_folder
from precision_tuner.system.interrupts import safe_interrupts
from precision_tuner.trials.evaluator import Progress


@dataclass(frozen=True)
class BuildResult:
    path: Path | None  # None if the engine fails a check, and so was not written
    checked: bool
    latency: Latency | None = None
    failures: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@safe_interrupts
def build(
    policy: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path | None = None,
    job: str | Path | None = None,
    plugins: PluginPaths = None,
    backend: str | Backend = "tensorrt",
    unchecked: bool = False,
    force: bool = False,
    progress: Progress = lambda _: None,
) -> BuildResult:
    """Build a policy's TensorRT engine, and write it if it passes the gate. `unchecked` needs no samples."""
    require_values(output=output, data=data, job=job)
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        path = Path(output or stored.beside(".engine"))
        if unchecked and (data or job):
            raise InputError("--unchecked uses no samples and no job. Drop it to check the engine.")
        settings = None if unchecked else job_for(stored, job, data, plugins)
        libraries = settings.plugins if settings else stored.plugins_from(plugins)
        receipt = _Receipt(stored.path, path)
        inputs = policy_inputs(stored, settings, job, stored.path, stored.measured_engine, *libraries)
        built_before = f"an engine that was built here from {stored.path.name}"
        require_free([Destination.recognised("-o", path, receipt.is_for, built_before)], inputs, force=force)
        builder = BuilderSettings.of(settings) if settings else stored.builder_settings(libraries)
        backend = backend_named(backend, "use `tune export` to write an ONNX model without one", builder)
        if not backend.builds_engines:
            raise InputError(f"The {backend.name} back end builds no engine. Use tensorrt, or `tune export`.")
        if settings is None:
            progress(f"{stored.path.name}: building")
            return BuildResult(receipt.keep(_build_unchecked(stored, backend)), checked=False)
        result = check(stored, settings, backend, None, progress)
        if result.trial.failure:
            raise MachineError(f"The engine could not be built and run: {result.trial.failure}. Tune again here.")
        missed = list((goal := Goal.of(settings)).missed_target(result.trial))
        is_binding = job is not None and read_job(Path(job)).target_latency is not None  # a policy's is for its GPU
        failures, notes = [*result.failures, *missed * is_binding], [*result.notes, *missed * (not is_binding)]
        failures += goal.missed_memory(result.trial)
        if result.trial.engine is None or failures:
            return BuildResult(None, True, result.trial.latency, failures, result.causes, notes)
        return BuildResult(receipt.keep(result.trial.engine), True, result.trial.latency, notes=notes)


def _build_unchecked(stored: StoredPolicy, backend: Backend) -> Path:
    stored.require_same_model()
    arguments = (stored.model, stored.plan, stored.dynamic_profile)
    with closing(Worker(backend)) as worker:
        try:
            return worker.call_in_turn(BUILD_SECONDS, type(backend).build, *arguments)
        except ChildError as error:
            raise MachineError(f"The engine could not be built: {error}. Tune again on this machine.") from error


@dataclass(frozen=True)
class _Receipt:
    """An engine has no room for a mark, so the cache remembers which policy it was built from."""

    policy: Path
    output: Path

    def is_for(self, engine: Path) -> bool:
        return self._entry(engine).exists()

    def keep(self, engine: Path) -> Path:
        with suppress(OSError):
            cache.make_room_for(entry := self._entry(engine))
            entry.write_text("{}")
        with staged(self.output) as stand_in:
            shutil.copyfile(engine, stand_in)
        return self.output

    def _entry(self, engine: Path) -> Path:
        place = relative_to_policy(self.output, self.policy)
        return cache.path_of(digest_of(place, self.policy.name, sha256(engine)), "json")

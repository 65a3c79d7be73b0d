"""`tune verify`: whether a policy still holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.backends.protocol import Backend, BuilderSettings, megabytes
from precision_tuner.backends.select import backend_named
from precision_tuner.commands.check import Checked, check
from precision_tuner.commands.inputs import policy_inputs
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import require_values
from precision_tuner.commands.stored_job import job_for
from precision_tuner.formats.job import Job, read_job
from precision_tuner.formats.precisions import NUMBER_TYPES
from precision_tuner.policies.paths import engine_destination, engine_path
from precision_tuner.policies.record import promote as record_promotion
from precision_tuner.policies.stored import PluginPaths, StoredPolicy
from precision_tuner.reports.verification import VerifyResult, junit_destination, write_junit
from precision_tuner.rewrites.table import with_boundary
from precision_tuner.search.choice import Goal
from precision_tuner.system.destinations import Destination
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import located, sha256, working_folder
from precision_tuner.system.interrupts import safe_interrupts
from precision_tuner.trials.evaluator import Progress

_MEMORY_TOLERANCE = 0.1
_LEAST_GROWTH_BYTES = 1_000_000  # a small engine is mostly kernels, which differ from build to build


@safe_interrupts
def verify(
    policy: str | Path,
    *,
    backend: str | Backend | None = None,
    engine: str | Path | None = None,
    data: str | Path | None = None,
    job: str | Path | None = None,
    plugins: PluginPaths = None,
    latency_tolerance: float = 10,
    atol: Any = None,
    rtol: Any = None,
    promote: bool = False,
    junit: str | Path | None = None,
    force: bool = False,
    progress: Progress = lambda _: None,
) -> VerifyResult:
    """Rebuild a policy's engine, or load `engine`, and score and time it again.

    `latency_tolerance` is in percent. With `promote`, a pass is recorded in the policy as its new evidence.
    """
    require_values(backend=backend, engine=engine, junit=junit)
    outputs = [junit_destination(Path(junit), Path(policy))] if junit else []
    for earlier in outputs:
        earlier.remove_earlier()
    if not latency_tolerance >= 0:
        raise InputError(f"--latency-tolerance: {latency_tolerance} is not a percentage. Write it like 10.")
    with working_folder() as folder:
        stored = StoredPolicy.open(policy, folder)
        chain = [(stored, job_for(stored, job, data, plugins, atol=atol, rtol=rtol), engine)]
        if encoder := chain[0][1].encoder:
            chain.insert(0, _encoder_before(StoredPolicy.open(encoder, folder), chain[0][1], job, engine))
        own = [path for one, _, _ in chain for path in (one.path, engine_path(one.path))]
        inputs = [file for one, settings, _ in chain for file in policy_inputs(one, settings, job, engine)]
        for one, _, _ in chain if promote else ():
            outputs += [Destination("--promote", one.path, lambda _: None), engine_destination(one.path)]
        inputs = [file for file in inputs if engine or file not in map(located, own)] if promote else inputs + own
        require_free(outputs, inputs, force=force)
        result, built, passes = None, None, []
        for one, settings, given in chain:
            usual = "onnxruntime" if one.evidence.backend == "onnxruntime" and not given else "tensorrt"
            without_a_gpu = "pass `--backend emulate` to check what can be checked without one"
            chosen = backend_named(backend or usual, without_a_gpu, BuilderSettings.of(settings))
            _require_possible(chosen, given, promote)
            loaded = Path(given).resolve() if given else None
            checked = check(one, settings, chosen, loaded, progress, built)
            passes.append((one, checked.context, checked.trial, Goal.of(settings)))
            latest = _judged(one, settings, checked, given, latency_tolerance, promote=promote)
            result, built = latest.after(result) if result else latest, loaded or checked.trial.engine
        assert result is not None
        for arguments in passes if promote and result.passed else ():
            result.written.extend(record_promotion(*arguments))
    if chain[-1][1].decoder:
        result.notes.append("the transcripts come from the decoder in fp32; verify its policy to check the pair")
    if junit:
        write_junit(result, Path(junit), Path(policy))
    return result


def _encoder_before(
    encoder: StoredPolicy, decoder: Job, job: str | Path | None, engine: str | Path | None
) -> tuple[StoredPolicy, Job, Path | None]:
    """With the pair's job if that was given, and with its measured engine if the decoder is not rebuilt either."""
    settings = job_for(encoder, job if job and read_job(Path(job)).decoder else None, decoder.data, decoder.plugins)
    return encoder, settings, encoder.measured_engine if engine else None


def _judged(
    stored: StoredPolicy, job: Job, checked: Checked, engine: str | Path | None, tolerance: float, *, promote: bool
) -> VerifyResult:
    goal, trial = Goal.of(job), checked.trial
    why_not_judged = _why_latency_is_not_judged(stored, checked, goal)
    slow = [] if why_not_judged or not trial.latency else list(_slowdowns(stored, checked, goal, tolerance))
    if promote and why_not_judged:  # the new evidence is for this GPU, and holds the target
        slow = list(goal.missed_target(trial))
    notes = [*checked.notes, *filter(None, [why_not_judged])]
    if goal.max_bytes and not trial.memory:
        notes.append("the memory limit is not judged: only TensorRT measures memory")
    if trial.gpu_was_busy:
        notes.append("another process was using the GPU, so the latency may be too high")
    changes = list(_changes(stored, checked, job, engine))
    failures = [
        *checked.failures,
        *(_other_types(stored, checked) if engine else [] if promote else _replaced_engine(stored)),
    ]
    large = [*goal.missed_memory(trial), *([] if promote else _growth(stored, checked))]
    return VerifyResult(
        stored.path,
        checked.context.backend,
        checked.context.environment.gpu,
        failures,
        slow,
        checked.causes,
        changes,
        notes,
        trial.checks,
        trial.latency,
        trial.latency is not None and not why_not_judged,
        [],
        trial.memory,
        large,
    )


def _replaced_engine(stored: StoredPolicy) -> Iterator[str]:
    """It is the file that gets shipped, and a rebuild says nothing about it."""
    if (file := stored.measured_engine) and file.is_file() and not stored.has_its_engine:
        yield f"{file} is not the engine that was measured. Restore it, or replace it with --promote --force"


def _other_types(stored: StoredPolicy, checked: Checked) -> Iterator[str]:
    """A program that follows the policy would read such an engine's buffers wrongly."""
    if (half := checked.trial.half_tensors) is not None:
        ends = with_boundary(stored.model, stored.plan).proto.graph
        for value in [*ends.input, *ends.output]:
            if (value.type.tensor_type.elem_type == NUMBER_TYPES["fp16"].element) != (value.name in half):
                yield f"the engine has {value.name} in {'fp16' if value.name in half else 'fp32'}, unlike the policy"


def _require_possible(backend: Backend, engine: str | Path | None, promote: bool) -> None:
    if engine and not backend.builds_engines:
        raise InputError(f"Only TensorRT can run --engine. Drop `--backend {backend.name}`, or the engine.")
    if engine and not Path(engine).is_file():
        raise InputError(f"There is no engine at {engine}. Make one with `tune build`, or drop --engine.")
    if promote and not backend.uses_gpu:
        raise InputError("Emulation cannot verify a policy. Run --promote on a GPU.")
    if promote and engine:
        raise InputError("A given engine may not follow the policy's rules, so it cannot promote them. Drop --engine.")


def _why_latency_is_not_judged(stored: StoredPolicy, checked: Checked, goal: Goal) -> str | None:
    evidence, context = stored.evidence, checked.context
    if context.environment.gpu is None:
        return "emulation checked the rules and their rounding, but no engine and no latency; it is optimistic"
    if evidence.latency is None:
        return None if goal.target_ms else "the latency is not judged: the policy records none, and there is no target"
    if (evidence.gpu, evidence.backend) != (context.environment.gpu, context.backend):
        return f"the latency is not judged: the policy was timed with {evidence.backend} on {evidence.gpu}"
    return None


def _slowdowns(stored: StoredPolicy, checked: Checked, goal: Goal, tolerance: float) -> Iterator[str]:
    trial, before = checked.trial, stored.evidence.latency
    yield from goal.missed_target(checked.trial)
    is_same_shape = stored.stated_profile.opt == checked.context.profile.opt
    if before and trial.latency and is_same_shape:
        then, now = before.median_ms, trial.latency.median_ms
        if now > then * (1 + tolerance / 100):
            yield f"the median latency rose from {then:.4g} to {now:.4g} ms, more than {tolerance:g}%"


def _growth(stored: StoredPolicy, checked: Checked) -> Iterator[str]:
    """On the GPU and at the shapes that the policy records."""
    before, now, context = stored.evidence.memory, checked.trial.memory, checked.context
    if before and now and (stored.evidence.gpu, stored.stated_profile) == (context.environment.gpu, context.profile):
        then = before.engine_bytes + before.activation_bytes
        if now.total > max(then * (1 + _MEMORY_TOLERANCE), then + _LEAST_GROWTH_BYTES):
            yield (
                f"its memory rose from {megabytes(then)} to {megabytes(now.total)}, more than {_MEMORY_TOLERANCE:.0%}."
                " If that is intended, record it with --promote"
            )


def _changes(stored: StoredPolicy, checked: Checked, job: Job, engine: str | Path | None) -> Iterator[str]:
    evidence, context = stored.evidence, checked.context
    if stored.model_change:
        yield stored.model_change
    yield from stored.rule_changes()
    if evidence.data and evidence.data.sha256 != context.data_sha256:
        yield "the samples have changed"
    if evidence.shapes and stored.stated_profile != context.profile:
        yield "the shapes have changed"
    if as_recorded(job.accuracy) != stored.document.gate:
        yield "the accuracy limits, or a function behind them, have changed"
    if (evidence.plugins or {}) != context.environment.plugins:
        yield "the plugins have changed"
    if engine and evidence.engine and sha256(Path(engine)) != evidence.engine.sha256:
        yield "the engine is not the one that was measured"
    if context.environment.gpu is None:
        return
    before = {
        "back end": evidence.backend,
        "lowering": evidence.lowering,
        "GPU": evidence.gpu,
        **(evidence.versions or {}),
    }
    current = {"back end": context.backend, "GPU": context.environment.gpu, **context.environment.versions}
    current |= {"lowering": context.environment.lowering} if evidence.backend == context.backend else {}
    for name, now in current.items():
        if before.get(name) not in (None, now):
            yield f"{name}: {before[name]} then, {now} now"

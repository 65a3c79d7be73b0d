"""Merge what the command line, a job and a policy state. Each overrides the next, key by key, with what it states."""

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from precision_tuner.accuracy.tasks import task_limits
from precision_tuner.formats.documents import Section, explain
from precision_tuner.formats.job import Job, is_job_file, only_job_here, policy_beside, read_job
from precision_tuner.formats.limits import EVERY_OUTPUT, GENERAL_LIMITS, Limits, OutputLimits
from precision_tuner.formats.policy import Evidence, Policy, read_policy
from precision_tuner.formats.tolerances import TOLERANCE
from precision_tuner.graph.model import Model
from precision_tuner.policies.stored import recorded_job
from precision_tuner.samples.shapes import Axis, Profile, stated_sizes
from precision_tuner.system.errors import InputError

Settings = TypeVar("Settings", bound=Section)
_SHAPE_KEYS = ("min_shapes", "opt_shapes", "max_shapes")
_SHARED_BY_A_PAIR = (
    "data", "task", "backend", "lowering", "precisions", "baselines", "workspace", "plugins", "half_io", "time_limit",
    "build_time_limit", "max_trials", "workers",
)  # fmt: skip
_FLAGS = {"start_from": "--from"}


class _Overridable(tuple[int, ...]):
    """A job's shape beside those from flags. Only the model tells which of their dimensions are the same."""


def load_job(source: str | Path | None, options: dict[str, Any], defaults: Job | None = None) -> Job:
    """The job for a model, a job file or the current folder, over `defaults` and under `options`."""
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(f"Give tune the path of a model or job file, not a {type(source).__name__}. Save it first.")
    source = os.fspath(only_job_here() if source is None else source)
    if not source:
        raise InputError("The name of the model or job is empty. Check the variable that it comes from.")
    if source.endswith(".policy.yaml"):
        raise InputError(f"{source} is a policy, not a job. Use `tune verify` or `tune export` on it.")
    job = read_job(Path(source)) if is_job_file(source) else Job(model=source)
    if defaults is not None:  # they serve many models, so a job's own outputs or shapes replace theirs whole
        accuracy = _stated_over(job.accuracy, defaults.accuracy)
        job = _stated_over(job, defaults).model_copy(update={"accuracy": accuracy})
    return with_options(job, options)


def require_values(**options: Any) -> None:
    """An empty value mostly comes of a shell variable that is not set."""
    if empty := [name for name, value in options.items() if isinstance(value, str) and not value.strip()]:
        raise InputError(f"{_flag(empty[0])} is empty. Give it a value, or leave it out.")


def with_options(job: Job, options: dict[str, Any]) -> Job:
    """`options` are job keys, `atol`, `rtol` and `rollout`. One that is None is not stated."""
    require_values(**options)
    options = dict(options)
    tolerances, steps = _tolerances(options.pop("atol", None), options.pop("rtol", None)), options.pop("rollout", None)
    try:
        stated = Job.model_validate({"model": job.model} | options)
        flags = Limits.model_validate({"outputs": tolerances, "rollout": None if steps is None else {"steps": steps}})
    except ValidationError as error:
        keys, problem = explain(error)
        raise InputError(f"{_flag(str(keys[-1] if keys[0] == 'outputs' else keys[0]))}: {problem}") from error
    changes: dict[str, Any] = {
        key: {name: _Overridable(shape) for name, shape in getattr(job, key).items()} | getattr(stated, key)
        for key in _SHAPE_KEYS
        if stated.model_fields_set.intersection(_SHAPE_KEYS)
    }
    changes["accuracy"] = _limits_over(flags, _limits_over(stated.accuracy, job.accuracy))
    return _stated_over(stated, job).model_copy(update=changes)


def decoder_job(job: Job) -> Job:
    """For the decoder of a pair: its own job file if it has one, over what the two share."""
    assert job.decoder is not None
    shared = {key: getattr(job, key) for key in job.model_fields_set.intersection(_SHARED_BY_A_PAIR)}
    own = load_job(job.decoder, {}, Job(model=job.decoder).model_copy(update=shared | {"encoder": job.policy_path}))
    if own.decoder:
        raise InputError(f"{job.decoder} is the job of a decoder, so it cannot have a `decoder` itself. Remove that.")
    output = own.output or policy_beside(job.policy_path.with_name(Path(own.model).name))
    return own.model_copy(update={"output": output, "accuracy": _limits_over(own.accuracy, _shared(job.accuracy))})


def _shared(limits: Limits) -> Limits:
    """Those that hold for both models of a pair."""
    return Limits(**{key: getattr(limits, key) for key in limits.model_fields_set - {"outputs", "rollout"}})


def over_task(job: Job, model: Model, earlier: tuple[Policy, Path] | None = None) -> Job:
    """Over any `earlier` policy, then over its encoder's limits, and last over those of its task."""
    if earlier and not (job.decoder or job.encoder):
        job = job.model_copy(update=recorded_job(*earlier).model_dump(include={"decoder", "encoder"}))
    if job.decoder and job.encoder:
        raise InputError("A job has either a `decoder` or an `encoder`. Remove one.")
    inherited = _shared(read_policy(job.encoder).gate) if job.encoder else Limits()
    task = task_limits(job.model_copy(update={"accuracy": _limits_over(job.accuracy, inherited)}), model)
    job = _over_policy(job, *earlier) if earlier else job
    return job.model_copy(update={"accuracy": _limits_over(_limits_over(job.accuracy, inherited), task)})


def _over_policy(job: Job, policy: Policy, path: Path) -> Job:
    """With the policy's limits, goals and other settings, wherever the job states none."""
    changes: dict[str, Any] = {"accuracy": _limits_over(job.accuracy, _inherited_limits(job.accuracy, policy, path))}
    evidence = policy.evidence or Evidence(status="synthetic")
    recorded: dict[str, object] = {"workspace": evidence.workspace_bytes}
    recorded["lowering"] = evidence.lowering if evidence.backend == "tensorrt" else None
    recorded["max_memory"] = evidence.memory and evidence.memory.max_bytes
    recorded |= recorded_job(policy, path).model_dump(include={"preprocessor", "column"})
    if latency := evidence.latency:
        recorded |= {"target_latency": latency.target_ms, "latency_statistic": latency.target_applies_to}
        recorded["objective"] = latency.objective
    changes |= {key: value for key, value in recorded.items() if value and key not in job.model_fields_set}
    return job.model_copy(update=changes)


def stated_profile(job: Job, model: Model, recorded: Profile | None = None) -> Profile:
    """The range of shapes that the flags and the job state, over a policy's."""
    stated = Profile(job.min_shapes, job.opt_shapes, job.max_shapes)
    own = stated.where(lambda _, shape: isinstance(shape, _Overridable))
    flags = stated.where(lambda _, shape: not isinstance(shape, _Overridable))
    return _profile_over(flags, _profile_over(own, recorded or Profile(), model), model)


def _flag(key: str) -> str:
    return _FLAGS.get(key, f"--{key.replace('_', '-')}")


def _stated_over(upper: Settings, lower: Settings) -> Settings:
    inherited = lower.model_fields_set - upper.model_fields_set
    return upper.model_copy(update={key: getattr(lower, key) for key in inherited})


def _tolerances(atol: Any, rtol: Any) -> dict[str, dict[str, str]]:
    """As Polygraphy spells them: a number for all outputs, `NAME:number` for one, or several of those."""
    found: dict[str, dict[str, str]] = {}
    for key, given in (("atol", atol), ("rtol", rtol)):
        for entry in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            name, _, number = str(entry).rpartition(":")
            if not TOLERANCE.fullmatch(str(entry)):
                raise InputError(f"--{key}: {entry!r} is not a tolerance. Write it like 1e-3, or logits:1e-3.")
            found.setdefault(name or EVERY_OUTPUT, {})[key] = number
    return {name: found.get(EVERY_OUTPUT, {}) | own for name, own in found.items()}


def _limits_over(upper: Limits, lower: Limits) -> Limits:
    """A tolerance takes the place of the default limits, and not of tighter ones that were stated below it."""
    unstated = [key for key in GENERAL_LIMITS if key not in upper.model_fields_set]
    tightened = {key: getattr(lower, key) for key in unstated if getattr(lower, key) < getattr(Limits(), key)}

    def merged(name: str) -> OutputLimits:
        own, below = upper.of(name), lower.of(name)
        is_named = name in upper.outputs and (name != EVERY_OUTPUT or own.ignore is not None)
        if below.ignore or own.ignore:
            return own if is_named or name not in lower.outputs else below
        boxes = _stated_over(own.boxes, below.boxes) if own.boxes and below.boxes else own.boxes or below.boxes
        if boxes and boxes.classes is not None and (boxes.scores, boxes.labels) != (None, None):
            boxes = own.boxes  # the two describe different forms
        is_tolerance = own.metrics and not below.metrics and {*own.metrics} <= {"atol", "rtol"}
        return _stated_over(own, below).model_copy(update={"boxes": boxes} | (tightened if is_tolerance else {}))

    changes: dict[str, Any] = {"outputs": {name: merged(name) for name in lower.outputs | upper.outputs}}
    for key in ("rollout", "transcripts"):
        if getattr(upper, key) and getattr(lower, key):
            changes[key] = _stated_over(getattr(upper, key), getattr(lower, key))
    return _stated_over(upper, lower).model_copy(update=changes)


def _inherited_limits(given: Limits, policy: Policy, path: Path) -> Limits:
    """The policy's own, without its functions. Its metrics do not stand in for a limit that the job states."""
    recorded = policy.gate
    for name, own in recorded.with_functions.items():
        if not given.of(name).function:
            raise InputError(
                f"{path} judges {name!r} by the function {own.function}, and a policy never runs code. Use a job file"
                " that names that function for this output: --job for `verify` and `build`."
            )
    changes: dict[str, dict[str, Any]] = {}
    for name, own in recorded.outputs.items():
        if own.metrics:
            tightest = {key: min(limit, getattr(own, key) or limit) for key, limit in given.stated_errors.items()}
            changes[name] = dict.fromkeys(("function", "function_sha256")) | (
                {} if given.of(name).metrics else tightest
            )
    return recorded.with_outputs_changed(changes)


def _profile_over(upper: Profile, lower: Profile, model: Model) -> Profile:
    """A lower size gives way where it would put an upper one outside the range."""
    above = [stated_sizes(model.inputs, shapes, part) for part, shapes in upper.parts().items()]

    def size(index: int, axis: Axis, own: int) -> int:
        least = max((sizes[axis] for sizes in above[: index + 1] if axis in sizes), default=0)
        bounds = [sizes[axis] for sizes in above[index:] if axis in sizes]
        return above[index].get(axis, min([max(own, least), *bounds]))

    parts = []
    for index, (part, shapes) in enumerate(lower.parts().items()):
        stated_sizes(model.inputs, shapes, part)
        fitted = {name: tuple(size(index, (name, at), own) for at, own in enumerate(shapes[name])) for name in shapes}
        parts.append(fitted | upper.parts()[part])
    return Profile(parts[0], parts[1], parts[2], lower.values, lower.unequal)

"""`tune`: from a model and samples to a policy."""

import math
import os
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precision_tuner.accuracy.reference import make_reference
from precision_tuner.backends.machine import parallel_builds
from precision_tuner.backends.protocol import Backend
from precision_tuner.backends.select import select_backend
from precision_tuner.documents import FORMAT
from precision_tuner.errors import InputError, MachineError
from precision_tuner.files import require_writable, sha256, staged
from precision_tuner.graph.load import ModelFiles, load_model
from precision_tuner.graph.model import Model
from precision_tuner.graph.source import fetch, is_on_hub
from precision_tuner.job import Job, load_job
from precision_tuner.policy import (
    EngineEvidence,
    ModelIdentity,
    Policy,
    PrecisionRules,
    Status,
    read_policy,
    write_policy,
)
from precision_tuner.report.evidence import Setting, gather_evidence
from precision_tuner.samples.read import read_sample, sample_files
from precision_tuner.samples.shapes import Profile, settle_profile
from precision_tuner.samples.synthesize import synthesize
from precision_tuner.search.evaluate import Clock, Evaluator, Progress
from precision_tuner.search.run import Outcome, run_search
from precision_tuner.search.space import MOST_SEEDS
from precision_tuner.search.trial import Trial


@dataclass(frozen=True)
class TuneResult:
    setting: Setting
    outcome: Outcome
    policy: Policy | None = None  # None when no candidate meets the goals
    written: list[Path] = field(default_factory=list)


def tune(
    source: str | Path | None = None, *, force: bool = False, progress: Progress = lambda _: None, **options: Any
) -> TuneResult:
    """Tune a model or run a job file, and write the winning policy.

    `options` are keys of the job file, and override it. `force` allows a draft to replace a verified policy.
    """
    started = time.monotonic()
    job = load_job(source, options)
    require_writable(job.policy_path)
    with tempfile.TemporaryDirectory(prefix="precision-tuner-") as folder, ExitStack() as cleanup:
        model, hashes = load_model(fetch(job.model), Path(folder))
        stated = Profile(job.min_shapes, job.opt_shapes, job.max_shapes)
        files = sample_files(job.data) if job.data else []
        samples = {file.name: read_sample(file, model.inputs) for file in files} or synthesize(model, stated)
        profile = settle_profile(model.inputs, stated, samples)
        backend = select_backend(job)
        status: Status = "synthetic" if not files else "verified" if backend.uses_gpu else "emulated"
        _guard_existing_file(job.policy_path, status, force)

        clock = Clock(job.build_time_limit, started + (job.time_limit or math.inf))
        evaluator = cleanup.enter_context(
            closing(Evaluator(backend, model, profile, clock, _workers(job, backend, model)))
        )
        progress(f"{job.model}: {len(model.nodes)} nodes; fp32 reference on {len(samples)} sample(s)")
        reference = make_reference(model, samples, profile, job.accuracy)
        outcome = run_search(job, evaluator, reference, progress)
        if all(trial.failure for trial in outcome.trials) and not clock.expired:
            first = outcome.trials[0]
            raise MachineError(
                f"No candidate could be built and run. {first.candidate.label}: {first.failure}. Try fewer --workers,"
                " another version of the back end, or another --backend."
            )

        data_path = _relative(job.data, job.policy_path) if job.data else None
        setting = Setting(
            backend.name,
            evaluator.environment(),
            profile,
            reference,
            status,
            data_path,
            sha256(*files) if files else None,
        )
        if outcome.winner is None:
            return TuneResult(setting, outcome)
        _guard_existing_file(job.policy_path, status, force)  # another run may have written it since
        return _record(job, model, hashes, setting, outcome, outcome.winner)


def _workers(job: Job, backend: Backend, model: Model) -> int:
    """Emulation uses every core in one process. Builds get a process each, up to the size of the first batch."""
    if job.workers or not backend.uses_gpu:
        return job.workers or 1
    seeds = sum(MOST_SEEDS.get(precision, 1) for precision in job.precisions)
    return min(seeds, parallel_builds(model.weight_bytes))


def _guard_existing_file(path: Path, status: Status, force: bool) -> None:
    if force or not path.exists() or path.stat().st_size == 0:
        return
    remedy = "Write elsewhere with -o, or pass --force to replace it."
    try:
        existing = read_policy(path)
    except InputError as error:
        raise InputError(f"{path} exists and is not a policy that this release reads. {remedy}") from error
    if existing.is_verified and status != "verified":
        raise InputError(f"{path} is a verified policy, and this run would only give a draft ({status}). {remedy}")


def _record(
    job: Job, model: Model, hashes: ModelFiles, setting: Setting, outcome: Outcome, winner: Trial
) -> TuneResult:
    """Write the policy and, since a rebuild may pick other kernels, the very engine that was measured."""
    path = job.policy_path
    rules = PrecisionRules.describing(winner.plan, winner.candidate.groups, winner.candidate.rescaling, model)
    if rules.resolve(model) != winner.plan:
        raise AssertionError("the policy's patterns do not select the nodes that were measured")
    written, engine = [path], None
    with ExitStack() as staging:
        if winner.built is not None and winner.built.suffix == ".engine":
            written.append(path.with_name(f"{path.stem.removesuffix('.policy')}.policy.engine"))
            shutil.copyfile(winner.built, staging.enter_context(staged(written[1])))
            engine = EngineEvidence(path=written[1].name, sha256=sha256(winner.built))
        location = job.model if is_on_hub(job.model) else _relative(Path(job.model), path)
        policy = Policy(
            format=FORMAT,
            model=ModelIdentity(path=location, sha256=hashes.sha256, weights_sha256=hashes.weights_sha256),
            precision=rules,
            evidence=gather_evidence(setting, outcome, winner, engine),
        )
        write_policy(policy, path, setting.standing)
    return TuneResult(setting, outcome, policy, written)


def _relative(path: Path, policy_path: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, policy_path.parent.resolve())).as_posix()

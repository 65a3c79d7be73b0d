"""Write a run's policy and engine without destroying anything better."""

import os
from collections.abc import Callable
from pathlib import Path

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.documents import FORMAT
from precision_tuner.errors import InputError
from precision_tuner.files import located, require_writable, sha256
from precision_tuner.graph.load import ModelFiles
from precision_tuner.graph.model import Model
from precision_tuner.graph.source import is_on_hub
from precision_tuner.job import Job
from precision_tuner.limits import Limits
from precision_tuner.policy import (
    EngineEvidence,
    ModelIdentity,
    Policy,
    PrecisionRules,
    Status,
    read_policy,
)
from precision_tuner.policy_text import update_policy, write_policy
from precision_tuner.report.evidence import Setting, gather_evidence
from precision_tuner.search.choice import Goal
from precision_tuner.search.outcome import Outcome
from precision_tuner.search.trial import Trial
from precision_tuner.stored import StoredPolicy


def require_replaceable(path: Path, status: Status, force: bool) -> None:
    require_writable(path)
    if force or not path.exists() or path.stat().st_size == 0:
        return
    remedy = "Write elsewhere with -o, or pass --force to replace it."
    try:
        existing = read_policy(path)
    except InputError as error:
        raise InputError(f"{path} exists and is not a policy that this release reads. {remedy}") from error
    if existing.is_verified and status != "verified":
        raise InputError(f"{path} is a verified policy, and this run would only give a draft ({status}). {remedy}")


def record(
    job: Job, model: Model, files: ModelFiles, setting: Setting, outcome: Outcome, winner: Trial
) -> tuple[Policy, list[Path]]:
    path = job.policy_path
    rules = PrecisionRules.describing(winner.plan, winner.candidate.groups, winner.candidate.rescaling, model)
    if rules.resolve(model) != winner.plan:
        raise AssertionError("the policy's patterns do not select the nodes that were measured")
    location = job.model if is_on_hub(job.model) else relative_to_policy(Path(job.model), path)
    identity = _identity(location, model, files)
    return _write(path, identity, rules, setting, outcome, winner, write_policy)


def promote(stored: StoredPolicy, setting: Setting, trial: Trial, goal: Goal) -> list[Path]:
    """Make a passing check the policy's evidence. Samples stay held back only if they were so when it was tuned."""
    before = stored.evidence.data
    held_back = [case for case in setting.reference.cases if case.role == "held back" and case.is_sample]
    unseen = held_back[: before.held_back] if before and before.sha256 == setting.data_sha256 else held_back
    risks = (stored.evidence.notes or []) if stored.evidence.plan == trial.plan.fingerprint() else []
    identity = _identity(stored.document.model.path, stored.model, stored.files)
    outcome = Outcome(goal, [trial], trial, unseen, [], risks)
    return _write(stored.path, identity, stored.document.precision, setting, outcome, trial, update_policy)[1]


def _identity(location: str, model: Model, files: ModelFiles) -> ModelIdentity:
    return ModelIdentity(
        path=location, sha256=files.sha256, weights_sha256=files.weights_sha256, graph=model.fingerprint
    )


def _write(
    path: Path,
    identity: ModelIdentity,
    rules: PrecisionRules,
    setting: Setting,
    outcome: Outcome,
    winner: Trial,
    save: Callable[[Policy, Path, str, dict[str, Path]], None],
) -> tuple[Policy, list[Path]]:
    """The policy and, since a rebuild may pick other kernels, the very engine that was measured."""
    limits, engine, engines = as_recorded(setting.reference.gate.limits), None, {}
    if winner.engine is not None:
        engine = EngineEvidence(path=_engine_path(path).name, sha256=sha256(winner.engine))
        engines = {engine.path: winner.engine}
    policy = Policy(
        format=FORMAT,
        model=identity,
        precision=rules,
        accuracy=None if limits == Limits() else limits,
        evidence=gather_evidence(setting, outcome, winner, engine),
    )
    save(policy, path, setting.standing, engines)
    return policy, [path, *map(path.with_name, engines)]


def interrupted_path(policy: Path) -> Path:
    return policy.with_name(f"{policy.stem.removesuffix('.policy')}.interrupted.policy.yaml")


def relative_to_policy(path: Path, policy: Path) -> str:
    return Path(os.path.relpath(located(path), policy.parent.resolve())).as_posix()


def _engine_path(policy: Path) -> Path:
    """No two policies share one, and none is a name that users give their own engines."""
    return policy.with_name(f"{policy.stem if policy.name.endswith('.policy.yaml') else policy.name}.engine")

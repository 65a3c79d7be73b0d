"""Write a run's policy and engine."""

from pathlib import Path

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.documents import FORMAT
from precision_tuner.files import sha256
from precision_tuner.graph.load import ModelFiles
from precision_tuner.graph.model import Model
from precision_tuner.graph.source import is_on_hub
from precision_tuner.job import Job
from precision_tuner.limits import Limits
from precision_tuner.policy import (
    EDITED,
    EngineEvidence,
    ModelIdentity,
    Policy,
    PrecisionRules,
)
from precision_tuner.policy_files import engine_path, relative_to_policy
from precision_tuner.policy_text import write_policy
from precision_tuner.report.evidence import Setting, gather_evidence
from precision_tuner.search.choice import Goal
from precision_tuner.search.outcome import Outcome
from precision_tuner.search.trial import Trial
from precision_tuner.stored import StoredPolicy


def record(
    job: Job, model: Model, files: ModelFiles, setting: Setting, outcome: Outcome, winner: Trial, *, is_edited: bool
) -> tuple[Policy, list[Path]]:
    """`is_edited` if it carries on the edits of the policy that the search started from."""
    path = job.policy_path
    rules = PrecisionRules.describing(winner.plan, winner.candidate.groups, winner.candidate.rescaling, model)
    if rules.resolve(model) != winner.plan:
        raise AssertionError("the policy's patterns do not select the nodes that were measured")
    location = job.model if is_on_hub(job.model) else relative_to_policy(Path(job.model), path)
    policy = _policy(path, _identity(location, model, files), rules, setting, outcome, winner)
    policy = policy.with_digest(EDITED if is_edited else policy.digest)
    return policy, _write(policy, path, setting, winner)


def promote(stored: StoredPolicy, setting: Setting, trial: Trial, goal: Goal) -> list[Path]:
    """Make a passing check the policy's evidence. Samples stay held back only if they were so when it was tuned."""
    before, document = stored.evidence.data, stored.document
    held_back = [case for case in setting.reference.cases if case.role == "held back" and case.is_sample]
    unseen = held_back[: before.held_back] if before and before.sha256 == setting.data_sha256 else held_back
    risks = (stored.evidence.notes or []) if stored.evidence.plan == trial.plan.fingerprint() else []
    identity = _identity(document.model.path, stored.model, stored.files)
    policy = _policy(
        stored.path, identity, document.precision, setting, Outcome(goal, [trial], trial, unseen, [], risks), trial
    )
    digest = EDITED if document.is_edited(stored.model) else stored.evidence.policy_sha256 and policy.digest
    return _write(policy.with_digest(digest), stored.path, setting, trial)


def _identity(location: str, model: Model, files: ModelFiles) -> ModelIdentity:
    return ModelIdentity(
        path=location, sha256=files.sha256, weights_sha256=files.weights_sha256, graph=model.fingerprint
    )


def _policy(
    path: Path, identity: ModelIdentity, rules: PrecisionRules, setting: Setting, outcome: Outcome, winner: Trial
) -> Policy:
    limits = as_recorded(setting.reference.gate.limits)
    engine = EngineEvidence(path=engine_path(path).name, sha256=sha256(winner.engine)) if winner.engine else None
    return Policy(
        format=FORMAT,
        model=identity,
        precision=rules,
        accuracy=None if limits == Limits() else limits,
        evidence=gather_evidence(setting, outcome, winner, engine),
    )


def _write(policy: Policy, path: Path, setting: Setting, winner: Trial) -> list[Path]:
    """The policy and, since a rebuild may pick other kernels, the very engine that was measured."""
    engines = {engine_path(path).name: winner.engine} if winner.engine else {}
    write_policy(policy, path, setting.standing, engines)
    return [path, *map(path.with_name, engines)]

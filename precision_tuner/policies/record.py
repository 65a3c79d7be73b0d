"""Write a run's policy and engine."""

from pathlib import Path

from precision_tuner.accuracy.custom import as_recorded
from precision_tuner.formats.documents import FORMAT
from precision_tuner.formats.job import Job
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.policy import EDITED, EngineEvidence, ModelIdentity, Policy, PrecisionRules
from precision_tuner.formats.policy_text import write_policy
from precision_tuner.graph.load import ModelFiles
from precision_tuner.graph.model import Model
from precision_tuner.policies.evidence import RunContext, gather_evidence
from precision_tuner.policies.paths import engine_path, location_in_policy
from precision_tuner.policies.rules import is_edited, resolve_rules, rules_for, selections
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.search.choice import Goal
from precision_tuner.search.outcome import Outcome
from precision_tuner.system.files import sha256
from precision_tuner.trials.trial import Trial


def record(
    job: Job, model: Model, files: ModelFiles, context: RunContext, outcome: Outcome, winner: Trial, *, is_edited: bool
) -> tuple[Policy, list[Path]]:
    """`is_edited` if it carries on the edits of the policy that the search started from."""
    path = job.policy_path
    rules = rules_for(winner.plan, winner.candidate.groups, model)
    if resolve_rules(rules, model) != winner.plan:
        raise AssertionError("the policy's patterns do not select the nodes that were measured")
    policy = _policy(
        path, _identity(location_in_policy(job.model, path), model, files), rules, model, context, outcome, winner
    )
    policy = policy.with_digest(EDITED if is_edited else policy.digest)
    return policy, _write(policy, path, context, winner)


def promote(stored: StoredPolicy, context: RunContext, trial: Trial, goal: Goal) -> list[Path]:
    """Make a passing check the policy's evidence. Samples stay held back only if they were so when it was tuned."""
    before, document = stored.evidence.data, stored.document
    held_back = [case for case in context.reference.cases if case.role == "held back" and case.is_sample]
    unseen = held_back[: before.held_back] if before and before.sha256 == context.data_sha256 else held_back
    risks = (stored.evidence.notes or []) if stored.evidence.plan == trial.plan.fingerprint() else []
    identity = _identity(document.model.path, stored.model, stored.files)
    outcome = Outcome(goal, [trial], trial, unseen, [], risks)
    policy = _policy(stored.path, identity, document.precision, stored.model, context, outcome, trial)
    digest = EDITED if is_edited(document, stored.model) else stored.evidence.policy_sha256 and policy.digest
    return _write(policy.with_digest(digest), stored.path, context, trial)


def _identity(source: str, model: Model, files: ModelFiles) -> ModelIdentity:
    return ModelIdentity(path=source, sha256=files.sha256, weights_sha256=files.weights_sha256, graph=model.fingerprint)


def _policy(
    path: Path,
    identity: ModelIdentity,
    rules: PrecisionRules,
    model: Model,
    context: RunContext,
    outcome: Outcome,
    winner: Trial,
) -> Policy:
    limits = as_recorded(context.reference.gate.limits)
    name, shapes = engine_path(path).name, context.profile.fingerprint
    engine = EngineEvidence(path=name, sha256=sha256(winner.engine), shapes=shapes) if winner.engine else None
    accuracy, evidence = None if limits == Limits() else limits, gather_evidence(context, outcome, winner, engine)
    evidence = evidence.model_copy(update={"selections": selections(rules, model) or None})
    return Policy(format=FORMAT, model=identity, precision=rules, accuracy=accuracy, evidence=evidence)


def _write(policy: Policy, path: Path, context: RunContext, winner: Trial) -> list[Path]:
    """The policy and, since a rebuild may pick other kernels, the very engine that was measured."""
    engines = {engine_path(path).name: winner.engine} if winner.engine else {}
    write_policy(policy, path, context.standing, engines)
    return [path, *map(path.with_name, engines)]

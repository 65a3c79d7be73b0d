"""Build a stored policy, or load an engine, and score it on the samples: the work behind `verify` and `build`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.confidence import unsure_shares
from precision_tuner.analysis.findings import Findings
from precision_tuner.backends.protocol import Backend
from precision_tuner.commands.bench import Bench
from precision_tuner.commands.settings import stated_profile
from precision_tuner.diagnosis.cause import Cause
from precision_tuner.formats.job import Job
from precision_tuner.formats.plan import PinGroup, Plan
from precision_tuner.policies.evidence import RunContext
from precision_tuner.policies.stored import StoredPolicy
from precision_tuner.rewrites.boundary import DROP_OUTPUTS, HALF_IO
from precision_tuner.system.errors import InputError
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.evaluator import Progress
from precision_tuner.trials.trial import Candidate, Trial


@dataclass(frozen=True)
class Checked:
    context: RunContext
    trial: Trial
    causes: list[Cause]  # of a gate failure
    notes: list[str]

    @property
    def failures(self) -> list[str]:
        """Each output that fails, with its worst case."""
        if self.trial.failure:
            return [f"it could not be built and run: {self.trial.failure}"]
        found = [(check, case) for case, checks in self.trial.checks.items() for check in checks if not check.passes]
        worst = {check.output: f"{check}, on {case}" for check, case in sorted(found, key=lambda pair: pair[0].ratio)}
        return [*(worst[name] for name in sorted(worst)), *self.missing_guards]

    @property
    def missing_guards(self) -> list[str]:
        return [
            f"the policy lacks the {group.guard} guard at {len(group.nodes)} node(s), such as {min(group.nodes)}"
            f" ({group.why}). Add it with `tune MODEL --data SAMPLES --from POLICY`, or list it under accuracy.waive"
            for group in self.trial.candidate.missing_guards
        ]


def check(
    stored: StoredPolicy,
    job: Job,
    backend: Backend,
    engine: Path | None,
    progress: Progress,
    encoder_engine: Path | None = None,
) -> Checked:
    model, plan = stored.model, stored.plan
    profile = stated_profile(job, model, stored.stated_profile)
    bench = Bench(job, model, profile, backend, progress, encoder_engine)
    samples = bench.samples
    with bench.workers(Clock(job.build_time_limit), 1, builds=not engine) as evaluator:
        reference, context = bench.reference, bench.context(evaluator.environment, stored.path)
        evaluator.submit(Candidate(engine.name if engine else stored.path.name, plan), reference, engine=engine)
        missing = _missing_guards(stored, reference, samples.sha256)
        (trial,) = evaluator.collect(reference.timed_case)
    if trial.state == "refused":
        raise InputError(trial.failure)
    trial = replace(trial, candidate=replace(trial.candidate, missing_guards=missing))
    causes = [] if trial.failure else bench.explain([trial]).causes
    cautions = [*bench.cautions(plan), *unsure_shares(reference.cases, trial.checks)]
    return Checked(context, trial, causes, [*samples.notes, *cautions, *_unfollowed_settings(job, plan)])


def _unfollowed_settings(job: Job, plan: Plan) -> Iterator[str]:
    for key, wish, rewrite in (("half_io", job.half_io, HALF_IO), ("drop_ignored", job.drop_ignored, DROP_OUTPUTS)):
        if wish not in (None, bool(rewrite.targets(plan))):
            yield f"the policy does not follow the job's `{key}`, and the policy decides; tune again to apply it"


def _missing_guards(stored: StoredPolicy, reference: Reference, data_sha256: str | None) -> tuple[PinGroup, ...]:
    """Headroom is measured from the policy's own samples. Others may be the louder inputs that it is there for."""
    evidence, document = stored.evidence, stored.document
    has_own_data = not (evidence.data and evidence.data.sha256) or evidence.data.sha256 == data_sha256
    is_as_tuned = evidence.policy_sha256 == document.digest and evidence.status != "synthetic" and has_own_data
    is_as_tuned &= not stored.model_change and stored.stated_profile == reference.profile
    if is_as_tuned and reference.gate.limits.waive == document.gate.waive:
        return ()  # its search has worked this out
    searched = [case for case in reference.cases if case.role == "search"]
    findings = Findings.of(stored.model, reference, searched, [] if has_own_data else ["headroom"])
    return tuple(findings.missing_guards(stored.plan))

"""What a policy records about the run that produced it."""

import math
from dataclasses import asdict, dataclass

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.checks import grouped_by_rule
from precision_tuner.backends.protocol import Environment
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.policy import (
    Baseline,
    DataEvidence,
    EngineEvidence,
    Evidence,
    LatencyEvidence,
    MemoryEvidence,
    Status,
    ValueRange,
)
from precision_tuner.formats.precisions import PRECISIONS
from precision_tuner.samples.shapes import Profile, format_shape
from precision_tuner.search.objectives import default_objective
from precision_tuner.search.outcome import Outcome
from precision_tuner.system.version import __version__
from precision_tuner.trials.trial import Trial


@dataclass(frozen=True)
class RunContext:
    """Where and on what the trials ran."""

    backend: str
    environment: Environment
    reference: Reference
    status: Status
    data_path: str | None
    data_sha256: str | None
    workspace_bytes: int | None
    preprocessor: str | None
    column: str | None
    decoder: str | None  # the model that makes an encoder's transcripts
    encoder: str | None  # the policy of the encoder that feeds a decoder

    @property
    def profile(self) -> Profile:
        return self.reference.profile

    @property
    def standing(self) -> str:
        """One sentence on how far the result can be trusted."""
        data = "made-up data" if self.status == "synthetic" else "your data"
        if self.environment.gpu is None:
            remedy = "on a GPU with --data" if self.status == "synthetic" else "on a GPU"
            return f"DRAFT ({self.status}): scored by emulation on {data}, not by an engine. Tune {remedy} to verify."
        where = f"{self.backend} on {self.environment.gpu}"
        if self.status == "synthetic":
            return f"DRAFT (synthetic): measured with {where}, but on made-up data. Tune with --data to verify."
        return f"Verified with {where}."


def gather_evidence(context: RunContext, outcome: Outcome, winner: Trial, engine: EngineEvidence | None) -> Evidence:
    reference, environment = context.reference, context.environment
    parts, ranges = context.profile.parts(), context.profile.values.items()
    values = {name: ValueRange(min=list(low), opt=list(usual), max=list(high)) for name, (low, usual, high) in ranges}
    plain = {trial.plan.default: trial for trial in outcome.trials if not trial.failure and trial.is_plain}
    return Evidence(
        status=context.status,
        backend=context.backend,
        lowering=environment.lowering,
        workspace_bytes=context.workspace_bytes,
        plan=winner.plan.fingerprint(),
        gpu=environment.gpu,
        versions={"precision-tuner": __version__} | environment.versions,
        plugins=environment.plugins or None,
        reference=reference.source,
        shapes={name: {part: format_shape(parts[part][name]) for part in parts} for name in context.profile.opt},
        shape_values=values or None,
        unequal_dimensions=list(context.profile.unequal) or None,
        data=DataEvidence(
            path=context.data_path,
            sha256=context.data_sha256,
            preprocessor=context.data_path and context.preprocessor,
            column=context.data_path and context.column,
            decoder=context.decoder,
            encoder=context.encoder,
            samples=sum(case.is_sample for case in reference.cases),
            held_back=sum(case.role == "held back" and case.is_sample for case in outcome.unseen),
            range_ends=sum(case.role == "range end" for case in reference.cases),
        ),
        latency=_latency(outcome, winner),
        memory=MemoryEvidence(**asdict(winner.memory), max_bytes=outcome.goal.max_bytes) if winner.memory else None,
        limits=_limits_applied(reference.gate.limits, winner) or None,
        metrics=_metrics(winner),
        padding_left_out=list(reference.gate.padded_axes) or None,
        baselines={name: _baseline(plain[name]) for name in PRECISIONS if name in plain} or None,
        engine=engine,
        notes=outcome.risks or None,
    )


def _latency(outcome: Outcome, winner: Trial) -> LatencyEvidence | None:
    if winner.latency is None:
        return None
    goal = outcome.goal
    return LatencyEvidence(
        median_ms=_rounded(winner.latency.median_ms, 4),
        p99_ms=_rounded(winner.latency.p99_ms, 4),
        cuda_graph=winner.latency.cuda_graph,
        target_ms=goal.target_ms,
        target_applies_to=None if goal.target_ms is None and goal.statistic == "median" else goal.statistic,
        objective=None if goal.objective == default_objective(goal.target_ms) else goal.objective.name,
    )


def _limits_applied(limits: Limits, trial: Trial) -> dict[str, float]:
    """Not those that a job's own metrics replaced."""
    rules = {check.rule for checks in trial.checks.values() for check in checks if not limits.of(check.output).metrics}
    general = {"tensor": limits.tensor_error, "row": limits.row_error}
    return {rule: limit for rule, limit in general.items() if any(one.startswith(rule) for one in rules)}


def _metrics(trial: Trial) -> dict[str, dict[str, float]]:
    """For each output, the checks applied and the worst error or score that each found."""
    metrics: dict[str, dict[str, float]] = {}
    for (output, rule), found in grouped_by_rule(one for checks in trial.checks.values() for one in checks).items():
        check = max(found, key=lambda one: one.error)
        value = _rounded(check.error, 2) if check.score is None else _rounded(check.score, 4)
        metrics.setdefault(output, {})[rule] = value
    return metrics


def _baseline(trial: Trial) -> Baseline:
    ratio = trial.ratio()
    return Baseline(
        passes=trial.qualifies(),
        error_to_limit=_rounded(ratio, 2) if math.isfinite(ratio) else "infinite",
        median_ms=_rounded(trial.latency.median_ms, 4) if trial.latency else None,
    )


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

"""What a policy records about the run that produced it."""

import math
from dataclasses import dataclass
from typing import get_args

from precision_tuner import __version__, runtime
from precision_tuner.accuracy.reference import Reference
from precision_tuner.backends.protocol import Environment
from precision_tuner.plan import Plan, Precision
from precision_tuner.policy import Baseline, DataEvidence, EngineEvidence, Evidence, LatencyEvidence, Status
from precision_tuner.samples.shapes import Profile, format_shape
from precision_tuner.search.run import Outcome
from precision_tuner.search.trial import Trial


@dataclass(frozen=True)
class Setting:
    """Where and on what the trials ran."""

    backend: str
    environment: Environment
    profile: Profile
    reference: Reference
    status: Status
    data_path: str | None
    data_sha256: str | None

    @property
    def standing(self) -> str:
        """One sentence on how far the result can be trusted."""
        made_up = "made-up data" if self.status == "synthetic" else "your data"
        if self.environment.gpu is None:
            remedy = "on a GPU with --data" if self.status == "synthetic" else "on a GPU"
            return (
                f"DRAFT ({self.status}): scored by emulation on {made_up}, not by an engine. Tune {remedy} to verify."
            )
        where = f"{self.backend} on {self.environment.gpu}"
        if self.status == "synthetic":
            return f"DRAFT (synthetic): measured with {where}, but on made-up data. Tune with --data to verify."
        return f"Verified with {where}."


def gather_evidence(setting: Setting, outcome: Outcome, winner: Trial, engine: EngineEvidence | None) -> Evidence:
    reference, environment = setting.reference, setting.environment
    range_ends = sum(case.role == "range end" for case in reference.cases)
    parts = setting.profile.parts()
    return Evidence(
        status=setting.status,
        backend=setting.backend,
        lowering=environment.lowering,
        plan=winner.plan.fingerprint(),
        gpu=environment.gpu,
        versions={"precision-tuner": __version__} | environment.versions,
        reference=f"onnxruntime {runtime.VERSION}, {reference.provider}, fp32",
        shapes={name: {part: format_shape(parts[part][name]) for part in parts} for name in setting.profile.opt},
        data=DataEvidence(
            path=setting.data_path,
            sha256=setting.data_sha256,
            samples=len(reference.cases) - range_ends,
            held_back=sum(case.role == "held back" for case in outcome.unseen),
            range_ends=range_ends,
        ),
        latency=_latency(outcome, winner),
        limits={"tensor": reference.gate.limits.tensor_error, "row": reference.gate.limits.row_error},
        metrics=_metrics(winner),
        padding_left_out=list(reference.gate.padded_axes) or None,
        baselines={
            trial.plan.default: _baseline(trial)
            for trial in sorted(outcome.trials, key=lambda trial: get_args(Precision).index(trial.plan.default))
            if not trial.failure and _is_plain(trial)
        }
        or None,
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
        target_applies_to=None if goal.target_ms is None else goal.statistic,
    )


def _metrics(trial: Trial) -> dict[str, dict[str, float]]:
    """For each output, the checks applied and the worst error that each found."""
    metrics: dict[str, dict[str, float]] = {}
    for checks in trial.checks.values():
        for check in checks:
            errors = metrics.setdefault(check.output, {})
            errors[check.rule] = max(errors.get(check.rule, 0), _rounded(check.error, 2))
    return metrics


def _is_plain(trial: Trial) -> bool:
    """Its label says so even where the back end forced pins on it."""
    plan = trial.plan
    return trial.candidate.label == plan.default or plan == Plan(plan.default, allow_tf32=plan.is_half)


def _baseline(trial: Trial) -> Baseline:
    ratio = trial.ratio()
    return Baseline(
        passes=ratio <= 1,
        error_to_limit=_rounded(ratio, 2) if math.isfinite(ratio) else "infinite",
        median_ms=_rounded(trial.latency.median_ms, 4) if trial.latency else None,
    )


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

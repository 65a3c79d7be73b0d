"""`tune diagnose`: why a model goes wrong in half precision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.reference import check_cases, make_reference
from precision_tuner.analysis.causes import Cause, likely_causes
from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.errors import InputError
from precision_tuner.files import working_folder
from precision_tuner.graph.load import load_model
from precision_tuner.graph.source import fetch
from precision_tuner.job import load_job
from precision_tuner.plan import HALF_PRECISIONS, Plan, Precision
from precision_tuner.samples.load import load_samples


@dataclass(frozen=True)
class Diagnosis:
    precision: Precision
    worst_check: Check  # under emulation, which is optimistic
    findings: list[Cause]  # empty if that passes
    on_real_data: bool


def diagnose(source: str | Path | None = None, *, precision: str = "fp16", **options: Any) -> Diagnosis:
    """Emulate a model or a job's model in plain `precision`, and explain its worst sample if that fails the gate.

    `options` are keys of the job file.
    """
    half = next((half for half in HALF_PRECISIONS if half == precision.lower()), None)
    if half is None:
        raise InputError(f"--precision: expected fp16 or bf16, not {precision!r}.")
    job, plan, backend = load_job(source, options), Plan(half), EmulateBackend()
    with working_folder() as folder:
        model, _ = load_model(fetch(job.model), folder)
        samples = load_samples(model, job.data, job.stated_profile)
        reference = make_reference(model, samples.by_name, samples.profile, job.accuracy)
        runner = backend.load(backend.build(model, plan, samples.profile), plan)

        def run(inputs: Any) -> Any:
            try:
                return runner.run(inputs)
            except Exception:  # rounding broke it, as with an index that leaves its table
                return {}

        checks = check_cases(reference.cases, lambda case: case.check(reference.gate, run))
        case = max(reference.cases, key=lambda case: worst(checks[case.name]).ratio)
        check = worst(checks[case.name])
        causes = likely_causes(model, reference.gate, case, plan, sums_in_half=False) if check.ratio > 1 else []
    return Diagnosis(half, check, causes, job.data is not None)

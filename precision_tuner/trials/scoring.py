"""What a worker does for one trial."""

from dataclasses import replace
from pathlib import Path

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.graded import Grader
from precision_tuner.analysis.taps import segment_errors
from precision_tuner.backends.protocol import Backend
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import Model
from precision_tuner.trials.trial import Candidate, Trial

_TRACED_CASES = 2  # a few rows of one sample can decide a half-precision error


def score(
    backend: Backend,
    model: Model,
    candidate: Candidate,
    engine: Path | None,
    reference: Reference,
    runs: int,
    timed: bool,
) -> Trial:
    plan, grader = candidate.plan, Grader.of(model, reference.gate)
    graph = with_outputs(model, [*plan.taps, *grader.scores]) if plan.taps else model
    built = engine or backend.build(graph, plan, reference.profile)
    runner = backend.load(built, plan)
    trial = Trial(
        candidate, origin="loaded" if engine else "built", built=built, checks=reference.score(runner.run, runs)
    )
    if plan.taps:
        names = sorted(candidate.measured_on, key=lambda name: -trial.ratio([name]))[:_TRACED_CASES]
        errors = segment_errors(model, plan.taps, grader, list(map(reference.case, names)), runner.run)
        trial = replace(trial, segment_errors=errors)
    # With no time to fill it takes a few launches only, too few to disturb the other builds.
    bound = runner.time(reference.timed_case.inputs, seconds=0) if timed else None
    trial = replace(trial, layers=runner.layers(), memory=runner.memory(), half_tensors=runner.half_tensors())
    return replace(trial, latency_under_load=bound)

"""Why a search has no winner."""

from collections.abc import Iterator

from precision_tuner.samples.probes import PROBE_GUARDS
from precision_tuner.search.choice import Goal
from precision_tuner.search.outcome import Outcome
from precision_tuner.trials.trial import Trial


def closest_lines(outcome: Outcome) -> Iterator[str]:
    for trial in outcome.goal.closest(outcome.trials):
        yield f"Closest: {trial.candidate.label}, which {' and '.join(_shortfalls(trial, outcome.goal))}."


def _shortfalls(trial: Trial, goal: Goal) -> Iterator[str]:
    if not trial.passes():
        case, check = trial.worst_case()
        yield f"fails the accuracy check on {case} ({check})"
    elif not trial.qualifies():
        yield trial.verdict
    if not goal.is_in_time(trial):
        yield f"takes {goal.cost(trial):.3f} ms against a target of {goal.target_ms:g} ms"
    yield from (shortfall.removeprefix("it ") for shortfall in goal.missed_memory(trial))


def remedy(outcome: Outcome) -> str:
    trials = [trial for trial in outcome.trials if not trial.failure]
    if not trials:
        return "Nothing finished in time. Raise --time-limit."
    if any(trial.qualifies() for trial in trials):
        if not any(trial.qualifies() and outcome.goal.fits(trial) for trial in trials):
            return "Raise --max-memory, lower --workspace or --max-shapes, or try `--precisions best`."
        return "Raise --target-latency, or tune for smaller opt shapes."
    for trial in filter(lambda trial: trial.plan.default == "fp32", trials):
        if trial.passes(trial.checks.keys() - PROBE_GUARDS):
            guard = PROBE_GUARDS[trial.worst_case()[0]]
            return f"Even true fp32 fails that probe. If no such input can occur, set `accuracy: {{waive: {guard}}}`."
    if any(trial.plan.default == "fp32" for trial in trials):
        return "Even true fp32 fails, so pins cannot help. Try another TensorRT version."
    return "Add fp32 to --precisions."

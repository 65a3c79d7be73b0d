"""Stop the builds that a new result has made pointless."""

from functools import partial

from precision_tuner.search.choice import Goal
from precision_tuner.search.propose import Proposer
from precision_tuner.search.space import Configuration
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Trial

_GRACE = 0.25  # of the time so far, for a build that only shows what plain half precision does


def prune(evaluator: Evaluator, goal: Goal, proposer: Proposer, trial: Trial, seconds_so_far: float) -> None:
    evaluator.stop(f"it cannot beat {trial.candidate.label}", partial(goal.outdoes, trial))
    if not trial.qualifies() or not trial.plan.is_half or not goal.objective.seeks_speed or goal.target_ms:
        return
    hopeless = proposer.not_worth_waiting_for(trial)
    evaluator.stop(f"it is unlikely to beat {trial.candidate.label}", hopeless.__contains__)
    plain = proposer.space.candidate(Configuration(trial.plan.default))
    if proposer.has_deferred(plain.plan):
        evaluator.stop("the analysis expects it to fail", plain.plan.__eq__)
    elif plain.missing_guards:
        evaluator.stop_after(_GRACE * seconds_so_far, "it lacks a guard", plain.plan.__eq__)

"""Stop the builds that a new result has made pointless."""

from collections.abc import Collection

from precision_tuner.formats.plan import Plan
from precision_tuner.search.choice import Goal
from precision_tuner.search.propose import Proposer
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Trial


def prune(evaluator: Evaluator, goal: Goal, proposer: Proposer, trial: Trial, baselines: Collection[Plan]) -> None:
    """`baselines` are those that the user asked for."""
    label = trial.candidate.label
    evaluator.stop(f"it cannot beat {label}", lambda plan: plan not in baselines and goal.outdoes(trial, plan))
    if trial.qualifies() and trial.plan.is_half and goal.objective.seeks_speed and not goal.target_ms:
        evaluator.stop(f"it is unlikely to beat {label}", proposer.not_worth_waiting_for(trial).__contains__)

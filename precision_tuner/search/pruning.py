"""Stop the builds that a new result has made pointless."""

from precision_tuner.search.odds import WORTH_A_BUILD
from precision_tuner.search.situation import Situation
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Trial


def prune(evaluator: Evaluator, now: Situation, trial: Trial) -> None:
    goal, label = now.goal, trial.candidate.label
    asked_for = list(map(now.plan_of, now.plain)) if now.wants_baselines else []
    evaluator.stop(f"it cannot beat {label}", lambda plan: plan not in asked_for and goal.outdoes(trial, plan))
    if (
        not trial.qualifies()
        or not trial.plan.is_half
        or not goal.objective.seeks_speed
        or goal.target_ms
        or goal.minds_memory
    ):
        return
    hopeless = {
        now.plan_of(config)
        for config in filter(now.is_under_way, now.asked)
        if config.base == trial.plan.default and (config.depth or config.pins or config.taps) and not config.byte_type
        if now.forecast.chance(config) * (1 - now.space.candidate(config).work / trial.candidate.work) < WORTH_A_BUILD
    }
    evaluator.stop(f"it is unlikely to beat {label}", hopeless.__contains__)

"""Where engines fail for reasons that emulation does not show, an Optuna study goes by their results alone."""

import math
from collections.abc import Collection
from dataclasses import replace

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from precision_tuner.search.choice import Goal
from precision_tuner.search.space import Configuration, Results, Space

_SWITCHES = ("rewrites", "allow_tf32", "pin_attention", "pin_movement", "bridges")
_WORST_RATIO = 1e6
_DRAWS = 30


def suggestions(
    space: Space, root: Configuration, results: Results, goal: Goal, cases: Collection[str]
) -> list[Configuration]:
    """Variations of `root`, likely ones first. Some may repeat."""
    parameters: dict[str, BaseDistribution] = {name: CategoricalDistribution([False, True]) for name in _SWITCHES}
    parameters["depth"] = IntDistribution(0, len(space.sensitivity(root).ranking))
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=len(results), n_startup_trials=2))
    for config, trial in results.items():
        values = {name: getattr(config, name) for name in parameters}
        if config == replace(root, **values) and not trial.failure:
            study.enqueue_trial(values)
            asked = study.ask(parameters)
            asked.set_constraint("accuracy", math.log(min(max(trial.ratio(cases), 1), _WORST_RATIO)))
            study.tell(asked, goal.cost(trial))
    return [replace(root, **study.ask(parameters).params) for _ in range(_DRAWS)]

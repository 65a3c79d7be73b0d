"""One moment of a search: what has been tried, and what follows from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import is_within
from precision_tuner.search.choice import Goal
from precision_tuner.search.cliffs import cliff
from precision_tuner.search.configuration import Configuration, Results
from precision_tuner.search.forecast import Forecast
from precision_tuner.search.objectives import LATENCY_TIE
from precision_tuner.search.space import Space
from precision_tuner.trials.trial import Trial


@dataclass(frozen=True)
class Situation:
    space: Space
    goal: Goal
    cases: Collection[str]  # those that the search may look at
    asked: Sequence[Configuration]  # in order
    trials: Mapping[Plan, Trial]  # also those that no configuration stands for
    under_way: Collection[Plan]  # being built, or waiting to be timed
    workers: int
    on_engines: bool  # which are slow to build, are timed, and may differ from emulation
    wants_baselines: bool  # each plain precision is tried even if it cannot win
    has_time_limit: bool
    max_trials: int

    @cached_property
    def plain(self) -> list[Configuration]:
        return list(map(Configuration, self.space.precisions))

    @cached_property
    def wide(self) -> list[Configuration]:
        return [config for config in self.plain if config.base not in HALF_PRECISIONS]

    @cached_property
    def results(self) -> Results:
        """Several configurations may share a plan, and so its trial."""
        tried = [half for half in self.space.halves if any(plan.default == half for plan in self.trials)]
        plans = {config: self.plan_of(config) for config in [*self.asked, *self.plain, *map(self.space.root, tried)]}
        return {config: self.trials[plan] for config, plan in plans.items() if plan in self.trials}

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.space, self.goal, self.cases, self.results, self.trials.values())

    @property
    def trials_left(self) -> int:
        return self.max_trials - len({*self.trials, *self.under_way})

    @property
    def has_passed(self) -> bool:
        """Whether any candidate has, timed or not."""
        return any(trial.qualifies(self.cases) for trial in self.trials.values())

    @cached_property
    def winner(self) -> Trial | None:
        return self.goal.choose(self._finished, self.cases)

    @cached_property
    def best_passing(self) -> Trial | None:
        """The winner, or else the fastest that only misses the target."""
        return self.winner or Goal(statistic=self.goal.statistic).choose(self._finished, self.cases)

    @cached_property
    def _finished(self) -> list[Trial]:
        return [trial for plan, trial in self.trials.items() if plan not in self.under_way]

    @cached_property
    def failures(self) -> list[Configuration]:
        """The half-precision candidates that were meant to win, and did not build or pass."""
        return [
            config
            for config, trial in self.results.items()
            if config.base in HALF_PRECISIONS and not (config.taps or config.halved or config.byte_type)
            if trial.state != "stopped" and not trial.passes(self.cases) and not trial.candidate.missing_guards
        ]

    @cached_property
    def wrong(self) -> list[Configuration]:
        """The failures that have their guards and were built, and so say something about where pins are needed."""
        return [config for config in self.failures if config.guarded and not self.results[config].failure]

    @cached_property
    def surprises(self) -> list[Configuration]:
        return [config for config in self.wrong if self.forecast.was_surprised_by(config, self.results[config])]

    @cached_property
    def cliffs(self) -> dict[Configuration, str]:
        """The engines that are much slower than their pins explain, each with the likely reason."""
        found = {config: cliff(config, self.results, self.goal, self.forecast) for config in self.results}
        return {config: reason for config, reason in found.items() if reason}

    @cached_property
    def awaits_measurement(self) -> bool:
        return any(config.taps and self.is_under_way(config) for config in self.asked)

    @cached_property
    def fruitless_rounds(self) -> int:
        """Since the best that passes. As long as that is a plain wide precision, only blind tries count."""
        best = self.best_passing
        own = self.config_of(best) if best else None
        later = self.asked[self.asked.index(own) + 1 :] if own in self.asked else []
        counts_all = best is not None and self.is_tuned(best)
        return sum(one in self.results and one.is_tuned and (counts_all or one.halved) for one in later) // self.workers

    def is_tuned(self, trial: Trial) -> bool:
        """Whether it is more than a plain wide precision to fall back on."""
        return trial.plan.is_half or bool(SPLIT_FACTORS.targets(trial.plan))

    def plan_of(self, config: Configuration) -> Plan:
        return self.space.candidate(config).plan

    def config_of(self, trial: Trial) -> Configuration | None:
        """None for a policy that the search started from."""
        return next((config for config, other in self.results.items() if other is trial), None)

    def chance(self, config: Configuration) -> float:
        if config in self.results:
            return self.results[config].qualifies(self.cases)
        return self.forecast.chance(config) if config.is_tuned else config in self.wide

    def might_win(self, config: Configuration) -> bool:
        """By its speed or size."""
        too_large = (trial.plan for trial in self.trials.values() if not self.goal.fits(trial))
        if any(plan.is_half and is_within(plan, self.plan_of(config)) for plan in too_large):
            return False
        if self.on_engines and not any(trial.latency for trial in self.trials.values()):
            return True  # guessed work cannot be compared with milliseconds
        cost, target = self.forecast.cost(config), self.goal.target_ms
        # Guessed work alone must not rule out the target, so the first engine that needs pins is built regardless.
        may_guess = self.winner or (self.best_passing and self.best_passing.plan.is_half)
        in_time = target is None or (cost if may_guess else self.forecast.least_cost(config)) <= target * LATENCY_TIE
        if self.winner and "memory" in self.goal.objective.criteria:  # for which its guessed work stands in
            return in_time and self.space.candidate(config).work < self.winner.candidate.work
        return in_time and (self.winner is None or cost * LATENCY_TIE < self.goal.cost(self.winner))

    def is_under_way(self, config: Configuration) -> bool:
        return self.plan_of(config) in self.under_way

    def is_open(self, config: Configuration) -> bool:
        """Whether it is untried, and no result so far makes it pointless."""
        if (plan := self.plan_of(config)) in self.trials or plan in self.under_way or config in self.asked:
            return False
        is_asked_for = not self.on_engines or (self.wants_baselines and config in self.plain)
        return is_asked_for or not any(self.goal.outdoes(trial, plan) for trial in self.trials.values())

"""Spend builds only where they are likely to change the result."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.search.choice import Goal
from precision_tuner.search.cliffs import cliff
from precision_tuner.search.forecast import Forecast
from precision_tuner.search.objectives import ACCURACY_TIE, LATENCY_TIE
from precision_tuner.search.space import Configuration, Space
from precision_tuner.trials.trial import Trial, Tried

LIKELY_TO_PASS = 0.7  # an emulated ratio below which no ranking is made until an engine fails
_HOPELESS = 2.5
_WORTH_A_BATCH = 0.04  # the expected share of latency saved; it doubles after each batch that saves nothing
_WORTH_A_WORKER = 0.005
_LONG_SHOT = 0.3  # a candidate with less chance would pass by luck, and fail on other inputs
_MOST_EXPLORED = 6


class Proposer:
    def __init__(self, space: Space, goal: Goal, cases: Collection[str], trials: Mapping[Plan, Trial]) -> None:
        """`trials` is the caller's growing record, and `cases` are those that the search may look at."""
        self.space = space
        self._goal = goal
        self._cases = cases
        self._trials = trials
        self._asked: dict[Configuration, Plan] = {}  # several configurations may share a plan
        self._deferred: list[Configuration] = []
        self._explored = 0
        self._fruitless = 0
        self._last_winner: Trial | None = None
        self.cliffs: dict[Plan, str] = {}

    @property
    def results(self) -> dict[Configuration, Trial]:
        return {config: self._trials[plan] for config, plan in self._asked.items() if plan in self._trials}

    def seeds(self, *, screen: bool) -> list[Configuration]:
        """Each precision as it is, and with what the analysis requires.

        If `screen` finds fp16 hopeless even so, its plain build waits, since it would hold up those that can win.
        """
        configs = [*map(Configuration, self.space.precisions), *map(self.space.root, self.space.halves)]
        root = self.space.root("fp16")
        if root in configs and self.space.fuses_without_need(root):
            configs.append(replace(root, rewrites=False))
        is_screened = screen and root in configs and self._is_open(root)
        if is_screened and _HOPELESS < self.space.sensitivity(root).ratio < math.inf:
            self._deferred = [Configuration("fp16")]
            configs = [config for config in configs if config.base != "fp16"]
        return self._ask(configs)

    def again(self, earlier: Iterable[Tried]) -> list[Configuration]:
        """Of the parameters that an earlier run tried, those that still give the plan with that fingerprint."""
        configs = [(Configuration(**parameters), plan) for parameters, plan in earlier if parameters]
        return self._ask(config for config, plan in configs if self.space.candidate(config).plan.fingerprint() == plan)

    def has_deferred(self, plan: Plan) -> bool:
        return any(self.space.candidate(config).plan == plan for config in self._deferred)

    def not_worth_waiting_for(self, passing: Trial) -> set[Plan]:
        """The half-precision builds under way whose expected gain over an engine that passes is too small."""
        forecast, work = self._forecast(), passing.candidate.work
        return {
            plan
            for config, plan in self._asked.items()
            if plan not in self._trials and config.guarded and config.base == passing.plan.default
            if config.depth > 0 and not config.int8
            if forecast.chance(config) * (1 - self.space.candidate(config).work / work) < _WORTH_A_BATCH
        }

    def while_building(self, size: int, winner: Trial | None) -> list[Configuration]:
        """Up to `size` candidates that are likely to be needed whatever comes of the builds under way."""
        forecast, roots = self._forecast(), self.space.roots()
        if not roots or size <= 0:
            return []
        if forecast.ratio(roots[0]) <= LIKELY_TO_PASS:
            roots = [root for root in roots if root.int8 or root.bf16_for_range]
        else:  # bf16 has fewer digits still, so it waits for fp16's results
            base = roots[0].base
            roots = [root for root in roots if root.base == base] + self._remedies(forecast, [base])
        batch = self._most_promising(self._rungs(roots, forecast), forecast, size, winner)
        return self._ask([*batch, *(self._deferred if self._builds("fp16") else [])], most=size)

    def next_batch(self, size: int) -> list[Configuration]:
        """Up to `size` untried candidates that might win. Empty when the search is over."""
        forecast = self._forecast()
        winner = self._goal.choose(self._trials.values(), self._cases)
        self._fruitless += winner is not None and winner.plan.is_half and winner is self._last_winner
        self._last_winner = winner
        if not (winner and winner.plan.is_half) and (plain := self._ask(self._deferred)):
            return [*plain, *(self.next_batch(size - 1) if size > 1 and self._builds("fp16") else [])]
        if not self._goal.objective.seeks_speed and winner is not None:
            return self._ask(self._more_accurate(winner, forecast))

        def might_win(config: Configuration) -> bool:
            cost = forecast.cost(config)
            in_time = self._goal.target_ms is None or cost <= self._goal.target_ms * LATENCY_TIE
            return in_time and (winner is None or cost * LATENCY_TIE < self._goal.cost(winner))

        halves = [half for half in self.space.halves if self._builds(half)]
        if winner is not None and winner.latency is None and winner.plan.is_half:
            halves = [winner.plan.default]  # guessed work is too rough to prefer one half precision to the other
        roots = [*(root for root in self.space.roots() if root.base in halves), *self._remedies(forecast, halves)]
        configs = filter(might_win, self._rungs(filter(might_win, roots), forecast))
        batch = self._most_promising(configs, forecast, size, winner)
        if not batch and not (winner and winner.plan.is_half):
            return self._explore(size, forecast, filter(might_win, roots))
        return self._ask(batch)

    def _forecast(self) -> Forecast:
        return Forecast(self.space, self._goal, self._cases, self.results)

    def _builds(self, precision: str) -> bool:
        return any(trial.plan.default == precision and not trial.failure for trial in self._trials.values())

    def _remedies(self, forecast: Forecast, halves: list[Precision]) -> list[Configuration]:
        """Further ladders, each the nearest to one that went wrong."""
        results, roots = self.results, []
        for config, trial in results.items():
            root = replace(config, depth=0, pin_attention=True)
            if not config.guarded or config.base not in halves or config.int8 or trial.state == "stopped":
                continue
            if forecast.was_surprised_by(config, trial):
                roots += [replace(root, rewrites=False), replace(root, bridges=True)]
            if reason := cliff(config, results, self._goal, forecast):
                self.cliffs[trial.plan] = reason
                roots.append(replace(root, pin_movement=False, bridges=False))
            if not trial.passes(self._cases) and config.depth > 0 and "tf32" not in self.space.precisions:
                roots.append(replace(root, allow_tf32=False))
        if (tf32 := results.get(Configuration("tf32"))) and not tf32.failure and not tf32.passes(self._cases):
            roots += [replace(self.space.root(half), allow_tf32=False) for half in halves]
        return list(dict.fromkeys(roots))

    def _rungs(self, roots: Iterable[Configuration], forecast: Forecast) -> list[Configuration]:
        """A root that is untried and likely to pass needs no ranking."""
        rungs = []
        for root in roots:
            is_promising = self._is_open(root) and forecast.ratio(root) <= LIKELY_TO_PASS
            rungs += [root] if is_promising else self.space.ladder(root)
        return rungs

    def _most_promising(
        self, configs: Iterable[Configuration], forecast: Forecast, size: int, winner: Trial | None
    ) -> list[Configuration]:
        """Greedily, those that most lower the expected latency of the fastest one that passes."""
        by_plan = {self.space.candidate(one).plan: one for one in reversed(list(configs)) if self._is_open(one)}
        if not by_plan:
            return []
        results = self.results
        pending = [config for config in self._asked if config not in results or not results[config].latency]

        def chance(config: Configuration) -> float:
            if config in results:
                return results[config].qualifies(self._cases)
            return forecast.chance(config) if config.guarded else config.base not in self.space.halves

        odds = {config: (forecast.cost(config), chance(config)) for config in [*reversed(by_plan.values()), *pending]}
        if winner is not None and winner.plan.is_half:
            odds = {config: pair for config, pair in odds.items() if pair[1] >= _LONG_SHOT or config in pending}
        fallback = self._goal.cost(winner) if winner else 10 * max(cost for cost, _ in odds.values())

        def expected(batch: list[Configuration]) -> float:
            latency = fallback
            for cost, share in sorted((odds[config] for config in [*pending, *batch]), reverse=True):
                latency += share * min(0, cost - latency)
            return latency

        batch: list[Configuration] = []
        while len(batch) < size and (left := [config for config in odds if config not in (*pending, *batch)]):
            best = min(left, key=lambda config: expected([*batch, config]))
            if expected([*batch, best]) > expected(batch) * (1 - _WORTH_A_WORKER):
                break
            batch.append(best)
        return batch if expected(batch) <= expected([]) * (1 - min(0.5, _WORTH_A_BATCH * 2**self._fruitless)) else []

    def _more_accurate(self, winner: Trial, forecast: Forecast) -> list[Configuration]:
        """With the target met, the rung that should gain most within it."""
        if not winner.plan.is_half or winner.ratio(self._cases) == 0:
            return []
        target, root = self._goal.target_ms or math.inf, self.space.root(winner.plan.default)
        in_time = [one for one in self.space.ladder(root) if self._is_open(one) and forecast.cost(one) <= target]
        configs = [config for config in in_time if forecast.ratio(config) * ACCURACY_TIE < winner.ratio(self._cases)]
        tried = sum(config.depth > 0 for config in self.results)
        return sorted(configs, key=forecast.ratio)[: tried < _MOST_EXPLORED]

    def _explore(self, size: int, forecast: Forecast, roots: Iterable[Configuration]) -> list[Configuration]:
        scored = {config: trial for config, trial in self.results.items() if config.guarded and not trial.failure}
        surprising = {config.base for config, trial in scored.items() if forecast.was_surprised_by(config, trial)}
        root = next((root for root in roots if root.base in surprising and not root.int8), None)
        if root is None or self._explored >= _MOST_EXPLORED:
            return []
        from precision_tuner.search.explore import suggestions  # Optuna takes half a second to import

        configs = suggestions(self.space, root, self.results, self._goal, self._cases)
        batch = self._ask(configs, most=min(size, _MOST_EXPLORED - self._explored))
        self._explored += len(batch)
        return batch

    def _is_open(self, config: Configuration) -> bool:
        plan = self.space.candidate(config).plan
        return plan not in self._trials and plan not in self._asked.values()

    def _ask(self, configs: Iterable[Configuration], most: int | None = None) -> list[Configuration]:
        """Those that need a build. Equal plans are built once."""
        new: list[Configuration] = []
        for config in configs:
            if len(new) != most:
                new += [config] * self._is_open(config)
                self._asked[config] = self.space.candidate(config).plan
        return new

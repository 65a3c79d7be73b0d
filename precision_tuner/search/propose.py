"""Spend builds only where they are likely to change the result."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from precision_tuner.plan import Plan, Precision
from precision_tuner.search.choice import ACCURACY_TIE, LATENCY_TIE, Goal
from precision_tuner.search.cliffs import cliff
from precision_tuner.search.forecast import Forecast
from precision_tuner.search.space import Point, Space
from precision_tuner.search.trial import Trial, Tried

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
        self._asked: dict[Point, Plan] = {}  # several points may share a plan
        self._deferred: list[Point] = []
        self._explored = 0
        self._fruitless = 0
        self._last_winner: Trial | None = None
        self.cliffs: dict[Plan, str] = {}

    @property
    def results(self) -> dict[Point, Trial]:
        return {point: self._trials[plan] for point, plan in self._asked.items() if plan in self._trials}

    def seeds(self, *, screen: bool) -> list[Point]:
        """Each precision as it is, and with what the analysis requires.

        If `screen` finds fp16 hopeless even so, its plain build waits, since it would hold up those that can win.
        """
        points = [*map(Point, self.space.precisions), *map(self.space.root, self.space.halves)]
        root = self.space.root("fp16")
        if root in points and self.space.fuses_without_need(root):
            points.append(replace(root, rewrites=False))
        is_screened = screen and root in points and self._is_open(root)
        if is_screened and _HOPELESS < self.space.sensitivity(root).ratio < math.inf:
            self._deferred = [Point("fp16")]
            points = [point for point in points if point.base != "fp16"]
        return self._ask(points)

    def again(self, earlier: Iterable[Tried]) -> list[Point]:
        """Of the parameters that an earlier run tried, those that still give the plan with that fingerprint."""
        points = [(Point(**parameters), plan) for parameters, plan in earlier if parameters]
        return self._ask(point for point, plan in points if self.space.candidate(point).plan.fingerprint() == plan)

    def has_deferred(self, plan: Plan) -> bool:
        return any(self.space.candidate(point).plan == plan for point in self._deferred)

    def not_worth_waiting_for(self, passing: Trial) -> set[Plan]:
        """The half-precision builds under way whose expected gain over an engine that passes is too small."""
        forecast, work = self._forecast(), passing.candidate.work
        return {
            plan
            for point, plan in self._asked.items()
            if plan not in self._trials and point.guarded and point.base == passing.plan.default
            if point.depth > 0 and not point.int8
            if forecast.chance(point) * (1 - self.space.candidate(point).work / work) < _WORTH_A_BATCH
        }

    def while_building(self, size: int, winner: Trial | None) -> list[Point]:
        """Up to `size` candidates that are likely to be needed whatever comes of the builds under way."""
        forecast, roots = self._forecast(), self.space.roots()
        if not roots or size <= 0:
            return []
        if forecast.ratio(roots[0]) <= LIKELY_TO_PASS:
            roots = [root for root in roots if root.int8 or root.bf16_for_range]
        else:  # bf16 has fewer digits still, so it waits for fp16's results
            roots = [
                *(root for root in roots if root.base == roots[0].base),
                *self._remedies(forecast, [roots[0].base]),
            ]
        batch = self._most_promising(self._rungs(roots, forecast), forecast, size, winner)
        return self._ask([*batch, *(self._deferred if self._builds("fp16") else [])], most=size)

    def next_batch(self, size: int) -> list[Point]:
        """Up to `size` untried candidates that might win. Empty when the search is over."""
        forecast, results = self._forecast(), self.results
        winner = self._goal.choose(self._trials.values(), self._cases)
        self._fruitless += winner is not None and winner.plan.is_half and winner is self._last_winner
        self._last_winner = winner
        if not (winner and winner.plan.is_half) and (plain := self._ask(self._deferred)):
            return [*plain, *(self.next_batch(size - 1) if size > 1 and self._builds("fp16") else [])]
        if self._goal.objective == "accurate" and winner is not None:
            return self._ask(self._more_accurate(winner, forecast))

        def might_win(point: Point) -> bool:
            cost = forecast.cost(point)
            in_time = self._goal.target_ms is None or cost <= self._goal.target_ms * LATENCY_TIE
            return in_time and (winner is None or cost * LATENCY_TIE < self._goal.cost(winner))

        halves = [half for half in self.space.halves if self._builds(half)]
        if winner is not None and winner.latency is None and winner.plan.is_half:
            halves = [winner.plan.default]  # guessed work is too rough to prefer one half precision to the other
        roots = [*(root for root in self.space.roots() if root.base in halves), *self._remedies(forecast, halves)]
        points = filter(might_win, self._rungs(filter(might_win, roots), forecast))
        batch = self._most_promising(points, forecast, size, winner)
        if not batch and not (winner and winner.plan.is_half):
            return self._explore(size, results, forecast, filter(might_win, roots))
        return self._ask(batch)

    def _forecast(self) -> Forecast:
        return Forecast(self.space, self._goal, self._cases, self.results)

    def _builds(self, precision: str) -> bool:
        return any(trial.plan.default == precision and not trial.failure for trial in self._trials.values())

    def _remedies(self, forecast: Forecast, halves: list[Precision]) -> list[Point]:
        """Further ladders, each the nearest to one that went wrong."""
        results, roots = self.results, []
        for point, trial in results.items():
            root = replace(point, depth=0, pin_attention=True)
            if not point.guarded or point.base not in halves or point.int8 or trial.stopped:
                continue
            if forecast.was_surprised_by(point, trial):
                roots += [replace(root, rewrites=False), replace(root, bridges=True)]
            if reason := cliff(point, results, self._goal, forecast):
                self.cliffs[trial.plan] = reason
                roots.append(replace(root, pin_movement=False, bridges=False))
            if trial.ratio(self._cases) > 1 and point.depth > 0 and "tf32" not in self.space.precisions:
                roots.append(replace(root, allow_tf32=False))
        if (tf32 := results.get(Point("tf32"))) and not tf32.failure and tf32.ratio(self._cases) > 1:
            roots += [replace(self.space.root(half), allow_tf32=False) for half in halves]
        return list(dict.fromkeys(roots))

    def _rungs(self, roots: Iterable[Point], forecast: Forecast) -> list[Point]:
        """A root that is untried and likely to pass needs no ranking."""
        return [
            rung
            for root in roots
            for rung in (
                [root] if self._is_open(root) and forecast.ratio(root) <= LIKELY_TO_PASS else self.space.ladder(root)
            )
        ]

    def _most_promising(
        self, points: Iterable[Point], forecast: Forecast, size: int, winner: Trial | None
    ) -> list[Point]:
        """Greedily, those that most lower the expected latency of the fastest one that passes."""
        by_plan = {self.space.candidate(point).plan: point for point in reversed(list(points)) if self._is_open(point)}
        if not by_plan:
            return []
        results = self.results
        pending = [point for point in self._asked if point not in results or not results[point].latency]

        def chance(point: Point) -> float:
            if point in results:
                return results[point].qualifies(self._cases)
            return forecast.chance(point) if point.guarded else point.base not in self.space.halves

        odds = {point: (forecast.cost(point), chance(point)) for point in [*reversed(by_plan.values()), *pending]}
        if winner is not None and winner.plan.is_half:
            odds = {point: pair for point, pair in odds.items() if pair[1] >= _LONG_SHOT or point in pending}
        fallback = self._goal.cost(winner) if winner else 10 * max(cost for cost, _ in odds.values())

        def expected(batch: list[Point]) -> float:
            latency = fallback
            for cost, share in sorted((odds[point] for point in [*pending, *batch]), reverse=True):
                latency += share * min(0, cost - latency)
            return latency

        batch: list[Point] = []
        while len(batch) < size and (left := [point for point in odds if point not in (*pending, *batch)]):
            best = min(left, key=lambda point: expected([*batch, point]))
            if expected([*batch, best]) > expected(batch) * (1 - _WORTH_A_WORKER):
                break
            batch.append(best)
        return batch if expected(batch) <= expected([]) * (1 - min(0.5, _WORTH_A_BATCH * 2**self._fruitless)) else []

    def _more_accurate(self, winner: Trial, forecast: Forecast) -> list[Point]:
        """With the target met, the rung that should gain most within it."""
        if not winner.plan.is_half or winner.ratio(self._cases) == 0:
            return []
        target, root = self._goal.target_ms, self.space.root(winner.plan.default)
        points = [
            point
            for point in self.space.ladder(root)
            if self._is_open(point)
            and (target is None or forecast.cost(point) <= target)
            and forecast.ratio(point) * ACCURACY_TIE < winner.ratio(self._cases)
        ]
        tried = sum(point.depth > 0 for point in self.results)
        return sorted(points, key=forecast.ratio)[: tried < _MOST_EXPLORED]

    def _explore(
        self, size: int, results: dict[Point, Trial], forecast: Forecast, roots: Iterable[Point]
    ) -> list[Point]:
        surprising = {
            point.base
            for point, trial in results.items()
            if point.guarded and not trial.failure and forecast.was_surprised_by(point, trial)
        }
        root = next((root for root in roots if root.base in surprising and not root.int8), None)
        if root is None or self._explored >= _MOST_EXPLORED:
            return []
        from precision_tuner.search.explore import suggestions  # Optuna takes half a second to import

        points = suggestions(self.space, root, results, self._goal, self._cases)
        batch = self._ask(points, most=min(size, _MOST_EXPLORED - self._explored))
        self._explored += len(batch)
        return batch

    def _is_open(self, point: Point) -> bool:
        plan = self.space.candidate(point).plan
        return plan not in self._trials and plan not in self._asked.values()

    def _ask(self, points: Iterable[Point], most: int | None = None) -> list[Point]:
        """Those that need a build. Equal plans are built once."""
        new: list[Point] = []
        for point in points:
            if len(new) != most:
                new += [point] * self._is_open(point)
                self._asked[point] = self.space.candidate(point).plan
        return new

"""An Optuna study over the candidate space, which spends builds only where they can change the result."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import cast

import optuna

from precision_tuner.plan import Plan, Precision
from precision_tuner.search.choice import ACCURACY_TIE, LATENCY_TIE, Goal
from precision_tuner.search.space import Point, Space
from precision_tuner.search.trial import Candidate, Trial

# How far one engine's result may correct emulation's predictions for its relatives, in either direction.
_MOST_CORRECTION = 1.5
_WORST_RATIO = 1e6
_MOST_SCREENINGS = 40

Predict = Callable[[Candidate, str], float]  # the emulated ratio of error to limit, on one case


class Proposer:
    def __init__(
        self, space: Space, goal: Goal, cases: Collection[str], trials: Mapping[Plan, Trial], predict: Predict
    ) -> None:
        """`trials` is the caller's growing record, and `cases` are those that the search may look at."""
        self._space = space
        self._goal = goal
        self._cases = cases
        self._trials = trials
        self._predict = predict
        self._ruled_out: set[Plan] = set()
        self._asked: dict[Plan, optuna.Trial] = {}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4))
        self._screenings_left = _MOST_SCREENINGS
        self.gave_up = False  # whether candidates that might win were left unscreened
        ladders = [step for half in space.halves for step in space.ladder(half)]
        for point in [*space.seeds, *ladders]:
            self._enqueue(point)

    def seeds(self) -> list[Candidate]:
        """The first batch, which needs no result."""
        return self._new([self._ask() for _ in self._space.seeds])

    def next_batch(self, size: int) -> list[Candidate]:
        """Up to `size` untried candidates that might win. Empty when the search is over."""
        self._tell()
        batch: list[Candidate] = []
        winner = self._goal.choose(self._trials.values(), self._cases)
        hopeful = self._hopeful(winner)
        while len(batch) < size and (untried := [point for point, one in hopeful.items() if self._is_open(one.plan)]):
            if self._screenings_left <= 0:
                self.gave_up = True
                break
            point, asked = self._ask()
            if point in untried and self._is_promising(hopeful[point], winner):
                batch += self._new([(point, asked)])
                continue
            self._study.tell(asked, state=optuna.trial.TrialState.PRUNED)
            if point not in untried and not self._study.get_trials(False, [optuna.trial.TrialState.WAITING]):
                self._enqueue(min(untried, key=point.distance))  # the sampler repeats itself in so small a space
        return batch

    def _hopeful(self, winner: Trial | None) -> dict[Point, Candidate]:
        space = self._space
        halves = [half for half in space.halves if self._might_win(space.candidate(space.cheapest(half)), winner)]
        # With the target already met, more accuracy is worth a look along the ladder but not a search.
        polishing = winner is not None and self._goal.objective == "accurate"
        points = [point for half in halves for point in (space.ladder(half) if polishing else space.points(half))]
        return {point: space.candidate(point) for point in points if self._might_win(space.candidate(point), winner)}

    def _is_open(self, plan: Plan) -> bool:
        return plan not in self._trials and plan not in self._asked and plan not in self._ruled_out

    def _simpler_trials(self, plan: Plan) -> list[Trial]:
        return [trial for trial in self._trials.values() if not trial.failure and _is_simpler(trial.plan, plan)]

    def _might_win(self, candidate: Candidate, winner: Trial | None) -> bool:
        """Pins cost time, so a candidate is at best as fast as the slowest one with a subset of its pins."""
        simpler = self._simpler_trials(candidate.plan)
        if not simpler:
            return False  # not even the plain precision builds
        floor = max(self._goal.cost(trial) if trial.latency else candidate.work for trial in simpler)
        if self._goal.target_ms is not None and floor > self._goal.target_ms * LATENCY_TIE:
            return False
        if winner is None:
            return True
        if winner.latency is None and winner.plan.is_half and candidate.plan.default != winner.plan.default:
            return False  # guessed work is too rough to prefer one half precision to the other
        if self._goal.objective == "fastest":
            return floor * LATENCY_TIE < self._goal.cost(winner)
        return winner.plan.is_half and winner.ratio(self._cases) > 0

    def _is_promising(self, candidate: Candidate, winner: Trial | None) -> bool:
        """Ask emulation, first about the most pinned relative: where that fails, fewer pins fail too."""
        if self._goal.objective == "accurate" and winner is not None:
            case = winner.worst_case(self._cases)[0]
            needed = self._predict(winner.candidate, case) / ACCURACY_TIE
        else:
            nearest = max(self._simpler_trials(candidate.plan), key=lambda trial: len(trial.plan.pinned))
            case, measured = nearest.worst_case(self._cases)
            predicted = self._predict(nearest.candidate, case)
            correction = predicted / measured.ratio if 0 < measured.ratio < math.inf else 1
            needed = min(max(correction, 1 / _MOST_CORRECTION), _MOST_CORRECTION)
        self._screenings_left -= 1
        relatives = list(map(self._space.candidate, self._space.points(candidate.plan.default)))
        for probe in (self._space.candidate(self._space.most_pinned(candidate.plan.default)), candidate):
            if self._predict(probe, case) > needed:
                self._ruled_out.update(one.plan for one in relatives if _is_simpler(one.plan, probe.plan))
                return False
        return True

    def _enqueue(self, point: Point) -> None:
        families = {family: family in point.families for family in self._space.families}
        self._study.enqueue_trial(asdict(point) | families)

    def _ask(self) -> tuple[Point, optuna.Trial]:
        asked = self._study.ask()

        def switch(name: str) -> bool:
            return asked.suggest_categorical(name, [False, True])

        base = cast(Precision, asked.suggest_categorical("base", list(self._space.precisions)))
        if base not in self._space.halves or not switch("guarded"):
            return Point(base), asked
        families = tuple(filter(switch, self._space.families))
        return Point(base, True, families, switch("allow_tf32"), switch("rescale")), asked

    def _new(self, asked: list[tuple[Point, optuna.Trial]]) -> list[Candidate]:
        """The candidates among `asked` that need a build. Equal plans are built once."""
        new = []
        for point, trial in asked:
            candidate = self._space.candidate(point)
            if self._is_open(candidate.plan):
                new.append(candidate)
            if self._asked.setdefault(candidate.plan, trial) is not trial:
                self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        return new

    def _tell(self) -> None:
        for plan, asked in self._asked.items():
            trial = self._trials.get(plan)
            if trial is None or trial.failure:
                self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
                continue
            ratio, cost = min(trial.ratio(self._cases), _WORST_RATIO), self._goal.cost(trial)
            asked.set_constraint("accuracy", ratio - 1)
            if self._goal.target_ms is not None:
                asked.set_constraint("latency", cost / self._goal.target_ms - 1)
            self._study.tell(asked, cost if self._goal.objective == "fastest" else math.log1p(ratio))
        self._asked.clear()


def _is_simpler(plan: Plan, other: Plan) -> bool:
    return plan.default == other.default and plan.pinned <= other.pinned and plan.allow_tf32 >= other.allow_tf32

"""What a candidate's error and latency will be, from emulation as corrected by the engines built so far."""

import math
from collections.abc import Collection
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from precision_tuner.analysis.sensitivity import LARGEST_ERROR
from precision_tuner.rewrites.table import is_within
from precision_tuner.search.choice import Goal
from precision_tuner.search.space import Configuration, Results, Space
from precision_tuner.trials.trial import Trial

_SPREAD = 0.4  # of the logarithm of measured over forecast error
_LEAST_RATIO, _LARGEST_RATIO = 1e-2, 30.0  # beyond these, an error no longer grows in step with its causes
_SURPRISE = 4


class Forecast:
    def __init__(self, space: Space, goal: Goal, cases: Collection[str], results: Results) -> None:
        """`cases` are those that the search may look at."""
        self._space = space
        self._goal = goal
        self._cases = cases
        self._results = {config: trial for config, trial in results.items() if not trial.failure}

    def ratio(self, config: Configuration) -> float:
        """Of error to limit. Engines from the same ladder correct it, the nearest rungs most."""
        kin = {other: trial for other, trial in self._results.items() if _ladder(other) == _ladder(config)}
        if not kin:
            return self.emulated_ratio(config)
        logarithms = [math.log(_bounded(one.ratio(self._cases)) / self.emulated_ratio(key)) for key, one in kin.items()]
        weights = [1 / (1 + abs(other.depth - config.depth)) ** 2 for other in kin]
        return self.emulated_ratio(config) * math.exp(np.average(logarithms, weights=weights))

    def emulated_ratio(self, config: Configuration) -> float:
        sensitivity = self._space.sensitivity(config)
        whole = min(sensitivity.ratio_with_fp32_sums if config.accumulate else sensitivity.ratio, LARGEST_ERROR)
        share = max(0, 1 - sum(culprit.share for culprit in self._space.culprits(config)))
        tf32 = self._results.get(Configuration("tf32")) if config.allow_tf32 else None
        beyond_pins = tf32.ratio(self._cases) if tf32 else 0
        return _bounded(math.hypot(whole * math.sqrt(share), beyond_pins))

    def chance(self, config: Configuration) -> float:
        """That it passes the gate."""
        return NormalDist().cdf(-math.log(self.ratio(config)) / _SPREAD)

    def was_surprised_by(self, config: Configuration, trial: Trial) -> bool:
        """Whether it failed for a reason that emulation does not show."""
        return (ratio := trial.ratio(self._cases)) > 1 and ratio > _SURPRISE * self.emulated_ratio(config)

    def cost(self, config: Configuration) -> float:
        """In the units of `Goal.cost` once anything is timed, and in guessed work before."""
        candidate = self._space.candidate(config)
        timed = {other: trial for other, trial in self._results.items() if trial.latency}
        if not timed:
            return candidate.work
        kind = _kind_of_engine(config)
        comparable = [trial for other, trial in timed.items() if not other.guarded or _kind_of_engine(other) == kind]
        # Pins cost time, so it is no faster than any candidate with a subset of its pins.
        floors = [self._goal.cost(trial) for trial in timed.values() if is_within(trial.plan, candidate.plan)]
        return max([*floors, self.interpolated(candidate.work, comparable or list(timed.values()))])

    def interpolated(self, work: float, anchors: list[Trial]) -> float:
        """Between the anchors' latencies by guessed work, and in proportion to it beyond them."""
        works, costs = zip(*sorted((trial.candidate.work, self._goal.cost(trial)) for trial in anchors), strict=True)
        return float(np.interp(work, works, costs)) * work / min(max(work, works[0]), works[-1])


def _kind_of_engine(config: Configuration) -> tuple[bool, ...]:
    """A cliff in one kind says nothing about the latency of another."""
    return config.int8, config.pin_movement, config.bridges


def _ladder(config: Configuration) -> Configuration:
    return replace(config, depth=0, pin_attention=True, pin_movement=True)


def _bounded(ratio: float) -> float:
    return min(max(ratio, _LEAST_RATIO), _LARGEST_RATIO)

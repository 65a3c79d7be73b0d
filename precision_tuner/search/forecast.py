"""What a candidate's error and latency will be, from emulation as corrected by the engines built so far."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from precision_tuner.accuracy.graded import LARGEST_ERROR
from precision_tuner.analysis.blame import SURPRISE, UNEXPLAINED, bounded, is_like_the_untapped
from precision_tuner.analysis.sensitivity import Culprit
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import is_within
from precision_tuner.search.choice import REBUILD_NOISE, Goal
from precision_tuner.search.configuration import Configuration, Results
from precision_tuner.search.space import Space
from precision_tuner.trials.trial import Trial

_SPREAD = 0.4  # of the logarithm of measured over forecast error
_A_REAL_GAIN = 0.9  # of the error, at most, is left
_A_HUNCH = 0.25  # the chance that another switch cures what emulation did not foresee


@dataclass(frozen=True)
class Measurement:
    base: Configuration
    ratio: float
    ranking: list[Culprit]


class Forecast:
    def __init__(
        self, space: Space, goal: Goal, cases: Collection[str], results: Results, trials: Iterable[Trial]
    ) -> None:
        """`cases` are those that the search may look at, and `trials` include those that no configuration has."""
        self._space = space
        self._goal = goal
        self._cases = cases
        self._tapped = {config: trial for config, trial in results.items() if trial.segment_errors}
        self._results = {config: trial for config, trial in results.items() if not (trial.failure or config.taps)}
        self._timed = [trial for trial in trials if trial.latency and not (trial.failure or trial.plan.taps)]

    @cached_property
    def measurement(self) -> Measurement | None:
        """The latest that can be trusted."""
        for config, tapped in reversed(self._tapped.items()):
            base = replace(config, taps=False)
            ratio = self._results.get(base, tapped).ratio(self._cases)
            is_on_our_cases = tapped.segment_errors.keys() <= set(self._cases)
            is_usable = is_on_our_cases and is_like_the_untapped(tapped.ratio(self._cases), ratio)
            if is_usable and (blame := self._space.blame(base, tapped)).ranking:
                return Measurement(base, ratio if ratio < LARGEST_ERROR else blame.error, blame.ranking)
        return None

    def ratio(self, config: Configuration) -> float:
        """Of error to limit. Engines from the same ladder correct it, the nearest rungs most."""
        if not (kin := self._kin(config)):
            return self.predicted_ratio(config)
        logarithms = [math.log(bounded(one.ratio(self._cases)) / self.predicted_ratio(key)) for key, one in kin.items()]
        weights = [1 / (1 + abs(_height(other) - _height(config))) ** 2 for other in kin]
        return self.predicted_ratio(config) * math.exp(np.average(logarithms, weights=weights))

    def predicted_ratio(self, config: Configuration) -> float:
        """By the measurement that it builds on, or else by emulation."""
        sensitivity, plan = self._space.sensitivity(config), self._space.candidate(config).plan
        share, from_tf32 = 1.0, 0.0  # of the squared error, and beside it
        if self.builds_on_measurement(config) and (measurement := self.measurement):
            whole, cured = measurement.ratio, [one for one in measurement.ranking if one.nodes <= plan.pinned]
            if self._tightens_pins(config, measurement.base):  # to which the error that has no culprit is put down
                share = sum(culprit.share for culprit in measurement.ranking)
            switched = replace(measurement.base, allow_tf32=config.allow_tf32, rewrites=config.rewrites)
            from_tf32 = max(0, self._left_by_tf32(switched) - self._left_by_tf32(measurement.base))
        else:
            cured = self._space.culprits(config)
            whole = sensitivity.ranked_ratio if cured else sensitivity.ratio
            whole = min(sensitivity.ratio_with_fp32_sums if config.accumulate else whole, LARGEST_ERROR)
            from_tf32 = self._left_by_tf32(config) if config.base == "bf16" else 0
        share, split = max(0, share - sum(culprit.share for culprit in cured)), SPLIT_FACTORS.targets(plan)
        from_tf32 += whole**2 * sensitivity.left_by_tf32((one for one in cured if one.kind != UNEXPLAINED), split)
        if (tf32 := self._results.get(Configuration("tf32"))) and plan.is_half and not split:
            from_tf32 = bounded(tf32.ratio(self._cases)) ** 2
        return bounded(math.sqrt(whole**2 * share + from_tf32 * self._space.rounds_by_tf32(config)))

    def _tightens_pins(self, config: Configuration, base: Configuration) -> bool:
        """Whether it stops some rounding among the pins of `base`, in their products or in the moves between them."""
        tighter = replace(
            base, bridges=base.bridges or config.bridges, allow_tf32=base.allow_tf32 and config.allow_tf32
        )
        return self._space.candidate(tighter).plan != self._space.candidate(base).plan

    def _left_by_tf32(self, config: Configuration) -> float:
        """The squared error that TF32 lets through its rounding pins. fp16 has its digits, and so shows it."""
        space = self._space
        if not (space.rounds_by_tf32(config) and (config.depth or config.pins) and "fp16" in space.halves):
            return 0
        sensitivity, plan = space.sensitivity(replace(config, base="fp16")), space.candidate(config).plan
        pinned = [culprit for culprit in sensitivity.ranking if culprit.nodes <= plan.pinned]
        return sensitivity.ranked_ratio**2 * sensitivity.left_by_tf32(pinned, SPLIT_FACTORS.targets(plan))

    def builds_on_measurement(self, config: Configuration) -> bool:
        measurement = self.measurement if config.pins and not config.halved else None
        return measurement is not None and set(measurement.base.pins) < set(config.pins)

    def _kin(self, config: Configuration) -> Results:
        ladder = self._ladder(config)
        return {other: trial for other, trial in self._results.items() if self._ladder(other) == ladder}

    def _ladder(self, config: Configuration) -> tuple[Configuration, bool, bool]:
        foot = replace(config, depth=0, pins=(), pin_attention=True, pin_movement=True)
        return foot, bool(config.pins), self.builds_on_measurement(config)

    def chance(self, config: Configuration) -> float:
        """That it passes the gate. One that promises no more than a failure did could pass only by luck."""
        if any(self._rules_out(config, *pair) for pair in self._results.items()):
            return 0
        if config.halved:
            return 0.5
        failed = (other for other, trial in self._kin(config).items() if not trial.passes(self._cases))
        if any(self.predicted_ratio(config) > _A_REAL_GAIN * self.predicted_ratio(other) for other in failed):
            return 0
        chance = NormalDist().cdf(-math.log(self.ratio(config)) / _SPREAD)
        if self._kin(config) or self.builds_on_measurement(config):
            return chance
        alike = (pair for pair in self._results.items() if pair[0].guarded and pair[0].base == config.base)
        return chance * (_A_HUNCH if any(self.was_surprised_by(*pair) for pair in alike) else 1)

    def _rules_out(self, config: Configuration, other: Configuration, trial: Trial) -> bool:
        """Whether an engine with all its pins failed clearly, and by rounding alone. A fault may come from a pin."""
        plan = self._space.candidate(config).plan
        is_clear = trial.ratio(self._cases) > REBUILD_NOISE and is_within(plan, trial.plan)
        return is_clear and other.guarded and not self.was_surprised_by(other, trial)

    def was_surprised_by(self, config: Configuration, trial: Trial) -> bool:
        """Whether it failed for a reason that the prediction does not show."""
        return (ratio := trial.ratio(self._cases)) > 1 and bounded(ratio) > SURPRISE * self.predicted_ratio(config)

    def cost(self, config: Configuration) -> float:
        """In the units of `Goal.cost` once anything is timed, and in guessed work before."""
        candidate = self._space.candidate(config)
        if not self._timed:
            return candidate.work
        kind = _kind_of_engine(config)
        kin = [trial for other, trial in self._results.items() if not other.guarded or _kind_of_engine(other) == kind]
        anchors = [one for one in kin if one.latency] or self._timed
        return max(self.least_cost(config), self.interpolated(candidate.work, anchors))

    def least_cost(self, config: Configuration) -> float:
        """Pins cost time, so it is no faster than any timed candidate with a subset of its pins."""
        plan = self._space.candidate(config).plan
        return max((self._goal.cost(trial) for trial in self._timed if is_within(trial.plan, plan)), default=0)

    def interpolated(self, work: float, anchors: list[Trial]) -> float:
        """Between the anchors' latencies by guessed work, and in proportion to it beyond them."""
        works, costs = zip(*sorted((trial.candidate.work, self._goal.cost(trial)) for trial in anchors), strict=True)
        return float(np.interp(work, works, costs)) * work / min(max(work, works[0]), works[-1])


def _kind_of_engine(config: Configuration) -> tuple[object, ...]:
    """A cliff in one kind says nothing about the latency of another."""
    return config.byte_type, config.pin_movement, config.bridges


def _height(config: Configuration) -> int:
    return config.depth + sum(len(one.nodes) for one in config.pins)

"""The configurations worth weighing. Each ladder has one set of switches, and its rungs pin ever more."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precision_tuner.formats.precisions import Precision
from precision_tuner.search.configuration import Configuration
from precision_tuner.search.remedies import measured_ladder
from precision_tuner.search.situation import Situation

LIKELY_TO_PASS = 0.7  # an emulated ratio below which no ranking is made until an engine fails
_FIRST_GUESSES = 2  # more would slow the first build, whose result makes later guesses better


def halves_worth_pins(now: Situation) -> list[Precision]:
    """Until an engine has ended, that is only the first."""
    if now.winner and now.winner.plan.is_half and not now.on_engines:
        return [now.winner.plan.default]  # guessed work is too rough to prefer one half precision to the other
    ended = [trial for trial in now.trials.values() if trial.plan.is_half and trial.state != "stopped"]
    unbuildable = {one.plan.default for one in ended} - {one.plan.default for one in ended if not one.failure}
    return [half for half in now.space.halves if half not in unbuildable][: None if ended else 1]


def open_rungs(now: Situation, half: Precision) -> list[Configuration]:
    """The untried ones that would be fast enough to win."""
    rungs = (rung for root in _roots(now, half) if now.might_win(root) for rung in _rungs(now, root))
    return [config for config in rungs if now.is_open(config) and now.might_win(config)]


def split_tf32_rungs(now: Situation, rivals: list[Configuration]) -> list[Configuration]:
    """Those for a model that even TF32 rounds too much, unless one of the `rivals` should pass in less time."""
    tf32, space = Configuration("tf32"), now.space
    if tf32 not in now.wide or now.under_way or not now.might_win(tf32):
        return []
    if any(one.failure or not now.goal.fits(one) for config, one in now.results.items() if config.is_split_tf32):
        return []
    # Splits make an engine larger, and guessed work alone is too rough to give up half precision for.
    prefers_half = now.goal.minds_memory or not now.on_engines
    if prefers_half and now.winner and now.winner.plan.is_half:
        return []
    in_time = (one for one in rivals if prefers_half or now.forecast.cost(one) <= now.forecast.cost(tf32))
    if any(now.chance(one) and now.forecast.ratio(one) <= LIKELY_TO_PASS for one in in_time):
        return []
    is_in_doubt = _is_tf32_in_doubt(now, space.root(space.halves[0]) if space.halves else tf32)
    rungs = _rungs(now, tf32) if is_in_doubt else []
    return [config for config in rungs if config.depth and now.is_open(config) and now.might_win(config)]


def rungs_beside(now: Situation, config: Configuration) -> list[Configuration]:
    """The untried ones with its switches."""
    return list(filter(now.is_open, _rungs(now, _foot(config))))


def _foot(config: Configuration) -> Configuration:
    return replace(config, depth=0, pin_attention=True, pins=(), halved=False)


def _roots(now: Situation, half: Precision) -> list[Configuration]:
    """The foot of each ladder: those of the space, and the nearest to each that went wrong."""
    roots = [root for root in now.space.roots() if root.base == half]
    if now.is_under_way(roots[0]) and roots[0] not in now.results:
        if now.forecast.ratio(roots[0]) <= LIKELY_TO_PASS:
            return [root for root in roots if root.byte_type or root.bf16_for_range]
        if not now.failures and sum(config.depth > 0 for config in now.asked) >= _FIRST_GUESSES:
            return []
    roots += [root for config in now.results if config.base == half for root in _other_switches(now, config)]
    if now.space.has_tf32 and now.might_win(roots[0]) and _is_tf32_in_doubt(now, roots[0]):
        roots += [replace(root, allow_tf32=False) for root in roots if not root.byte_type]
    return [root for root in dict.fromkeys(roots) if root not in now.failures or not now.results[root].failure]


def _is_tf32_in_doubt(now: Situation, root: Configuration) -> bool:
    """Whether its rounding may fail the gate whatever is pinned."""
    if (tf32 := now.results.get(Configuration("tf32"))) and not tf32.failure:
        return not tf32.passes(now.cases)
    if root.base != "fp16" or (sensitivity := now.space.sensitivity(root)).ratio <= LIKELY_TO_PASS:
        return False
    left = sensitivity.left_by_tf32(sensitivity.ranking, sensitivity.worth_splitting)
    return sensitivity.ranked_ratio * math.sqrt(left) > LIKELY_TO_PASS


def _other_switches(now: Situation, config: Configuration) -> Iterator[Configuration]:
    root, trial = _foot(config), now.results[config]
    if config in now.cliffs:
        yield replace(root, pin_movement=False, bridges=False)
    if config in now.surprises or (config in now.failures and config.guarded and trial.failure):
        yield from (replace(root, rewrites=False), replace(root, bridges=True))
    if config in now.wrong and trial.candidate.pinned_products and now.space.has_tf32:
        yield replace(root, allow_tf32=False)


def _rungs(now: Situation, root: Configuration) -> list[Configuration]:
    """A measurement replaces the emulated ranking, and a root that is untried and likely to pass needs none."""
    measurement = now.forecast.measurement
    if measurement and measurement.base.base == root.base and not root.byte_type:
        return measured_ladder(root, measurement)
    if now.is_open(root) and now.forecast.ratio(root) <= LIKELY_TO_PASS:
        return [root]
    is_refuted = now.surprises and (now.awaits_measurement or root in now.surprises)
    return [] if is_refuted and now.on_engines else now.space.ladder(root)

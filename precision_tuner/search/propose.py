"""What to build next, as a pure function of the analysis and the history."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precision_tuner.rewrites.table import is_within
from precision_tuner.search.choice import THIN_MARGIN, THIN_MARGIN_HANDICAP
from precision_tuner.search.cliffs import may_lose_fusions, needs_a_wide_rival
from precision_tuner.search.configuration import Configuration
from precision_tuner.search.ladders import halves_worth_pins, open_rungs, rungs_beside, split_tf32_rungs
from precision_tuner.search.objectives import ACCURACY_TIE, LATENCY_TIE
from precision_tuner.search.odds import A_FAIR_CHANCE, LONG_SHOT, best_bet
from precision_tuner.search.remedies import halvings, unfused
from precision_tuner.search.situation import Situation

_MOST_MEASUREMENTS = 3
_MOST_FOR_ACCURACY = 6
_MOST_FOR_A_MARGIN = 2
_NEAR_HALF_SPEED = 1.25  # TF32 is seldom closer to an engine without pins
_LAUNCH_BOUND_MS = 0.1  # so short a latency hardly depends on the precision

Proposals = Iterator[Configuration]


def propose(now: Situation) -> Configuration | None:
    """None if nothing is worth a build, at least until more results are in."""
    steps = (
        _last_chance,
        _first,
        _fallback,
        _measuring,
        _unfused,
        _faster,
        _safer,
        _more_accurate,
        _rivals,
        _halved,
        _more_quantized,
        _last,
    )
    return next((config for step in steps for config in step(now) if now.is_open(config)), None)


def _last_chance(now: Situation) -> Proposals:
    """The last trial that the job allows goes to a safe precision, unless something has passed."""
    if now.asked and now.trials_left == 1 and not now.has_passed:
        yield from now.wide[:1]


def _first(now: Situation) -> Proposals:
    """The likely winner, and the other forms of it that may be faster."""
    space = now.space
    if not now.on_engines:
        yield from [*now.plain, *map(space.root, space.halves)]
    elif not space.halves or not now.goal.objective.seeks_speed:
        yield from now.wide
    for root in map(space.root, space.halves[:1]):
        if now.workers > 1 or now.chance(root) >= LONG_SHOT:  # a spare worker need not wait for the emulation
            yield root
        forms = [] if space.candidate(plain := Configuration(root.base)).missing_guards else [plain]
        forms += [replace(root, rewrites=False)] * space.fuses_without_need(root)
        if any(map(now.is_open, forms)) and (not now.on_engines or now.chance(root) >= LONG_SHOT):
            yield from forms
        if now.workers > 1 and may_lose_fusions(space, now.plan_of(root)):
            yield from now.wide[-1:]  # it is built sooner than the first, and is needed to judge its speed
    yield from now.plain if now.wants_baselines else ()


def _fallback(now: Situation) -> Proposals:
    """So that there is an engine to write at any time limit. What cannot be built is tried in a simpler form."""
    has_failed = now.failures or any(config.is_split_tf32 for config in now.results)
    if (has_failed or (now.has_time_limit and now.under_way)) and not now.has_passed:
        yield from now.wide[:1]
    for config in now.failures:
        if config == now.space.root(config.base) and now.results[config].failure:
            yield replace(config, rewrites=False)


def _measuring(now: Situation) -> Proposals:
    """Ask the engine where its error arises: at the first failure, and at each that contradicts the answer."""
    count = sum(config.taps for config in now.asked)
    if not now.on_engines or count >= _MOST_MEASUREMENTS or now.awaits_measurement:
        return
    if count:
        failed = list(filter(now.forecast.builds_on_measurement, now.surprises))[-1:]
    else:
        roots = filter(now.is_under_way, map(now.space.root, now.space.halves[:1]))
        failed = now.wrong[:1] or [root for root in roots if now.chance(root) < LONG_SHOT]
    yield from (replace(config, taps=True) for config in failed if now.might_win(config) and now.space.can_be_tapped)


def _unfused(now: Situation) -> Proposals:
    for config, trial in now.results.items():
        if config.taps and trial.passes(now.cases) and replace(config, taps=False) in now.surprises:
            yield from filter(now.might_win, [unfused(now.space, config)])


def _faster(now: Situation) -> Proposals:
    """The best bet by the forecasts. bf16 has fewer digits, so it comes after all that fp16 has to offer."""

    def is_likely_enough(config: Configuration) -> bool:
        if not (now.winner and now.is_tuned(now.winner)):
            return True
        if not now.winner.plan.is_half:  # so much is left to gain that a hunch is enough
            return now.forecast.ratio(config) <= 1
        return now.chance(config) >= (A_FAIR_CHANCE if now.on_engines and not config.byte_type else LONG_SHOT)

    if now.winner and not now.goal.objective.seeks_speed:
        return
    halves = halves_worth_pins(now)
    for ladders in (open_rungs(now, half) for half in halves) if halves else [[]]:
        rungs = list(filter(is_likely_enough, ladders))
        yield from best_bet(now, [*rungs, *filter(is_likely_enough, split_tf32_rungs(now, rungs))], now.winner)


def _fastest_engine(now: Situation) -> Configuration | None:
    """The winner of a search for speed, once no build is under way."""
    is_settled = now.on_engines and now.goal.objective.seeks_speed and not now.under_way
    return now.config_of(now.winner) if now.winner and is_settled else None


def _safer(now: Situation) -> Proposals:
    """A winner that needed rounding pins and barely passes is likely to fail on other inputs."""
    winner, own, forecast = now.winner, _fastest_engine(now), now.forecast
    if not (winner and own and (own.depth or own.pins)) or own.byte_type or own.halved:
        return
    if winner.ratio(now.cases) > THIN_MARGIN and now.fruitless_rounds < _MOST_FOR_A_MARGIN:
        slowest = min(now.goal.cost(winner) * THIN_MARGIN_HANDICAP, now.goal.target_ms or math.inf)
        rungs = [one for one in rungs_beside(now, own) if forecast.cost(one) < slowest]
        yield from sorted((one for one in rungs if forecast.ratio(one) < THIN_MARGIN), key=forecast.ratio)


def _more_accurate(now: Situation) -> Proposals:
    """With the target met, the rung that should gain most within it."""
    winner, forecast, target = now.winner, now.forecast, now.goal.target_ms or math.inf
    if now.goal.objective.seeks_speed or now.under_way or not (winner and winner.plan.is_half):
        return
    if (ratio := winner.ratio(now.cases)) and sum(config.depth > 0 for config in now.results) < _MOST_FOR_ACCURACY:
        ladder = now.space.ladder(now.space.root(winner.plan.default))
        in_time = [config for config in ladder if now.is_open(config) and forecast.cost(config) <= target]
        yield from sorted((one for one in in_time if forecast.ratio(one) * ACCURACY_TIE < ratio), key=forecast.ratio)


def _rivals(now: Situation) -> Proposals:
    """The plain precisions that can still win, or that show whether an engine is as fast as it should be."""
    winner, cost, tf32 = now.winner, now.goal.cost, Configuration("tf32")
    is_refuted = any(config.is_split_tf32 for config in now.results) and now.forecast.chance(tf32) < LONG_SHOT
    wide = [config for config in now.wide if not (config == tf32 and is_refuted)]
    fastest = min((cost(trial) for trial in now.results.values() if trial.latency), default=0)
    if now.failures and not (winner and winner.plan.is_half and cost(winner) <= fastest * _NEAR_HALF_SPEED):
        yield from (config for config in wide if config == tf32)
    if winner is None or now.under_way:
        return
    for config in reversed(now.plain):
        # Where pins gave no winner, a builder may still keep in fp32 what emulation rounds.
        may_be_kept = not (config in now.wide or now.is_tuned(winner) or now.space.candidate(config).missing_guards)
        may_qualify = config in wide or may_be_kept
        if may_qualify and (cost(winner) < _LAUNCH_BOUND_MS or now.forecast.cost(config) <= cost(winner) * LATENCY_TIE):
            yield config
    if needs_a_wide_rival(now.space, now.config_of(winner), winner):
        yield from (config for config in now.wide if (config.base == "tf32") == winner.plan.uses_tf32)


def _halved(now: Situation) -> Proposals:
    """Where forecasts have failed, go by engines alone: between the best that passes and those that fail, halve."""
    best, wrong = now.best_passing, now.wrong
    is_wanted = now.goal.objective.seeks_speed or now.winner is None
    if not (best and wrong and is_wanted and now.might_win(wrong[0])) or now.awaits_measurement:
        return
    is_stuck = now.on_engines and len(wrong) > 1 and not best.plan.is_half
    closest = min(wrong, key=lambda one: now.results[one].ratio(now.cases))
    config = (
        now.config_of(best) if best.plan.is_half else replace(now.space.root(wrong[0].base), bridges=closest.bridges)
    )
    if config is None or config.byte_type or not (is_stuck or now.surprises):
        return
    allow_tf32 = best.plan.uses_tf32 and (best.plan.is_half or not now.is_tuned(best))
    failing = [trial.plan for trial in now.results.values() if not (trial.failure or trial.passes(now.cases))]
    for one in halvings(now.space, replace(config, allow_tf32=allow_tf32), best.plan):
        if now.is_open(one) and not any(is_within(now.plan_of(one), plan) for plan in failing):
            yield from best_bet(now, [one], best)


def _more_quantized(now: Situation) -> Proposals:
    """Halve between a quantized winner and a faster failure. Guessed work says little of what a float layer costs."""
    winner, own, cost = now.winner, _fastest_engine(now), now.goal.cost
    if not (winner and own and own.byte_type):
        return
    below = {depth: now.results.get(replace(own, depth=depth)) for depth in range(own.depth)}
    tried = {depth: trial for depth, trial in below.items() if trial and trial.latency}
    if tried and cost(tried[nearest := max(tried)]) * LATENCY_TIE < cost(winner):
        yield replace(own, depth=(nearest + own.depth) // 2)


def _last(now: Situation) -> Proposals:
    """With no winner in sight: what may show the way to one, and what explains why there is none."""
    if now.winner is None and not now.under_way:
        yield from [*now.plain, *map(now.space.root, now.space.halves)]
        if not now.wide and now.best_passing is None:
            yield from map(now.space.all_pinned, halves_worth_pins(now)[:1])

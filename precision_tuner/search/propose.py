"""What to build next, as a pure function of the analysis and the history."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS, Precision
from precision_tuner.rewrites.table import is_within
from precision_tuner.search.choice import Goal
from precision_tuner.search.cliffs import cliff, may_have_fallen_back
from precision_tuner.search.configuration import Configuration
from precision_tuner.search.forecast import Forecast
from precision_tuner.search.history import History
from precision_tuner.search.objectives import ACCURACY_TIE, LATENCY_TIE
from precision_tuner.search.odds import Odds, best_bet
from precision_tuner.search.remedies import halvings, measured_ladder
from precision_tuner.search.space import Space
from precision_tuner.trials.trial import Trial

LIKELY_TO_PASS = 0.7  # an emulated ratio below which no ranking is made until an engine fails
_WORTH_A_BUILD = 0.04  # the expected share of latency saved; it doubles after each round that saves nothing
_WORTH_A_WORKER = 0.005  # for one that would be idle
_LONG_SHOT = 0.3  # a candidate with less chance would pass by luck, and fail on other inputs
_FIRST_GUESSES = 2  # more would slow the first build, whose result makes later guesses better
_MOST_MEASUREMENTS = 3
_MOST_FOR_ACCURACY = 6
_NEAR_HALF_SPEED = 1.25  # TF32 is seldom closer to an engine without pins
_LAUNCH_BOUND_MS = 0.1  # so short a latency hardly depends on the precision


@dataclass(frozen=True)
class Rules:
    """All that decides a search besides the analysis."""

    goal: Goal
    cases: Collection[str]  # those that it may look at
    workers: int = 1
    on_engines: bool = True  # which are slow to build, are timed, and may differ from emulation
    baselines: bool = False  # whether each plain precision is tried even if it cannot win
    has_time_limit: bool = False


class Proposer:
    """For one moment of a search."""

    def __init__(self, space: Space, rules: Rules, history: History) -> None:
        self._space, self._rules, self._history = space, rules, history
        self._goal, self._cases = rules.goal, rules.cases
        self._plain = list(map(Configuration, space.precisions))
        self._wide = [config for config in self._plain if config.base not in HALF_PRECISIONS]

    def proposal(self) -> Configuration | None:
        """None if nothing is worth a build, at least until more results are in."""
        steps = self._first, self._fallback, self._measuring, self._promising, self._rivals, self._halved, self._last
        return next(filter(self._is_open, chain.from_iterable(step() for step in steps)), None)

    def _first(self) -> Iterator[Configuration]:
        """The likely winner, and the other forms of it that may be faster."""
        space, rules = self._space, self._rules
        if not rules.on_engines:
            yield from [*self._plain, *map(space.root, space.halves)]
        elif not space.halves or not self._goal.objective.seeks_speed:
            yield from self._wide
        for root in map(space.root, space.halves[:1]):
            if rules.workers > 1 or self._is_likely(root):  # a free worker need not wait for the emulation
                yield root
            forms = [] if space.candidate(plain := Configuration(root.base)).missing_guards else [plain]
            forms += [replace(root, rewrites=False)] * space.fuses_without_need(root)
            if any(map(self._is_open, forms)) and (not rules.on_engines or self._is_likely(root)):
                yield from forms
        yield from self._plain if rules.baselines else ()

    def _fallback(self) -> Iterator[Configuration]:
        """So that there is an engine to write at any time limit."""
        is_at_risk = self._failures or (self._rules.has_time_limit and self._history.under_way)
        if is_at_risk and not any(trial.qualifies(self._cases) for trial in self._history.trials.values()):
            yield from self._wide[:1]

    def _measuring(self) -> Iterator[Configuration]:
        """Ask the engine where its error arises: at the first failure, and at each that contradicts the answer."""
        tapped = [config for config in self._history.asked if config.taps]
        if not self._rules.on_engines or len(tapped) >= _MOST_MEASUREMENTS or any(map(self._is_under_way, tapped)):
            return
        failed = self._wrong
        if tapped:
            failed = [one for one in self._surprises if self._forecast.builds_on_measurement(one)][-1:]
        elif not failed:
            roots = map(self._space.root, self._space.halves[:1])
            failed = [root for root in roots if self._is_under_way(root) and not self._is_likely(root)]
        for config in failed[:1]:
            if self._might_win(config) and self._space.can_be_tapped:
                yield replace(config, taps=True)

    def _promising(self) -> Iterator[Configuration]:
        """The one whose forecast lets us expect the largest gain."""
        winner, forecast = self._winner, self._forecast
        if winner and not self._goal.objective.seeks_speed:
            yield from () if self._history.under_way else self._more_accurate(winner)
            return
        roots = self._roots()
        for half in self._halves:  # bf16 has fewer digits still, so it comes after all that fp16 has to offer
            rungs = (
                rung for root in roots if root.base == half and self._might_win(root) for rung in self._rungs(root)
            )
            configs = [config for config in rungs if self._is_open(config) and self._might_win(config)]
            options = {config: Odds(forecast.cost(config), forecast.chance(config)) for config in configs}
            least = _LONG_SHOT if winner and winner.plan.is_half else 0
            yield from self._best_of({config: odds for config, odds in options.items() if odds.chance >= least}, winner)

    def _rivals(self) -> Iterator[Configuration]:
        """The plain precisions that can still win, or that show whether an engine is as fast as it should be."""
        winner = self._winner
        fastest = min((self._goal.cost(trial) for trial in self.results.values() if trial.latency), default=0)
        if self._failures and not (winner and self._goal.cost(winner) <= fastest * _NEAR_HALF_SPEED):
            yield from (config for config in self._wide if config.base == "tf32")
        if winner is None or self._history.under_way:
            return
        is_launch_bound = self._goal.cost(winner) < _LAUNCH_BOUND_MS
        for config in reversed(self._plain):
            can_tie = is_launch_bound or self._forecast.cost(config) <= self._goal.cost(winner) * LATENCY_TIE
            if config in self._wide and can_tie:
                yield config
            elif not winner.plan.is_half and can_tie and not self._space.candidate(config).missing_guards:
                yield config  # a builder may keep in fp32 what emulation rounds
        if (own := self._config_of(winner)) and may_have_fallen_back(self._space, own, winner):
            yield from (config for config in self._wide if (config.base == "tf32") == winner.plan.uses_tf32)

    def _halved(self) -> Iterator[Configuration]:
        """Where forecasts have failed, go by engines alone: between the winner and those that fail, halve."""
        best, wrong = self._best_passing, self._wrong
        is_wanted = self._goal.objective.seeks_speed or self._winner is None
        if not (best and wrong and is_wanted and self._might_win(wrong[0])) or self._awaits_measurement:
            return
        is_stuck = self._rules.on_engines and len(wrong) > 1 and not best.plan.is_half
        config = self._config_of(best) if best.plan.is_half else self._space.root(wrong[0].base)
        if config is None or config.int8 or not (is_stuck or self._surprises):
            return
        failing = [trial.plan for trial in self.results.values() if not (trial.failure or trial.passes(self._cases))]
        for one in halvings(self._space, replace(config, allow_tf32=best.plan.uses_tf32), best.plan):
            if self._is_open(one) and not any(is_within(self._space.candidate(one).plan, plan) for plan in failing):
                yield from self._best_of({one: Odds(self._forecast.cost(one), self._forecast.chance(one))}, best)

    def _last(self) -> Iterator[Configuration]:
        """With no winner in sight: what may show the way to one, and what explains why there is none."""
        if self._winner is None and not self._history.under_way:
            yield from [*self._plain, *map(self._space.root, self._space.halves)]
            if not self._wide and not any(trial.qualifies() for trial in self.results.values()):
                yield from map(self._space.all_pinned, self._halves[:1])

    def not_worth_waiting_for(self, passing: Trial) -> set[Plan]:
        """The half-precision builds under way whose expected gain over an engine that passes is too small."""
        work, candidate = passing.candidate.work, self._space.candidate
        return {
            candidate(config).plan
            for config in filter(self._is_under_way, self._history.asked)
            if config.base == passing.plan.default and (config.depth or config.pins or config.taps) and not config.int8
            if self._forecast.chance(config) * (1 - candidate(config).work / work) < _WORTH_A_BUILD
        }

    @cached_property
    def results(self) -> dict[Configuration, Trial]:
        """Several configurations may share a plan, and so its trial."""
        trials, space = self._history.trials, self._space
        roots = [space.root(half) for half in space.halves if any(plan.default == half for plan in trials)]
        plans = {config: space.candidate(config).plan for config in [*self._history.asked, *self._plain, *roots]}
        return {config: trials[plan] for config, plan in plans.items() if plan in trials}

    @cached_property
    def cliffs(self) -> dict[Configuration, str]:
        """The engines that are much slower than their pins explain, each with the likely reason."""
        found = {config: cliff(config, self.results, self._goal, self._forecast) for config in self.results}
        return {config: reason for config, reason in found.items() if reason}

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self._space, self._goal, self._cases, self.results, self._history.trials.values())

    @cached_property
    def _finished(self) -> list[Trial]:
        return [trial for plan, trial in self._history.trials.items() if plan not in self._history.under_way]

    @cached_property
    def _winner(self) -> Trial | None:
        return self._goal.choose(self._finished, self._cases)

    @cached_property
    def _best_passing(self) -> Trial | None:
        """The winner, or else the fastest that only misses the target."""
        return self._winner or Goal(statistic=self._goal.statistic).choose(self._finished, self._cases)

    @cached_property
    def _failures(self) -> list[Configuration]:
        """The half-precision candidates that were meant to win, and did not build or pass."""
        return [
            config
            for config, trial in self.results.items()
            if config.base in HALF_PRECISIONS and not (config.taps or config.halved or config.int8)
            if trial.state != "stopped" and not trial.passes(self._cases) and not trial.candidate.missing_guards
        ]

    @cached_property
    def _wrong(self) -> list[Configuration]:
        """The failures that have their guards and were built, and so say something about where pins are needed."""
        return [config for config in self._failures if config.guarded and not self.results[config].failure]

    @cached_property
    def _surprises(self) -> list[Configuration]:
        return [config for config in self._wrong if self._forecast.was_surprised_by(config, self.results[config])]

    @cached_property
    def _awaits_measurement(self) -> bool:
        return any(config.taps and self._is_under_way(config) for config in self._history.asked)

    @cached_property
    def _halves(self) -> list[Precision]:
        """Those that are worth pins. Until an engine has ended, that is only the first."""
        if (winner := self._winner) and winner.plan.is_half and not self._rules.on_engines:
            return [winner.plan.default]  # guessed work is too rough to prefer one half precision to the other
        ended = [trial for trial in self._history.trials.values() if trial.plan.is_half and trial.state != "stopped"]
        unbuildable = {one.plan.default for one in ended} - {one.plan.default for one in ended if not one.failure}
        return [half for half in self._space.halves if half not in unbuildable][: None if ended else 1]

    def _roots(self) -> list[Configuration]:
        """The foot of each ladder: those of the space, and the nearest to each that went wrong."""
        roots = [root for root in self._space.roots() if root.base in self._halves]
        if roots and self._is_under_way(roots[0]) and roots[0] not in self.results:
            if self._forecast.ratio(roots[0]) <= LIKELY_TO_PASS:
                return [root for root in roots if root.int8 or root.bf16_for_range]
            if not self._failures and sum(config.depth > 0 for config in self._history.asked) >= _FIRST_GUESSES:
                return []
        for config, trial in self.results.items():
            root = replace(config, depth=0, pin_attention=True, pins=())
            if config in self.cliffs:
                roots.append(replace(root, pin_movement=False, bridges=False, halved=False))
            if config in self._surprises or (config in self._failures and config.guarded and trial.failure):
                roots += [replace(root, rewrites=False), replace(root, bridges=True)]
            if config in self._wrong and trial.candidate.pinned_products:
                roots.append(replace(root, allow_tf32=False))
        if (tf32 := self.results.get(Configuration("tf32"))) and not tf32.failure and not tf32.passes(self._cases):
            roots += [replace(root, allow_tf32=False) for root in roots if not root.int8]
        return [root for root in dict.fromkeys(roots) if root.base in self._halves]

    def _rungs(self, root: Configuration) -> list[Configuration]:
        """A root that is untried and likely to pass needs no ranking, and a measurement replaces the emulated one."""
        measurement = self._forecast.measurement
        is_measured = measurement and measurement.base.base == root.base and not root.int8
        rungs = measured_ladder(root, measurement) if measurement and is_measured else []
        if self._is_open(root) and self._forecast.ratio(root) <= LIKELY_TO_PASS:
            return [root, *rungs]
        is_refuted = self._surprises and (self._awaits_measurement or root in self._surprises)
        if is_measured or (is_refuted and self._rules.on_engines):
            return rungs
        return self._space.ladder(root)

    def _best_of(self, options: dict[Configuration, Odds], to_beat: Trial | None) -> Iterator[Configuration]:
        if not options:
            return
        bets = [config for config in self._history.asked if self._is_under_way(config) and not config.taps]
        under_way = [Odds(self._forecast.cost(config), self._chance(config)) for config in bets]
        highest = max(odds.cost for odds in [*options.values(), *under_way])
        fallback = self._goal.cost(to_beat) if to_beat else 10 * highest
        is_cheap = bool(under_way) or not self._rules.on_engines
        worth = min(0.5, (_WORTH_A_WORKER if is_cheap else _WORTH_A_BUILD) * 2**self._fruitless_rounds)
        yield from filter(None, [best_bet(options, under_way, fallback, worth)])

    @cached_property
    def _fruitless_rounds(self) -> int:
        """Since the winner. As long as no half precision passes, only blind tries count."""
        asked, winner = self._history.asked, self._best_passing
        later = asked[asked.index(own) + 1 :] if winner and (own := self._config_of(winner)) in asked else []
        counts_all = winner and winner.plan.is_half
        tries = [one for one in later if one in self.results and one.guarded and (counts_all or one.halved)]
        return len(tries) // self._rules.workers

    def _chance(self, config: Configuration) -> float:
        if config in self.results:
            return self.results[config].qualifies(self._cases)
        return self._forecast.chance(config) if config.guarded else config in self._wide

    def _more_accurate(self, winner: Trial) -> list[Configuration]:
        """With the target met, the rung that should gain most within it."""
        if not winner.plan.is_half or winner.ratio(self._cases) == 0:
            return []
        forecast, target = self._forecast, self._goal.target_ms or math.inf
        ladder = self._space.ladder(self._space.root(winner.plan.default))
        in_time = [config for config in ladder if self._is_open(config) and forecast.cost(config) <= target]
        configs = [config for config in in_time if forecast.ratio(config) * ACCURACY_TIE < winner.ratio(self._cases)]
        tried = sum(config.depth > 0 for config in self.results)
        return sorted(configs, key=forecast.ratio)[: tried < _MOST_FOR_ACCURACY]

    def _might_win(self, config: Configuration) -> bool:
        if self._rules.on_engines and not any(trial.latency for trial in self._history.trials.values()):
            return True  # guessed work cannot be compared with milliseconds
        cost, target = self._forecast.cost(config), self._goal.target_ms
        in_time = target is None or cost <= target * LATENCY_TIE
        return in_time and (self._winner is None or cost * LATENCY_TIE < self._goal.cost(self._winner))

    def _is_likely(self, config: Configuration) -> bool:
        return self._chance(config) >= _LONG_SHOT

    def _config_of(self, trial: Trial) -> Configuration | None:
        """None for a policy that the search started from."""
        return next((config for config, other in self.results.items() if other is trial), None)

    def _is_under_way(self, config: Configuration) -> bool:
        return self._space.candidate(config).plan in self._history.under_way

    def _is_open(self, config: Configuration) -> bool:
        plan, history = self._space.candidate(config).plan, self._history
        if plan in history.trials or plan in history.under_way or config in history.asked:
            return False
        is_asked_for = not self._rules.on_engines or (self._rules.baselines and config in self._plain)
        return is_asked_for or not any(self._goal.outdoes(trial, plan) for trial in history.trials.values())

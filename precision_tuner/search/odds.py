"""Which further build would most lower the expected latency of the fastest engine that passes."""

from collections.abc import Iterable, Iterator

from precision_tuner.search.configuration import Configuration
from precision_tuner.search.situation import Situation
from precision_tuner.trials.trial import Trial

LONG_SHOT = 0.3  # a candidate with less chance is not worth the first build
A_FAIR_CHANCE = 0.5  # one with less would replace a winner only by luck, and fail on other inputs
WORTH_A_BUILD = 0.04  # the expected share of latency saved; it doubles after each round that saves nothing
_WORTH_A_WORKER = 0.005  # that would be idle, or that only emulates
_COST_OF_NO_WINNER = 1.5  # beside the slowest option. A failure only costs another build.


def best_bet(now: Situation, options: list[Configuration], to_beat: Trial | None) -> Iterator[Configuration]:
    """One of the options, if it is worth its build beside those under way."""
    if not options:
        return
    under_way = [config for config in now.asked if now.is_under_way(config) and not config.taps]
    odds = {config: (now.forecast.cost(config), now.chance(config)) for config in [*options, *under_way]}
    no_winner = _COST_OF_NO_WINNER * max(cost for cost, _ in odds.values())
    fallback = now.goal.cost(to_beat) if to_beat else no_winner

    def expected(builds: Iterable[Configuration]) -> float:
        latency = fallback
        for cost, chance in sorted(map(odds.__getitem__, builds), reverse=True):
            latency += chance * min(0, cost - latency)
        return latency

    worth = (WORTH_A_BUILD if now.on_engines and not under_way else _WORTH_A_WORKER) * 2**now.fruitless_rounds
    best = min(options, key=lambda config: expected([*under_way, config]))
    if expected([*under_way, best]) <= expected(under_way) * (1 - min(0.5, worth)):
        yield best

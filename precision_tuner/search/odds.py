"""Which further build would most lower the expected latency of the fastest engine that passes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

Option = TypeVar("Option")


class Odds(NamedTuple):
    cost: float
    chance: float  # of passing


def best_bet(options: Mapping[Option, Odds], under_way: list[Odds], fallback: float, worth: float) -> Option | None:
    """None unless it is expected to save the share `worth`. `fallback` is the cost if nothing passes."""
    expected = {option: _expected([*under_way, odds], fallback) for option, odds in options.items()}
    best = min(expected, key=expected.__getitem__, default=None)
    return best if best is not None and expected[best] <= _expected(under_way, fallback) * (1 - worth) else None


def _expected(builds: Iterable[Odds], fallback: float) -> float:
    latency = fallback
    for cost, chance in sorted(builds, reverse=True):
        latency += chance * min(0, cost - latency)
    return latency

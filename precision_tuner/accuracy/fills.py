"""Huge values, such as a mask's -1e9, which would drown every other value's error."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.sums import Sums
from precision_tuner.graph.masks import LEAST_FILL
from precision_tuner.graph.model import Array

_GAP = 20
_MOST_LEVELS = 8
_LEVEL_WIDTH = 1.05
_HUGELY_NEGATIVE = -9000.0
_SAME_FILL = 0.01  # a fill may have a score added to it
_FILLS_VARY_BY = 0.4  # at most, relative to their mean, where some positions hold two of them added


class _Axis(NamedTuple):
    rank: int
    axis: int
    size: int


def outsized(reference: Array) -> Array:
    """Where a few large values dwarf all the rest. This excuses nothing: the rest is judged once more without them."""
    magnitudes = np.abs(reference)
    small = magnitudes < LEAST_FILL
    large = np.unique(magnitudes[~small & np.isfinite(reference)])
    below = np.concatenate([[magnitudes[small].max() if small.any() else np.inf], large])[:-1]
    for least in large[large / _GAP > below]:
        if len(np.unique(np.round(np.log(large[large >= least]) / np.log(_LEVEL_WIDTH)))) <= _MOST_LEVELS:
            return (magnitudes >= least) & np.isfinite(reference)
    return np.zeros(reference.shape, bool)


@dataclass
class OutsizedColumns:
    """Columns that are mostly outsized, and vary too much to hold fills. Such a column only passes through zero."""

    seen: Counter[_Axis] = field(default_factory=Counter)  # values in each column
    sizes: dict[_Axis, Sums] = field(default_factory=dict)  # of the outsized ones

    def add(self, reference: Array, large: Array) -> None:
        sizes = np.abs(np.where(large, reference, 0), dtype=np.float64) if large.any() else None
        for key in _axes(reference.shape):
            self.seen[key] += reference.size // key.size
            if sizes is not None:
                sums = Sums.over(sizes, large, tuple(set(range(key.rank)) - {key.axis}))
                self.sizes[key] = self.sizes[key] + sums if key in self.sizes else sums

    def within(self, shape: tuple[int, ...]) -> Array:
        found = np.zeros(shape, bool)
        for key in self.sizes.keys() & _axes(shape):
            sums = self.sizes[key]
            varies = sums.centred > sums.count * np.square(_FILLS_VARY_BY * sums.mean)
            found |= varies & (2 * sums.count > self.seen[key])
        return found


def _axes(shape: tuple[int, ...]) -> list[_Axis]:
    return [_Axis(len(shape), axis, size) for axis, size in enumerate(shape) if size > 1]


def masked_positions(reference: Array, fills: Iterable[float]) -> Array:
    """Where it holds one of the `fills` that the graph's masks put there, or two of them added."""
    found = np.zeros(reference.shape, bool)
    with np.errstate(over="ignore"):
        for fill in fills:
            for value in np.array([fill, 2 * fill]).astype(reference.dtype):
                found |= np.isclose(reference, value, rtol=_SAME_FILL, atol=0)
    return found


def check_fills(name: str, reference: Array, actual: Array, masked: Array, large: Array, tolerance: float) -> Check:
    """A mask's fill need only stay far below every real value. Any other `large` value is real, and must be kept."""
    lowest = float(reference.min(where=~masked & np.isfinite(reference), initial=0))
    expected, got = (side[masked | large].astype(np.float64) for side in (reference, actual))
    with np.errstate(invalid="ignore"):
        kept = np.isfinite(expected) & (np.abs(got - expected) <= tolerance * np.abs(expected))
    kept |= masked[masked | large] & (got <= min(_HUGELY_NEGATIVE, 2 * lowest))
    wrong = int(np.count_nonzero(~kept))
    return Check.absolute(name, "fills", wrong, f"{wrong} fills or other huge values have changed")

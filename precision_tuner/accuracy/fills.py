"""Huge values, such as a mask's -1e9, which would drown every other value's error."""

from collections.abc import Iterable

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.graph.masks import LEAST_FILL
from precision_tuner.graph.model import Array

_GAP = 20
_MOST_LEVELS = 8
_LEVEL_WIDTH = 1.05
_HUGELY_NEGATIVE = -9000.0
_SAME_FILL = 0.01  # a fill may have a score added to it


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

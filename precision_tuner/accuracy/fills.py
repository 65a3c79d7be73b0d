"""Mask fill values, such as -1e9, which would drown every other value's error."""

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.graph.model import Array

_LEAST_FILL = 900  # just inside the smallest fill in use, 1000
_GAP = 20
_MOST_LEVELS = 8
_LEVEL_WIDTH = 1.05
_ANY_FILL_WILL_DO = -1e8
_HUGELY_NEGATIVE = -9000.0


def mask_fills(reference: Array) -> Array:
    """Where the reference holds -inf, or one of a few large values that dwarf all the rest."""
    fills = reference == -np.inf
    magnitudes = np.abs(reference)
    small = magnitudes < _LEAST_FILL
    large = np.unique(magnitudes[~small & np.isfinite(reference)])
    below = np.concatenate([[magnitudes[small].max() if small.any() else np.inf], large])[:-1]
    for least in large[large > _GAP * below]:
        if len(_level_counts(large[large >= least])) <= _MOST_LEVELS:
            return fills | ((magnitudes >= least) & np.isfinite(reference))
    return fills


def check_fills(name: str, reference: Array, actual: Array, tolerance: float) -> Check:
    """An enormous negative fill need only stay hugely negative. Any other might be a real value, and must be kept."""
    infinite = reference == -np.inf
    enormous = (reference <= _ANY_FILL_WILL_DO) & ~infinite
    counts = _level_counts(-reference[enormous])
    relaxed = infinite | enormous if len(counts) == 1 or (counts > 1).all() else infinite
    with np.errstate(invalid="ignore"):
        kept = np.where(
            relaxed, actual <= _HUGELY_NEGATIVE, np.abs(actual - reference) <= tolerance * np.abs(reference)
        )
    wrong = int(np.count_nonzero(~kept))
    return Check.absolute(name, "fills", wrong, f"{wrong} masked values lost their fill")


def _level_counts(magnitudes: Array) -> Array:
    """How many values lie at each of the roughly distinct sizes."""
    return np.unique(np.round(np.log(magnitudes) / np.log(_LEVEL_WIDTH)), return_counts=True)[1]

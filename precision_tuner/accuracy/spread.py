"""How much an output varies over all samples: the yardstick for its error.

Every spread here is a variance, so that it compares directly with a squared error.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from precision_tuner.accuracy.sums import Groups, Lines, Sums
from precision_tuner.graph.model import Array
from precision_tuner.graph.outputs import OutputTraits

FP32_NOISE = 4 * 2.0**-23  # by which two fp32 computations of one value may differ, relative to it
QUIET = 0.1**2  # a part that varies less than a tenth as much as is typical is held to that tenth
_MOST_UNITS = 1024  # a longer axis counts time, pixels or tokens, unless the graph shows otherwise
_MOST_RESULTS = 16  # so few columns are results of their own, not a layer's channels
_ALIVE = 0.15  # the squared mean over the mean square. A ReLU that is on half of the time has 0.32.


@dataclass(frozen=True)
class Columns:
    """For each index of one axis."""

    centre: Array
    spread: Array  # for an average over the columns
    generous: Array  # for the worst of them, whose spread is the likeliest to be small by chance
    least: Array  # below which a column is just a quiet one among others of its unit


@dataclass(frozen=True)
class Spread:
    centre: float
    typical: float  # of one value, in the median sample
    row_axis: int
    within: dict[Lines, float]  # about each line's own mean
    columns: dict[int, Columns]  # for the axes that have one size in every sample

    @classmethod
    def of(cls, samples: Iterable[tuple[Array, Array]], row_axis: int, traits: OutputTraits) -> "Spread":
        """Each sample is its float64 values, zero where they do not count, and where they do. All have one rank."""
        slices, lines = [], defaultdict(list)
        for values, counted in samples:
            groups = Groups.of(values, counted, row_axis)
            slices.append(groups.slices)
            for one in _lines(values.shape, row_axis, traits):
                sums = groups.rows if one == Lines(row_axis) else one.sums(values, counted)
                lines[one].append((sums.centred.sum(), sums.free))
        wholes = [axes[0].along(None) for axes in slices]
        whole = reduce(add, wholes)
        centre, size = whole.mean.item(), (whole.squares / np.maximum(whole.count, 1)).item()
        own = _median([(sums.about(centre).item(), sums.count.item()) for sums in wholes])
        typical = float(_settled(own, whole.count - 1, whole.mean, size).item())
        within = {
            one: _settled(_median(own), np.array([sum(free for _, free in own)]), whole.mean, typical, typical).item()
            for one, own in lines.items()
        }
        columns = {
            axis: _columns(reduce(add, sums), typical, traits, is_last=axis == len(slices[0]) - 1)
            for axis, sums in enumerate(zip(*slices, strict=True))
            if len({one.count.size for one in sums}) == 1 and sums[0].count.size > 1
        }
        return cls(centre, typical, row_axis, within, columns)

    def along(self, axis: int, size: int) -> Columns:
        known = self.columns.get(axis)
        fits = known is not None and known.centre.size == size
        return known if known and fits else Columns(*map(np.array, (self.centre, self.typical, self.typical, 0)))


def row_axis_of(shapes: Iterable[tuple[int, ...]]) -> int:
    """The last axis, passing over any that always has a size of 1."""
    largest = np.max(list(shapes), axis=0)
    return int(max(np.flatnonzero(largest > 1), default=0))


def _lines(shape: tuple[int, ...], row_axis: int, traits: OutputTraits) -> Iterator[Lines]:
    """Not across the batch, whose items may be all but the same."""
    yield Lines(row_axis)
    yield from (Lines(axis) for axis, size in enumerate(shape) if size > 1 and axis not in (0, row_axis))
    yield from (Lines(*part) for part in traits.parts)


def _median(shares: Sequence[tuple[float, float]]) -> float:
    """Of sums over their counts, so that one loud sample hides no fault in the others.

    The squares of very few values are mostly small, so for those a higher quantile stands in.
    """
    sums, counts = np.array([share for share in shares if all(share)] or [(0, 1)]).T
    return float(np.quantile(sums / counts, 0.5 + 0.4 / np.median(counts)))


def _settled(
    measured: Array | float, free: Array, mean: Array, most: float, flat: float | None = None, draws: Array | int = 1
) -> Array:
    """A spread from few (`free`) values may be small by chance, more so among many `draws`, so it moves toward `most`.

    What does not vary beyond fp32's own noise gets the spread `flat`, by default its size.
    """
    luck = (4.0 * draws) ** (2 / np.maximum(free, 1))
    lucky: Array = np.minimum(measured * luck, most)
    raised = np.maximum(measured, lucky)
    constant = np.where(mean != 0, np.square(mean), most) if flat is None else flat
    return np.where(free < 1, most, np.where(measured > np.square(FP32_NOISE * mean), raised, constant))


def _columns(sums: Sums, typical: float, traits: OutputTraits, *, is_last: bool) -> Columns:
    """Each may have a unit of its own. Among those known to share one, a small column is just a quiet one."""
    free, width = sums.count - 1, sums.count.size
    spread, generous = (
        _settled(sums.centred / np.maximum(free, 1), free, sums.mean, typical, draws=draws)
        for draws in (np.where(free > 1, 1, width), width)
    )
    is_long = width > _MOST_UNITS and not (is_last and traits.ends_in_features)
    least = np.full(width, QUIET * typical if traits.has_one_unit or is_long else 0.0)
    if width <= _MOST_RESULTS:  # a column that is often above zero is not dead
        least[np.square(sums.total) > np.maximum(2, _ALIVE * sums.count) * sums.squares] = 0
    if traits.holds_scores and (scores := (sums.total >= sums.squares) & (sums.total > 0)).any():
        least[scores] = np.maximum(least[scores], QUIET * spread[scores].mean())
    return Columns(sums.mean, np.maximum(spread, least), generous, least)

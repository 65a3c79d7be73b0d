"""Sort a float output's values into masked, padded, outsized and ordinary ones, and judge each kind."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from precision_tuner.accuracy.checks import Check, worst_of_each_rule
from precision_tuner.accuracy.fills import OutsizedColumns, check_fills, masked_positions, outsized
from precision_tuner.accuracy.floats import Comparison, check_finite, counted_values
from precision_tuner.accuracy.spread import Spread, row_axis_of
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.model import Array
from precision_tuner.graph.outputs import OutputTraits


@dataclass(frozen=True)
class Calibration:
    """What all samples together say about one output."""

    spreads: Mapping[tuple[int, bool], Spread] = field(default_factory=dict)  # by rank, and whether without outsized
    outsized_columns: OutsizedColumns = field(default_factory=OutsizedColumns)


@dataclass(frozen=True)
class FloatOutput:
    """The reference on one case. Every array here has its shape, with at least one axis."""

    name: str
    values: Array
    used: Array  # false at padding
    traits: OutputTraits
    calibration: Calibration  # without a spread, this case is its own yardstick

    @cached_property
    def masked(self) -> Array:
        return masked_positions(self.values, self.traits.fills)

    @cached_property
    def real(self) -> Array:
        return np.isfinite(self.values) & ~self.masked

    @cached_property
    def large(self) -> Array:
        return outsized(np.where(self.masked, 0, self.values) if self.traits.fills else self.values)

    @property
    def passes(self) -> list[bool]:
        """Whether each pass over the values leaves the outsized ones out."""
        return [False, True] if self.large.any() else [False]

    def among(self, positions: Array, without_large: bool) -> Array:
        if not without_large:
            return self.real & positions
        return self.real & positions & ~self.large & ~self.calibration.outsized_columns.within(self.values.shape)

    def check_finite(self, actual: Array) -> Check:
        return check_finite(self.name, self.values, actual, self.masked)

    def check_fills(self, actual: Array, limits: Limits, *, every_large: bool) -> list[Check]:
        """A large value that occurs once may be a column's smallest, so by default it is left to the other rules."""
        large = self.large
        if large.any() and not every_large:
            values, counts = np.unique(self.values[large], return_counts=True)
            large = np.isin(self.values, values[counts > 1])
        if not (self.masked.any() or large.any()):
            return []
        return [check_fills(self.name, self.values, actual, self.masked, large, limits.tensor_error)]

    def check_closely(self, actual: Array, limits: Limits) -> list[Check]:
        parts = self._comparisons(actual, self.used)
        order = [parts[0].order(limits)] if self.traits.is_scores else []
        return worst_of_each_rule([*(check for part in parts for check in part.checks(limits)), *order])

    def check_loosely(self, actual: Array, positions: Array, limits: Limits | None) -> list[Check]:
        """Without `limits`, only the sizes of the rows count."""
        parts = self._comparisons(actual, positions) if positions.any() else []
        errors = [part.gross_error(limits) for part in parts] if limits else []
        return worst_of_each_rule([*(part.row_sizes() for part in parts), *errors])

    def _comparisons(self, actual: Array, positions: Array) -> list[Comparison]:
        def comparison(without_large: bool) -> Comparison:
            spread = self.calibration.spreads.get((self.values.ndim, without_large))
            spread = spread or _spread([self], [self.values.shape], without_large, self.traits)
            return Comparison(self.name, self.values, actual, self.among(positions, without_large), spread)

        return list(map(comparison, self.passes))


def calibrate(samples: Callable[[], Iterable[FloatOutput]], traits: OutputTraits) -> Calibration:
    """`samples` reads one output on each sample in turn, since they may not all fit in memory."""
    shapes: dict[int, set[tuple[int, ...]]] = {}
    wanted: set[tuple[int, bool]] = set()
    columns = OutsizedColumns()
    for output in samples():
        columns.add(output.values, output.large)
        shapes.setdefault(output.values.ndim, set()).add(output.values.shape)
        wanted.update((output.values.ndim, without_large) for without_large in output.passes)

    def of_rank(rank: int) -> Iterator[FloatOutput]:
        return (replace(one, calibration=Calibration({}, columns)) for one in samples() if one.values.ndim == rank)

    spreads = {(rank, without): _spread(of_rank(rank), shapes[rank], without, traits) for rank, without in wanted}
    return Calibration(spreads, columns)


def _spread(
    outputs: Iterable[FloatOutput], shapes: Iterable[tuple[int, ...]], without_large: bool, traits: OutputTraits
) -> Spread:
    counted = ((output.values, output.among(output.used, without_large)) for output in outputs)
    return Spread.of(((counted_values(*pair), pair[1]) for pair in counted), row_axis_of(shapes), traits)

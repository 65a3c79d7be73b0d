"""The gate's rules for a float output."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.spread import FP32_NOISE, QUIET, Spread
from precision_tuner.accuracy.sums import Groups, Lines, Sums
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.model import Array

LIMIT_OF_RULE = {
    "tensor": "tensor_error", "detail": "tensor_error", "row": "row_error", "slice": "row_error", "order": "row_error",
}  # fmt: skip
_DETAIL_FACTOR = 4  # a healthy model's error is up to this much larger once offsets and units are taken out
_GROSS_ERROR = 0.25
_GROSS_SIZE = 30
_FEWEST_FOR_A_SIZE = 8
_SATURATED = 0.99


def check_finite(name: str, reference: Array, actual: Array, masked: Array) -> Check:
    """Where a mask put -inf, a finite fill will do."""
    same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
    wrong = int(np.count_nonzero(~same & (~np.isfinite(actual) | (~np.isfinite(reference) & ~masked))))
    return Check.absolute(name, "finite", wrong, f"{wrong} values differ from the reference by being NaN or infinite")


def counted_values(values: Array, counted: Array) -> Array:
    return np.where(counted, values, 0).astype(np.float64)


@dataclass(frozen=True)
class Comparison:
    """The `counted` values of one output on one case. All three arrays have one shape, with at least one axis."""

    name: str
    reference: Array
    actual: Array
    counted: Array
    spread: Spread

    def checks(self, limits: Limits) -> list[Check]:
        expected, errors, spread = self._expected, self._errors, self.spread
        count = int(expected.whole.count.item())
        tensor = _relative(errors.whole.squares, _yardstick(expected.whole, spread.centre, spread.typical))
        row = _worst_group(errors.rows, expected.rows, spread.centre, spread.typical, spread.within[self._rows])
        slices = []
        for axis, (error, sums) in enumerate(zip(errors.slices, expected.slices, strict=True)):
            columns = spread.along(axis, sums.count.size)
            generous = np.maximum(columns.generous, columns.least * np.clip(sums.count, 1, 1 / QUIET))
            slices.append(_worst_group(error, sums, columns.centre, generous, generous))
        detail = max(self._in_own_units(), *map(self._without_offsets, spread.within))
        return [
            Check(self.name, "tensor", tensor.item(), limits.tensor_error, values=count),
            Check(self.name, "detail", detail, round(_DETAIL_FACTOR * limits.tensor_error, 12), values=count),
            Check(self.name, "row", row, limits.row_error),
            Check(self.name, "slice", max(slices), limits.row_error),
        ]

    def gross_error(self, limits: Limits) -> Check:
        """Beyond anything that rounding explains."""
        limit = max(_GROSS_ERROR, limits.row_error, _DETAIL_FACTOR * limits.tensor_error)
        return Check(self.name, "gross", self._in_own_units(), limit)

    def row_sizes(self) -> Check:
        """For values that fp32 itself does not settle: an overflow still shows, as a row that is gone or huge."""
        rows, axis = self._expected.rows, self.spread.row_axis
        got = np.square(counted_values(self.actual, self.counted)).sum(axis=axis, keepdims=True)
        usual = rows.count * self.spread.typical
        is_gone = (rows.squares > QUIET * usual) & (got * _GROSS_SIZE**2 < rows.squares)
        is_huge = got > _GROSS_SIZE**2 * np.maximum(rows.squares, usual)
        wrong = int(np.count_nonzero(is_huge | (is_gone & (rows.count >= _FEWEST_FOR_A_SIZE))))
        return Check.absolute(self.name, "size", wrong, f"{wrong} rows are far smaller or larger than in fp32")

    def order(self, limits: Limits) -> Check:
        """Scores near 1 are told apart by what they lack of it. This counts the loss where they were rounded last."""
        expected, got = (side[self.counted].astype(np.float64) for side in (self.reference, self.actual))
        near = (expected > _SATURATED) & (1 - expected > 2 * self._noise)
        expected, got = expected[near], np.clip(got[near], 0, 2)
        losses = np.abs(got - expected) / np.maximum(1 - expected, self._noise / limits.row_error)
        errors = np.where(got == got.astype(np.float16), losses, 0)
        error = float(np.sqrt(np.square(errors).sum() / max(1, errors.size)))
        finding = f"scores above {_SATURATED} lose their order: their distance from 1 is off by {error:.0%}"
        return Check(self.name, "order", error, limits.row_error, finding, values=errors.size)

    @property
    def _noise(self) -> float:
        return max(FP32_NOISE, float(np.finfo(self.reference.dtype).eps))

    @property
    def _rows(self) -> Lines:
        return Lines(self.spread.row_axis)

    @cached_property
    def _values(self) -> Array:
        return counted_values(self.reference, self.counted)

    @cached_property
    def _differences(self) -> Array:
        """The reference is itself only as exact as its type."""
        difference = counted_values(self.actual, self.counted) - self._values
        difference[np.abs(difference) <= self._noise * np.abs(self._values)] = 0
        return difference

    @cached_property
    def _expected(self) -> Groups:
        return Groups.of(self._values, self.counted, self.spread.row_axis)

    @cached_property
    def _errors(self) -> Groups:
        return Groups.of(self._differences, self.counted, self.spread.row_axis)

    def _in_own_units(self) -> float:
        """The RMS error with each column measured against its own spread, for the worst choice of axis."""
        by_axis = []
        for axis, (error, sums) in enumerate(zip(self._errors.slices, self._expected.slices, strict=True)):
            columns = self.spread.along(axis, sums.count.size)
            errors = _relative(error.squares, np.maximum(sums.about(columns.centre), sums.count * columns.spread))
            squares = sums.count * np.square(np.minimum(errors, 1e100))
            by_axis.append(np.sqrt(squares.sum() / max(1, sums.count.sum())))
        return float(max(by_axis))

    def _without_offsets(self, lines: Lines) -> float:
        """The RMS error with each line's mean removed."""
        if lines == self._rows:
            expected, errors = self._expected.rows, self._errors.rows
        else:
            expected, errors = (lines.sums(side, self.counted) for side in (self._values, self._differences))
        usual = expected.free * self.spread.within[lines]
        return float(_relative(errors.centred.sum(), np.maximum(expected.centred.sum(), usual)))


def _relative(error_squares: Array, squares: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.where(error_squares > 0, error_squares / squares, 0))


def _least_squares(count: Array, spread: Array | float) -> Array:
    """A group that happens to be near zero still counts as one typical value, and a large one as a quiet group."""
    return spread * np.maximum(1, QUIET * count)


def _yardstick(expected: Sums, centre: Array | float, spread: Array | float) -> Array:
    return np.maximum(expected.about(centre), _least_squares(expected.count, spread))


def _worst_group(
    errors: Sums, expected: Sums, centre: Array | float, spread: Array | float, within: Array | float
) -> float:
    """The largest relative error, as it is or with the group's own mean removed."""
    plain = _relative(errors.squares, _yardstick(expected, centre, spread))
    centred = _relative(errors.centred, np.maximum(expected.centred, _least_squares(expected.count, within)))
    return float(np.max([plain, centred]))

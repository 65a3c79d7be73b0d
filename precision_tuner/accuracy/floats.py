"""The gate's rules for a float output."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.fills import check_fills, mask_fills
from precision_tuner.graph.model import Array
from precision_tuner.limits import Limits

_LEAST_RMS = 1e-4
_LEAST_GROUP = 16
_SAME_VALUE = 1e-5  # fp32 results may depend a little on the position in a batch


def check_finite(name: str, reference: Array, actual: Array) -> Check:
    same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
    masked = reference == -np.inf
    wrong = int(np.count_nonzero(~same & (~np.isfinite(actual) | (~np.isfinite(reference) & ~masked))))
    return Check.absolute(name, "finite", wrong, f"{wrong} values differ from the reference by being NaN or infinite")


def check_floats(
    name: str, reference: Array, actual: Array, limits: Limits, used: Array | None, periods: Collection[int]
) -> list[Check]:
    """`used` broadcasts to the output and is false at padding. `periods` are the lengths at which the input repeats."""
    checks = [check_finite(name, reference, actual)]
    if checks[0].error:
        return checks

    reference, actual = np.atleast_1d(reference.astype(np.float64), actual.astype(np.float64))
    compared = np.isfinite(reference)
    if (fills := mask_fills(reference)).any():
        checks.append(check_fills(name, reference[fills], actual[fills], limits.tensor_error))
        compared &= ~fills
    if used is not None:
        compared &= used
    expected = np.where(compared, reference, 0)
    difference = np.where(compared, actual, 0) - expected

    # Five sums describe a group of values, and a slice's sums are the sums of its rows'.
    axes = tuple(range(reference.ndim - 1))
    rows, columns = [], []
    for terms in _terms(compared, expected, difference):
        rows.append(terms.sum(axis=-1))
        columns.append(terms.sum(axis=axes))
    slices = [[sums.sum(axis=tuple(other for other in axes if other != axis)) for sums in rows] for axis in axes]
    count, _, squares, _, error_squares = (sums.sum() for sums in rows)
    checks.append(
        Check(name, "tensor", float(_relative(error_squares, squares, np.maximum(count, 1))), limits.tensor_error)
    )
    # Copies of a few values are no larger a group than those few.
    copies = [_copies(expected, axis, periods) for axis in range(reference.ndim)]
    slice_groups = [(sums, math.prod(copies) / own) for sums, own in zip([*slices, columns], copies, strict=True)]
    for rule, groups in (("row", [(rows, copies[-1])]), ("slice", slice_groups)):
        errors = [error for sums, times in groups if (error := _worst_group(sums, _LEAST_GROUP * times)) is not None]
        if errors:
            checks.append(Check(name, rule, float(np.max(errors)), limits.row_error))
    return checks


def _terms(compared: Array, expected: Array, difference: Array) -> Iterator[Array]:
    yield compared
    for values in (expected, difference):
        yield values
        yield np.square(values)


def _copies(reference: Array, axis: int, periods: Collection[int]) -> float:
    size = reference.shape[axis]
    for period in sorted(periods):
        if period < size:
            repeated = reference.take(np.arange(size) % period, axis)
            if np.abs(reference - repeated).max() <= _SAME_VALUE * np.abs(reference).max():
                return size / period
    return 1.0


def _relative(error_squares: Array, squares: Array, count: Array) -> Array:
    return np.sqrt(np.maximum(error_squares, 0) / np.maximum(squares, count * _LEAST_RMS**2))


def _worst_group(sums: list[Array], least_count: float) -> float | None:
    """The largest relative error, as is or with the mean removed, among groups that are large enough."""
    large = np.atleast_1d(sums[0] >= least_count)
    if not large.any():
        return None
    count, total, squares, error_total, error_squares = (np.atleast_1d(part)[large] for part in sums)
    plain = _relative(error_squares, squares, count)
    centred = _relative(error_squares - error_total**2 / count, squares - total**2 / count, count)
    return float(np.max([plain, centred]))

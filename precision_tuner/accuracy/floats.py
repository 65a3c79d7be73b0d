"""The gate's rules for a float output."""

from collections.abc import Iterator

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.fills import check_fills, mask_fills
from precision_tuner.graph.model import Array
from precision_tuner.job import Limits

_LEAST_RMS = 1e-4
_LEAST_GROUP = 16


def check_floats(name: str, reference: Array, actual: Array, limits: Limits, used: Array | None = None) -> list[Check]:
    """`used` broadcasts to the output and is false at padding."""
    reference, actual = np.atleast_1d(reference.astype(np.float64), actual.astype(np.float64))
    same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
    masked = reference == -np.inf
    wrong = int(np.count_nonzero(~same & (~np.isfinite(actual) | (~np.isfinite(reference) & ~masked))))
    checks = [Check.absolute(name, "finite", wrong, f"{wrong} values are NaN or infinite in only one of the two")]
    if wrong:
        return checks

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
    for rule, groups in (("row", [rows]), ("slice", [*slices, columns])):
        errors = [error for sums in groups if (error := _worst_group(*sums)) is not None]
        if errors:
            checks.append(Check(name, rule, float(np.max(errors)), limits.row_error))
    return checks


def _terms(compared: Array, expected: Array, difference: Array) -> Iterator[Array]:
    yield compared
    for values in (expected, difference):
        yield values
        yield np.square(values)


def _relative(error_squares: Array, squares: Array, count: Array) -> Array:
    return np.sqrt(np.maximum(error_squares, 0) / np.maximum(squares, count * _LEAST_RMS**2))


def _worst_group(count: Array, total: Array, squares: Array, error_total: Array, error_squares: Array) -> float | None:
    """The largest relative error, as is or with the mean removed, among groups that are large enough."""
    large = np.atleast_1d(count >= _LEAST_GROUP)
    if not large.any():
        return None
    count, total, squares, error_total, error_squares = (
        np.atleast_1d(sums)[large] for sums in (count, total, squares, error_total, error_squares)
    )
    plain = _relative(error_squares, squares, count)
    centred = _relative(error_squares - error_total**2 / count, squares - total**2 / count, count)
    return float(np.max([plain, centred]))

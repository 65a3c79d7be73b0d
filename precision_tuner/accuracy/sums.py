"""The sums that describe groups of values, from which every error and spread is worked out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from precision_tuner.graph.model import Array


@dataclass(frozen=True)
class Sums:
    """Each field holds one number for each group."""

    count: Array
    total: Array
    squares: Array

    @classmethod
    def over(cls, values: Array, counted: Array, axes: tuple[int, ...]) -> "Sums":
        """`values` are zero where they are not `counted`. The summed axes stay, with a size of 1."""
        return cls(*(terms.sum(axis=axes, keepdims=True) for terms in (counted, values, np.square(values))))

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.count + other.count, self.total + other.total, self.squares + other.squares)

    def map(self, change: Callable[[Array], Array]) -> "Sums":
        return Sums(change(self.count), change(self.total), change(self.squares))

    def along(self, axis: int | None) -> "Sums":
        """One group for each index of an axis, or one in all."""
        others = tuple(other for other in range(self.count.ndim) if other != axis)
        return self.map(lambda sums: np.atleast_1d(sums.sum(axis=others)))

    @property
    def mean(self) -> Array:
        return self.total / np.maximum(self.count, 1)

    @property
    def free(self) -> int:
        """How many values are left to vary, once each group's mean is known."""
        return int(np.maximum(self.count - 1, 0).sum())

    @property
    def centred(self) -> Array:
        """The sum of squares about each group's own mean."""
        return np.maximum(self.squares - self.total * self.mean, 0)

    def about(self, centre: Array | float) -> Array:
        """The sum of squares about `centre`, or about zero if that is less."""
        return np.minimum(self.centred + self.count * np.square(self.mean - centre), self.squares)


@dataclass(frozen=True)
class Groups:
    """One array's sums: for each row, and for the slice at each index of each axis."""

    rows: Sums
    slices: list[Sums]

    @classmethod
    def of(cls, values: Array, counted: Array, row_axis: int) -> "Groups":
        axes = range(values.ndim)
        rows = Sums.over(values, counted, (row_axis,))
        columns = Sums.over(values, counted, tuple(axis for axis in axes if axis != row_axis))
        return cls(rows, [(columns if axis == row_axis else rows).along(axis) for axis in axes])

    @property
    def whole(self) -> Sums:
        return self.slices[0].along(None)


@dataclass(frozen=True)
class Lines:
    """All runs of values along one axis, or along a stretch of it. The values of one run may share an offset."""

    axis: int
    start: int = 0
    stop: int | None = None

    def sums(self, values: Array, counted: Array) -> Sums:
        stretch = (*[slice(None)] * self.axis, slice(self.start, self.stop))
        return Sums.over(values[stretch], counted[stretch], (self.axis,))

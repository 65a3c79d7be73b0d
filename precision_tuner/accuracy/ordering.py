"""Outputs whose items come in the order of a TopK or an NMS, which near-ties may change."""

from dataclasses import dataclass

import numpy as np

from precision_tuner.accuracy.decisions import Ranking
from precision_tuner.graph.model import COMPARISON_OPS, MOVEMENT_OPS, Array, Model, Tensors

_ITEM_WISE_OPS = MOVEMENT_OPS | COMPARISON_OPS | {
    "Add", "Cast", "Clip", "Div", "Exp", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Sigmoid", "Sub",
}  # fmt: skip
_MOST_ITEMS = 4096


@dataclass(frozen=True)
class Selection:
    """A TopK or NonMaxSuppression, and the outputs that list what it selected."""

    indices: str
    ranking: Ranking | None  # None for NMS
    outputs: tuple[str, ...]

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.indices, *(self.ranking.tensors if self.ranking else ()))

    def reordered(self, reference: Tensors, actual: Tensors, tolerance: float) -> tuple[Array | None, Tensors]:
        """Where each reference item is found, and the outputs with their items moved there, all outputs together.

        Neither where it is unclear which axis lists the items, or a sorted TopK swapped items that do not nearly tie.
        """
        indices = reference[self.indices]
        axis = self.ranking.axis % indices.ndim if self.ranking else 0
        leading = indices.shape[: axis + 1]
        count = leading[-1]
        if not 1 < count <= _MOST_ITEMS or indices.size == 0:
            return None, {}
        batches = int(np.prod(leading[:-1]))
        listed = [name for name in self.outputs if _starts_with(reference[name].shape, leading)]
        if not listed or any(actual[name].shape != reference[name].shape for name in listed):
            return None, {}
        expected, got = (
            np.concatenate([side[name].reshape(batches, count, -1).astype(np.float64) for name in listed], -1)
            for side in (reference, actual)
        )
        order = np.stack([_nearest_items(*pair) for pair in zip(expected, got, strict=True)])
        if self.ranking and self.ranking.in_order:
            moved = _take_items(indices, order)
            if not self.ranking.excused(reference, indices, moved, tolerance).all():
                return None, {}
        return order, {name: _take_items(actual[name], order) for name in listed}

    def has_new_leader(self, reference: Tensors, order: Array | None) -> Array:
        """For each item of a sorted TopK, whether it took the lead from a better one."""
        assert self.ranking is not None
        indices = reference[self.indices]
        if order is None:
            return np.zeros(indices.shape, bool)
        return self.ranking.flips(reference, indices, _take_items(indices, np.argsort(order)))


def _starts_with(shape: tuple[int, ...], leading: tuple[int, ...]) -> bool:
    """Compares without dimensions of 1, which exporters add and remove freely."""
    wanted = [size for size in leading if size != 1]
    return 0 not in shape and [size for size in shape if size != 1][: len(wanted)] == wanted


def _take_items(array: Array, order: Array) -> Array:
    return np.take_along_axis(array.reshape(*order.shape, -1), order[..., None], 1).reshape(array.shape)


def _nearest_items(expected: Array, got: Array) -> Array:
    """For each expected item, the position of its match. The closest pairs are matched first."""
    expected, got = (np.nan_to_num(items, posinf=0, neginf=0) for items in (expected, got))
    centre, scale = expected.mean(0), np.where(np.ptp(expected, axis=0) > 0, expected.std(0), np.inf)
    expected, got = (expected - centre) / scale, (got - centre) / scale
    distances = np.square(expected).sum(1)[:, None] + np.square(got).sum(1) - 2 * expected @ got.T
    order = np.empty(len(expected), np.int64)
    for item in np.argsort(distances.min(1), kind="stable"):
        order[item] = distances[item].argmin()
        distances[:, order[item]] = np.inf
    return order


def find_selections(model: Model) -> list[Selection]:
    selections = []
    for selector in model.nodes.values():
        if selector.op_type not in ("NonMaxSuppression", "TopK"):
            continue
        carrying = model.downstream(selector.output, through=_ITEM_WISE_OPS)
        if outputs := tuple(name for name in model.outputs if name in carrying):
            ranking = Ranking.of(selector) if selector.op_type == "TopK" else None
            selections.append(Selection(selector.output[-1], ranking, outputs))
    return selections

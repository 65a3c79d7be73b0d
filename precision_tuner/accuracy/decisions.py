"""Integer and boolean outputs: equal, except where the scores behind them nearly tie."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.fills import outsized
from precision_tuner.graph.model import COMPARISON_OPS, RESHAPING_OPS, Array, Model, Tensors, attribute

_ORDER_KEEPING = RESHAPING_OPS | {"Cast"}
_THRESHOLDS = COMPARISON_OPS - {"Equal"}
_GROSS = 0.25  # as a share of the results, and of the scores' spread


@dataclass(frozen=True)
class Ranking:
    """The indices that an ArgMax, ArgMin or TopK picks."""

    scores: str
    axis: int
    descending: bool
    in_order: bool

    @classmethod
    def of(cls, node: NodeProto) -> "Ranking":
        axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
        descending = node.op_type != "ArgMin" and bool(attribute(node, "largest", 1))
        return cls(node.input[0], axis, descending, bool(attribute(node, "sorted", 1)))

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.scores,)

    def excused(self, reference: Tensors, expected: Array, actual: Array, tolerance: float) -> Array:
        """Where the index picked instead has nearly the score of the right one."""
        scores = reference[self.scores]
        expected, picked = (self._in_rows(scores, indices) for indices in (expected, actual))
        scores = np.moveaxis(scores, self.axis, -1).astype(np.float64)
        in_range = ((picked >= 0) & (picked < scores.shape[-1])).all(-1, keepdims=True)
        excused = in_range & (np.diff(np.sort(picked), axis=-1) != 0).all(-1, keepdims=True)
        picks = [np.where(in_range, indices, 0) for indices in (expected, picked)]
        with np.errstate(invalid="ignore", divide="ignore"):
            # Beside a large probability or distance all small ones look alike, so they are also compared as logarithms.
            signs = [sign for sign in (1, -1) if (sign * scores >= 0).all()]
            for scale in [scores, *(sign * np.log(sign * scores) for sign in signs)]:
                ranked = scale if self.descending else -scale
                right, got = (np.take_along_axis(ranked, indices, -1) for indices in picks)
                if not self.in_order:
                    right, got = np.sort(right), np.sort(got)
                excused = excused & ((right == got) | (np.abs(right - got) <= tolerance * _spread(ranked)))
        return np.moveaxis(excused, -1, self.axis).reshape(actual.shape)

    def flips(self, reference: Tensors, expected: Array, actual: Array) -> Array:
        """For each pick, whether it is none of the right ones, or has taken the lead. Exact ties are no flips."""
        scores = reference[self.scores]
        ranked = np.moveaxis(scores if self.descending else -scores, self.axis, -1)
        picks = (np.clip(self._in_rows(scores, one), 0, ranked.shape[-1] - 1) for one in (expected, actual))
        right, got = (np.take_along_axis(ranked, indices, -1) for indices in picks)
        flipped = got < right.min(axis=-1, keepdims=True)
        flipped[..., 0] |= self.in_order & (got[..., 0] < right[..., 0])
        return np.moveaxis(flipped, -1, self.axis).reshape(actual.shape)

    def _in_rows(self, scores: Array, indices: Array) -> Array:
        shape = list(scores.shape)
        shape[self.axis] = -1
        return np.moveaxis(indices.reshape(shape), self.axis, -1)


def _spread(scores: Array) -> Array:
    """For each row, how far its best score, or any typical score, lies from the middle of the row."""
    real = np.ma.masked_array(scores, outsized(scores) | ~np.isfinite(scores))
    centred = real - np.ma.median(real, axis=-1, keepdims=True)
    return np.ma.filled(np.ma.maximum(centred.max(axis=-1, keepdims=True), np.ma.median(np.ma.abs(centred))), 0)


@dataclass(frozen=True)
class Threshold:
    tensors: tuple[str, ...]

    def excused(self, reference: Tensors, expected: Array, actual: Array, tolerance: float) -> Array:
        """Where the compared values are much closer than they typically are."""
        sides = [reference[name].astype(np.float64) for name in self.tensors]
        left, right = (side.reshape(actual.shape) for side in np.broadcast_arrays(*sides))
        margins, size = np.abs(left - right), np.maximum(np.abs(left), np.abs(right))
        real = margins[np.isfinite(margins) & ~outsized(left) & ~outsized(right)]
        scale: Array = np.array(np.median(real) if real.size else 0.0)
        if all(side.any() for side in sides):
            scale = np.minimum(scale, size)  # a typical margin far above a small threshold says nothing near it
        return (margins <= tolerance * scale) & (size > 0) & ((actual == 0) | (actual == 1))

    def flips(self, reference: Tensors, expected: Array, actual: Array) -> Array:
        return expected != actual


@dataclass(frozen=True)
class Lookup:
    """A ranking's picks, as the labels that a table gives them."""

    ranking: Ranking
    labels: Array  # all different

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.ranking.tensors

    def excused(self, reference: Tensors, expected: Array, actual: Array, tolerance: float) -> Array:
        return self.ranking.excused(reference, self._picks(expected), self._picks(actual), tolerance)

    def flips(self, reference: Tensors, expected: Array, actual: Array) -> Array:
        return self.ranking.flips(reference, self._picks(expected), self._picks(actual))

    def _picks(self, labels: Array) -> Array:
        order = np.argsort(self.labels)
        picks = order[np.searchsorted(self.labels, labels, sorter=order) % len(order)]
        return np.where(self.labels[picks] == labels, picks, -1)


Decision = Ranking | Threshold | Lookup


def decision_behind(model: Model, output: str) -> Decision | None:
    tensor = output
    while (node := model.producers.get(tensor)) is not None and node.op_type in _ORDER_KEEPING:
        tensor = node.input[0]
    if node is None or not node.input or model.is_float(tensor):
        return None
    if node.op_type == "Gather" and node.input[0] in model.constants:
        labels, ranking = model.values(node.input[0]), decision_behind(model, node.input[1])
        is_one_to_one = labels.shape == np.unique(labels).shape
        return Lookup(ranking, labels) if isinstance(ranking, Ranking) and is_one_to_one else None
    if not model.is_float(node.input[0]):
        return None
    if node.op_type in ("ArgMax", "ArgMin", "TopK"):
        return Ranking.of(node)
    return Threshold(tuple(node.input)) if node.op_type in _THRESHOLDS else None


def check_integers(
    name: str,
    reference: Tensors,
    actual: Array,
    decision: Decision | None,
    tolerance: float,
    used: Array | None,
    judges_padding: bool,
) -> list[Check]:
    """Also for floats that only hold a `decision`."""
    expected, used = reference[name], np.broadcast_to(True if used is None else used, actual.shape)
    different, flips = _differences(reference, expected, actual, decision, tolerance)
    wrong = int(np.count_nonzero(different & used))
    rule = "equal" if decision is None else "equal_but_near_ties"
    checks = [Check.absolute(name, rule, wrong, f"{wrong} of {expected.size} values differ")]
    if decision is not None:
        cap, answers = Check.near_ties(name, flips[used]), expected[used]
        if isinstance(decision, Threshold):  # or a rare answer could be lost altogether
            cap = cap.counted(cap.wrong, min(int(np.count_nonzero(answers == answer)) for answer in (0, 1)))
        checks.append(cap)
    return [*checks, _gross(name, different[~used])] if judges_padding and not used.all() else checks


def check_decision_on_probe(name: str, reference: Tensors, actual: Array, decision: Decision) -> Check:
    """A decision hides a NaN in its scores, but is then far from a tie."""
    return _gross(name, _differences(reference, reference[name], actual, decision, _GROSS)[0])


def _differences(
    reference: Tensors, expected: Array, actual: Array, decision: Decision | None, tolerance: float
) -> tuple[Array, Array]:
    """Where the results differ beyond a near-tie, and where a near-tie has flipped one."""
    different = np.asarray(expected != actual)
    if decision is None or not different.any():
        return different, np.zeros_like(different)
    with np.errstate(invalid="ignore"):
        right, got = expected.astype(np.int64), actual.astype(np.int64)
    different = different & ~(decision.excused(reference, right, got, tolerance) & (got == actual))
    return different, decision.flips(reference, right, got) & ~different


def _gross(name: str, different: Array) -> Check:
    wrong = int(np.count_nonzero(different))
    finding = f"{wrong} of {different.size} values differ"
    return Check(name, "gross", max(0, wrong - 1) / max(1, different.size), _GROSS, finding)

"""Match detections in any order and number."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.formats.limits import BoxLimits
from precision_tuner.graph.model import Array, Tensors
from precision_tuner.samples.shapes import format_shape
from precision_tuner.system.errors import InputError


@dataclass(frozen=True)
class _Detections:
    corners: Array
    scores: Array
    labels: Array


def check_boxes(name: str, reference: Tensors, actual: Tensors, limits: BoxLimits) -> Check:
    """Each confident box of either side needs a partner on the other, which may lie just below the threshold."""
    shape = reference[name].shape
    try:
        squash = _squashing(_class_scores(name, reference, limits)) if limits.classes is not None else _unchanged
        expected = _images(name, reference, limits, squash)
    except (IndexError, ValueError) as error:
        raise InputError(
            f"accuracy.outputs: boxes needs rows that start with four coordinates, with a score and a label for each"
            f" where those are set, and {name!r} has shape {format_shape(shape)}. Correct the keys under `boxes`."
        ) from error
    used, columns = {0, 1, 2, 3, limits.scores, limits.labels}, _rows(name, reference, limits).shape[-1]
    last = limits.classes if isinstance(limits.classes, int) else columns
    if unused := [column for column in range(last) if column not in used]:
        raise InputError(
            f"accuracy.outputs: boxes would leave column {unused[0]} of {name!r} ({format_shape(shape)}) unchecked."
            " Set `scores` and `labels`, or judge such rows with a function."
        )
    for part in actual.keys() & {name, *limits.other_outputs}:
        if np.isfinite(reference[part]).all() and (wrong := np.count_nonzero(~np.isfinite(actual[part]))):
            return Check.absolute(part, "finite", int(wrong), f"{wrong} values are NaN or infinite")
    try:
        pairs = list(zip(expected, _images(name, actual, limits, squash), strict=True))
    except (IndexError, KeyError, ValueError):
        return Check.absolute(name, "shape", 1, "the boxes, scores and labels do not have the reference's form")
    found = [_partnered(*pair, limits) for pair in pairs]
    return Check.share(name, "box", np.concatenate([np.empty(0, bool), *found]), limits.matched)


def _rows(name: str, outputs: Tensors, limits: BoxLimits) -> Array:
    rows = outputs[name].astype(np.float64)
    return rows.swapaxes(-1, -2) if limits.transposed else rows


def _class_scores(name: str, outputs: Tensors, limits: BoxLimits) -> Array:
    if isinstance(limits.classes, str):
        return outputs[limits.classes].astype(np.float64)
    return _rows(name, outputs, limits)[..., limits.classes :]


def _squashing(scores: Array) -> Callable[[Array], Array]:
    """What turns the reference's class scores into probabilities."""
    if ((scores >= 0) & (scores <= 1)).all():
        return _unchanged
    # Under a sigmoid, this would make most boxes confident finds of one class. So the last class means "no object".
    if ((scores.argmax(-1) == scores.shape[-1] - 1) & (scores[..., -1] > 0)).mean() > 0.5:
        return lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))[..., :-1]
    return lambda logits: np.exp(-np.logaddexp(0, -logits))


def _unchanged(scores: Array) -> Array:
    return scores


def _images(name: str, outputs: Tensors, limits: BoxLimits, squash: Callable[[Array], Array]) -> list[_Detections]:
    rows = _rows(name, outputs, limits)
    leading = int(np.prod(rows.shape[:-2])), rows.shape[-2]

    def column(source: int | str | None) -> Array:
        if source is None:
            return np.full(leading, max(1, limits.min_score))
        return (rows[..., source] if isinstance(source, int) else outputs[source]).astype(np.float64).reshape(leading)

    corners = rows[..., :4].reshape(*leading, 4)
    if limits.layout == "cxcywh":
        corners = np.concatenate([corners[..., :2] - corners[..., 2:] / 2, corners[..., :2] + corners[..., 2:] / 2], -1)
    scores, labels = column(limits.scores), column(limits.labels)
    if limits.classes is not None:
        probabilities = squash(_class_scores(name, outputs, limits))
        scores, labels = probabilities.max(-1).reshape(leading), probabilities.argmax(-1).reshape(leading)
    return [_Detections(*image) for image in zip(corners, scores, labels, strict=True)]


def _partnered(expected: _Detections, got: _Detections, limits: BoxLimits) -> Array:
    """For each confident box on either side, whether it has a partner of its own."""
    return np.concatenate([_finds_partners(expected, got, limits), _finds_partners(got, expected, limits)])


def _finds_partners(own: _Detections, others: _Detections, limits: BoxLimits) -> Array:
    free, found = np.ones(len(others.scores), bool), []
    for index in sorted(np.flatnonzero(own.scores >= limits.min_score), key=lambda index: -own.scores[index]):
        overlaps = _iou(own.corners[index], others.corners)
        fits = free & (overlaps >= limits.iou) & (others.labels == own.labels[index])
        fits &= np.abs(others.scores - own.scores[index]) <= limits.score_error
        found.append(fits.any())
        if fits.any():
            free[np.where(fits, overlaps, -1).argmax()] = False
    return np.array(found, bool)


def _iou(box: Array, others: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        ends: Array = np.minimum(box[2:], others[:, 2:])  # mypy takes minutes over such calls when they are nested
        starts: Array = np.maximum(box[:2], others[:, :2])
        shared = (ends - starts).clip(0).prod(axis=-1)
        areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=-1)
        return np.where((box == others).all(axis=-1), 1, shared / (areas - shared))

"""Match detections in any order and number."""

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
        expected = _images(name, reference, limits)
    except (IndexError, ValueError) as error:
        raise InputError(
            f"accuracy.outputs: boxes needs rows that start with four coordinates, with a score and a label for each"
            f" where those are set, and {name!r} has shape {format_shape(shape)}. Correct `scores` and `labels`."
        ) from error
    used = {0, 1, 2, 3, limits.scores, limits.labels}
    if unused := [column for column in range(shape[-1]) if column not in used]:
        raise InputError(
            f"accuracy.outputs: boxes would leave column {unused[0]} of {name!r} ({format_shape(shape)}) unchecked."
            " Set `scores` and `labels`, or judge such rows with a function."
        )
    for part in actual.keys() & {name, *limits.other_outputs}:
        if np.isfinite(reference[part]).all() and (wrong := np.count_nonzero(~np.isfinite(actual[part]))):
            return Check.absolute(part, "finite", int(wrong), f"{wrong} values are NaN or infinite")
    try:
        pairs = list(zip(expected, _images(name, actual, limits), strict=True))
    except (IndexError, KeyError, ValueError):
        return Check.absolute(name, "shape", 1, "the boxes, scores and labels do not have the reference's form")
    found = [_partnered(*pair, limits) for pair in pairs]
    return Check.share(name, "box", np.concatenate([np.empty(0, bool), *found]), limits.matched)


def _images(name: str, outputs: Tensors, limits: BoxLimits) -> list[_Detections]:
    rows = outputs[name].astype(np.float64)
    leading = int(np.prod(rows.shape[:-2])), rows.shape[-2]

    def column(source: int | str | None) -> Array:
        if source is None:
            return np.full(leading, max(1, limits.min_score))
        return (rows[..., source] if isinstance(source, int) else outputs[source]).astype(np.float64).reshape(leading)

    corners = rows[..., :4].reshape(*leading, 4)
    if limits.layout == "cxcywh":
        corners = np.concatenate([corners[..., :2] - corners[..., 2:] / 2, corners[..., :2] + corners[..., 2:] / 2], -1)
    return [_Detections(*image) for image in zip(corners, column(limits.scores), column(limits.labels), strict=True)]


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

"""The metrics that compare the items of all samples with each other, or with their true labels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from precision_tuner.accuracy.checks import Check, Part
from precision_tuner.accuracy.metrics import DEFAULT_K, Pair, are_among_the_best
from precision_tuner.formats.limits import OutputLimits
from precision_tuner.graph.model import Array
from precision_tuner.system.errors import InputError

_QUERIES_AT_ONCE = 256
_SAME_SIMILARITY = 1e-6  # as for one text at two places of a batch
_FEWEST_TO_RANK = 3

Sides = tuple[Array, Array]  # the reference's, and the engine's


def _joined(parts: list[Sides]) -> Sides:
    reference, actual = map(np.concatenate, zip(*parts, strict=True))
    return reference, actual


def _recall_at_k(pair: Pair, own: OutputLimits) -> Part:
    is_per_token, pair = pair.reference.ndim == 3, pair.without_fills()
    embeddings = pair.token_sums("recall_at_k") if is_per_token else pair.rows("recall_at_k")
    return Part(pair.name, "recall", content=embeddings, judge=partial(_judge_recall, pair.name, own))


def _judge_recall(name: str, own: OutputLimits, parts: list[Sides]) -> list[Check]:
    """Each item is a query, and all the others are its corpus."""
    if len({reference.shape[-1] for reference, _ in parts}) > 1:
        raise InputError(
            f"accuracy.outputs: recall_at_k needs vectors of one width, and those of {name!r} vary. Use `--task"
            " embedding` with recall_at_k for the embedding alone, or ignore this output."
        )
    sides, k = list(map(_of_unit_length, _joined(parts))), own.k or DEFAULT_K
    if (count := len(sides[0])) <= k + 1:
        return [Check.vacuous(name, "recall_mismatch", f"{count} items are too few for {k} neighbours of each")]
    found = []
    for start in range(0, count, _QUERIES_AT_ONCE):
        reference, actual = (side[start : start + _QUERIES_AT_ONCE] @ side.T for side in sides)
        for similarities in (reference, actual):
            np.fill_diagonal(similarities[:, start:], -np.inf)
        found.append(are_among_the_best(reference, actual, k, _SAME_SIMILARITY))
    return [Check.share(name, "recall", np.concatenate(found), own.recall_at_k or 1)]


def _of_unit_length(rows: Array) -> Array:
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(lengths, lengths, 1)


def _rank_correlation(pair: Pair, own: OutputLimits) -> Part:
    judge = partial(_judge_ranks, pair.name, own.rank_correlation or 1)
    return Part(pair.name, "rank", content=pair.values(pair.unreal), judge=judge)


def _judge_ranks(name: str, least: float, parts: list[Sides]) -> list[Check]:
    """Over all scores, and within each sample, since a sample often holds the candidates for one query."""
    whole, *each = map(_spearman, [_joined(parts), *parts])
    if whole is None:
        return [Check.vacuous(name, "rank_correlation", f"there are under {_FEWEST_TO_RANK} different scores to rank")]
    within = [one for one in each if one is not None]
    score = round(min(whole, float(np.mean(within or [1]))), 12)
    finding = f"the rank correlation is {score:.4g}, where {least:g} is needed"
    return [Check(name, "rank_correlation", round(1 - score, 12), round(1 - least, 12), finding, score=score)]


def _spearman(sides: Sides) -> float | None:
    if len(np.unique(sides[0])) < _FEWEST_TO_RANK:
        return None
    reference, actual = (_of_unit_length(_centred_ranks(side)) for side in sides)
    return float(reference @ actual)


def _centred_ranks(scores: Array) -> Array:
    """Equal scores share the mean of their ranks."""
    _, positions, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts + len(scores)) / 2)[positions]


def _accuracy_drop(pair: Pair, own: OutputLimits) -> Part:
    is_scores, labels = pair.reference.dtype.kind == "f", pair.labels
    pair.require(not is_scores or pair.reference.shape[-1:] > (1,), "accuracy_drop", "a score for each class")
    reference, actual = (side.argmax(-1) if is_scores else side for side in (pair.reference, pair.actual))
    if labels is None:  # as at a later step of a rollout
        labels = np.full(reference.shape, -1)
    if labels.size != reference.size or (is_scores and labels.max() >= pair.reference.shape[-1]):
        raise InputError(
            f"accuracy.outputs: {pair.name!r} gives {reference.size} answer(s) on a sample whose {own.true_labels!r}"
            f" holds {labels.size} number(s) up to {labels.max()}. Give one of the model's classes for each answer."
        )
    known = labels.ravel() >= 0
    content = tuple(np.stack([side.ravel(), labels.ravel()], -1)[known] for side in (reference, actual))
    return Part(pair.name, "labels", content=content, judge=partial(_judge_accuracy, pair.name, own.accuracy_drop or 0))


def _judge_accuracy(name: str, most: float, parts: list[Sides]) -> list[Check]:
    """The rows of each part are an answer and its label."""
    sides = _joined(parts)
    before, now = (np.count_nonzero(side[:, 0] == side[:, 1]) / max(1, len(side)) for side in sides)
    guessed = np.unique(sides[0][:, 1], return_counts=True)[1].max(initial=0) / max(1, len(sides[0]))
    finding = f"the accuracy is {now:.1%} against {before:.1%} in fp32"
    if is_vacuous := bool(before - most <= guessed):
        finding += f", and always giving the commonest label gets {guessed:.1%}"
    drop = round(float(before - now), 12)
    return [Check(name, "accuracy_drop", max(0, drop), most, finding, score=drop, is_vacuous=is_vacuous)]


CORPUS_METRICS: dict[str, Callable[[Pair, OutputLimits], Part]] = {
    "recall_at_k": _recall_at_k,
    "rank_correlation": _rank_correlation,
    "accuracy_drop": _accuracy_drop,
}

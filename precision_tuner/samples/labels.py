"""The true labels that come with a sample."""

from collections.abc import Iterable

import numpy as np

from precision_tuner.graph.model import Tensors
from precision_tuner.samples.formats import Arrays
from precision_tuner.system.errors import InputError, suggestion


def labels_key(name: str) -> str:
    """Where they stand among the reference's results."""
    return f"(true labels) {name}"


def true_labels(arrays: Arrays, names: Iterable[str], origin: str) -> Tensors:
    found = {}
    for name in names:
        if name not in arrays:
            raise InputError(
                f"{origin} has no array {name!r}, which accuracy_drop needs.{suggestion(name, list(arrays))} Save the"
                " true labels beside the inputs, and name them with `labels`."
            )
        labels = arrays[name]()
        if labels.dtype.kind not in "biuf" or not labels.size or (labels % 1).any():
            raise InputError(f"{origin}: {name!r} holds no class numbers. Save each label as a whole number.")
        found[labels_key(name)] = labels.astype(np.int64)
    return found

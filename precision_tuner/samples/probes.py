"""Inputs that production sends sooner or later, and that samples and random data both tend to lack."""

import numpy as np

from precision_tuner.graph.model import Array, Model, Tensors


def make_probes(model: Model, sample: Tensors) -> dict[str, Tensors]:
    masks = [name for name, array in sample.items() if "mask" in name.lower() and array.ndim > 1 and array.size]
    data = [
        name
        for name, array in sample.items()
        if name not in masks and "position" not in name.lower() and array.ndim > (array.dtype.kind != "f")
    ]
    probes = {
        "the zeros probe": sample | {name: np.zeros_like(sample[name]) for name in data},
        "the padded row probe": sample | {name: _with_last_row_padded(name, sample[name]) for name in masks},
    }
    return {
        name: probe
        for name, probe in probes.items()
        if any(not np.array_equal(probe[key], sample[key]) for key in model.inputs)
    }


def _with_last_row_padded(name: str, mask: Array) -> Array:
    padded = mask.copy()
    if mask.dtype.kind == "f" and mask.max() <= 0:  # added to the scores
        padded[-1] = mask.min() or np.finfo(mask.dtype).min
    else:
        padded[-1] = "padding" in name.lower()
    return padded

"""Inputs that production sends sooner or later, and that samples and random data both tend to lack."""

from collections.abc import Collection

import numpy as np

from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.model import Array, Model, Tensors
from precision_tuner.plan import Guard

LOUDER = 4
PROBE_GUARDS: dict[str, Guard] = {"the zeros probe": "zeros", "the padded row probe": "padded_row"}
_MOST_SETTINGS = 4  # so few values are scales, thresholds or the like


def make_probes(model: Model, sample: Tensors, waived: Collection[Guard] = ()) -> dict[str, Tensors]:
    changes: dict[Guard, Tensors] = {
        "zeros": {name: np.zeros_like(sample[name]) for name in _data(sample)},
        "padded_row": {name: _with_last_row_padded(name, sample[name]) for name in _masks(sample)},
    }
    return {
        name: sample | changes[guard]
        for name, guard in PROBE_GUARDS.items()
        if guard not in waived and _is_worth_running(model, sample, changes[guard])
    }


def louder(model: Model, sample: Tensors) -> Tensors | None:
    """The sample with its signals several times as large, if it has any."""
    with np.errstate(over="ignore"):
        changes = {name: sample[name] * LOUDER for name in _signals(sample)}
    return sample | changes if _is_worth_running(model, sample, changes) else None


def loudness(sample: Tensors) -> float:
    return max((float(np.abs(sample[name]).max()) for name in _signals(sample)), default=0)


def _is_worth_running(model: Model, sample: Tensors, changes: Tensors) -> bool:
    """A loop that floats end might never do so on a made input."""
    return not open_ended_loops(model) and any(not np.array_equal(changes[name], sample[name]) for name in changes)


def _masks(sample: Tensors) -> list[str]:
    return [name for name, array in sample.items() if "mask" in name.lower() and array.ndim > 1 and array.size]


def _data(sample: Tensors) -> list[str]:
    return [
        name
        for name, array in sample.items()
        if name not in _masks(sample) and "position" not in name.lower() and array.ndim > (array.dtype.kind != "f")
    ]


def _signals(sample: Tensors) -> list[str]:
    floats = [name for name in _data(sample) if sample[name].dtype.kind == "f" and not is_cache(name)]
    return [name for name in floats if sample[name].size > (_MOST_SETTINGS if sample[name].ndim == 1 else 0)]


def _with_last_row_padded(name: str, mask: Array) -> Array:
    padded = mask.copy()
    if mask.dtype.kind == "f" and mask.max() <= 0:  # added to the scores
        padded[-1] = mask.min() or np.finfo(mask.dtype).min
    else:
        padded[-1] = "padding" in name.lower()
    return padded

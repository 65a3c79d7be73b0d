"""Inputs that production sends sooner or later, and that samples and random data both tend to lack."""

from collections.abc import Collection

import numpy as np

from precision_tuner.formats.plan import Guard
from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.flat import flat
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.masks import LEAST_FILL
from precision_tuner.graph.model import Array, Model, Tensors
from precision_tuner.samples.shapes import holds_lengths

LOUDER = 4
PROBE_GUARDS: dict[str, Guard] = {"the zeros probe": "zeros", "the padded row probe": "padded_row"}
_MOST_SETTINGS = 4  # so few values are scales, thresholds or the like


def make_probes(model: Model, sample: Tensors, waived: Collection[Guard] = ()) -> dict[str, Tensors]:
    changes: dict[Guard, Tensors] = {
        "zeros": {name: np.zeros_like(sample[name]) for name in _data(sample)},
        "padded_row": {name: _with_last_row_padded(name, sample[name]) for name in _masks(sample) or _lengths(sample)},
    }
    return {
        name: sample | changes[guard]
        for name, guard in PROBE_GUARDS.items()
        if guard not in waived and _is_worth_running(model, sample, changes[guard])
    }


def louder(model: Model, sample: Tensors) -> Tensors | None:
    """The sample with its signals several times as large, if it has any."""
    changes = {name: _made_louder(sample[name]) for name in _signals(model, sample)}
    return sample | changes if _is_worth_running(model, sample, changes) else None


def loudness(model: Model, sample: Tensors) -> float:
    return max((float(np.abs(sample[name]).max()) for name in _signals(model, sample)), default=0)


def _is_worth_running(model: Model, sample: Tensors, changes: Tensors) -> bool:
    """A loop that floats end might never do so on a made input."""
    return not open_ended_loops(model) and any(not np.array_equal(changes[name], sample[name]) for name in changes)


def _masks(sample: Tensors) -> list[str]:
    """Floats must look like one too, since a `masked_image` is none."""
    return [
        name
        for name, array in sample.items()
        if "mask" in name.lower() and array.ndim > 1 and array.size
        if array.dtype.kind != "f" or np.isin(array, (0, 1)).all() or array.min() <= -LEAST_FILL < -array.max()
    ]


def _lengths(sample: Tensors) -> list[str]:
    """Of several rows, so that one stays whole."""
    return [name for name, array in sample.items() if holds_lengths(name, array.dtype, array.ndim) and array.size > 1]


def _data(sample: Tensors) -> list[str]:
    counting = [name for name, array in sample.items() if "position" in name.lower() and not (array % 1).any()]
    others = {*_masks(sample), *counting}
    return [name for name, array in sample.items() if name not in others and array.ndim > (array.dtype.kind != "f")]


def _signals(model: Model, sample: Tensors) -> list[str]:
    """Floats, and integers that the graph only turns into floats, such as PCM audio."""

    def is_signal(name: str) -> bool:
        readers = flat(model).users(name)
        is_cast = all(node.op_type == "Cast" and model.is_float(node.output[0]) for node in readers)
        return not is_cache(name) and (sample[name].dtype.kind == "f" or (sample[name].dtype.kind != "b" and is_cast))

    names = filter(is_signal, _data(sample))
    return [name for name in names if sample[name].size > (_MOST_SETTINGS if sample[name].ndim == 1 else 0)]


def _made_louder(signal: Array) -> Array:
    limits = np.finfo(signal.dtype) if signal.dtype.kind == "f" else np.iinfo(signal.dtype)
    return np.clip(signal.astype(np.float64) * LOUDER, limits.min, limits.max).astype(signal.dtype)


def _with_last_row_padded(name: str, mask: Array) -> Array:
    padded = mask.copy()
    if mask.dtype.kind == "f" and mask.max() <= 0:  # added to the scores
        padded[-1] = mask.min() or np.finfo(mask.dtype).min
    else:
        padded[-1] = "padding" in name.lower()
    return padded

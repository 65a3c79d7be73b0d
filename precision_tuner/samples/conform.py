"""Check a sample's arrays against the model's inputs."""

import numpy as np

from precision_tuner.graph.decoder import Decoder, is_cache
from precision_tuner.graph.model import Array, InputSpec, Model, Tensors
from precision_tuner.samples.formats import HOW_TO_SAVE, Arrays
from precision_tuner.samples.shapes import format_shape
from precision_tuner.system.errors import InputError, suggestion


def conformed(arrays: Arrays, origin: str, model: Model, decoder: Decoder | None = None) -> Tensors:
    """Arrays that the model does not take, such as labels, are ignored. A `decoder` may start without its caches."""
    sample = {name: _conformed(arrays[name](), spec, origin) for name, spec in model.inputs.items() if name in arrays}
    if decoder and decoder.ids in sample and sample.keys().isdisjoint(decoder.caches):
        sample = decoder.first_inputs(sample)
    if missing := [name for name in model.inputs if name not in sample]:
        spare = [name for name in arrays if name not in model.inputs]
        near = suggestion(missing[0], spare).replace("Did you mean", "Should it replace")
        if is_cache(missing[0]) and not decoder:
            near += " With --rollout, caches that are left out start empty."
        raise InputError(
            f"{origin} has no array {missing[0]!r}.{near} It holds {_listed(list(arrays))}; the model takes"
            f" {_listed(list(model.inputs))}. {HOW_TO_SAVE}"
        )
    if fixed := [name for name in arrays if name in model.constants]:
        raise InputError(
            f"{origin} gives {fixed[0]!r}, but the model holds a value for it, which TensorRT takes as a"
            " constant. Remove it from the samples, or export the model with it as a required input."
        )
    return {name: sample[name] for name in model.inputs}


def _listed(names: list[str]) -> str:
    return ", ".join([*names[:8], *([f"{len(names) - 8} more"] if names[8:] else [])]) or "nothing"


def _conformed(array: Array, spec: InputSpec, origin: str) -> Array:
    if array.size == 1 and max(array.ndim, len(spec.dims)) == 1:
        array = array.reshape((1,) * len(spec.dims))  # savers and exporters disagree on a scalar's rank
    if not spec.accepts(array.shape):
        raise InputError(
            f"{origin}: {spec.name!r} has shape {format_shape(array.shape)}, but the model takes"
            f" {format_shape(spec.dims)}. Save it in that shape, batch dimension included."
        )
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype, order="C", copy=False)
        # Floats may round. Pixels saved as uint8 for a float input have most likely missed their preprocessing.
        are_floats = array.dtype.kind == spec.dtype.kind == "f"
        only_rounded = are_floats and np.array_equal(np.isinf(converted), np.isinf(array))
        raw_pixels = array.dtype == np.uint8 and spec.dtype.kind == "f" and array.max(initial=0) > 1
        if only_rounded or (np.array_equal(converted, array) and not raw_pixels):
            return converted
    remedy = "Save it as the model will receive it."
    raise InputError(f"{origin}: {spec.name!r} is {array.dtype}, but the model takes {spec.dtype}. {remedy}")

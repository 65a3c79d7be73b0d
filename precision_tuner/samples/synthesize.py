"""Make up inputs that are valid for a model: ids within its tables, masks with real padding."""

import numpy as np

from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import LINK, RESHAPING_OPS, UNNAMED, Array, InputSpec, Model, Tensors, attribute
from precision_tuner.samples.shapes import Axis, Profile, Shape, Shapes, holds_lengths, stated_sizes
from precision_tuner.system.errors import InputError

_SAMPLES = 4
_SEQUENCE_LENGTH = 64
_IMAGE_SIDE = 224
_IMAGE_CHANNELS = 3
_ID_CARRIERS = RESHAPING_OPS | {"Cast", "Expand", "Slice", "Transpose", LINK}


def synthesize(model: Model, stated: Profile) -> dict[str, Tensors]:
    if unknown := [name for name, spec in model.inputs.items() if spec.holds_shape and not _is_a_length(spec)]:
        raise InputError(f"Input {unknown[0]!r} holds a shape, which cannot be made up. Give samples with --data.")
    random = np.random.default_rng(0)
    shapes = _shapes(model, stated)
    samples = {}
    for index in range(_SAMPLES):
        padded = index > 0
        samples[f"made-up {index + 1}"] = {
            name: np.asarray(_values(model, spec, shapes, random, padded), spec.dtype)
            for name, spec in model.inputs.items()
        }
    return samples


def _shapes(model: Model, stated: Profile) -> Shapes:
    """The stated opt, else max, else min; else batch 1 and an ordinary length or image size."""
    sizes: dict[Axis, int] = {}
    for part in ("min", "max", "opt"):
        sizes |= stated_sizes(model.inputs, stated.parts()[part], part)
    shapes = {
        name: tuple(sizes.get((name, axis), _usual_size(spec, axis)) for axis in range(len(spec.dims)))
        for name, spec in model.inputs.items()
    }
    past = [shape[-2] for name, shape in shapes.items() if "past" in name.lower() and len(shape) > 2]
    new = [name for name, shape in shapes.items() if "ids" in name or "embeds" in name if len(shape) > 1]
    for name, spec in model.inputs.items():
        last = (name, len(spec.dims) - 1)
        if past and new and "mask" in name.lower() and len(spec.dims) > 1 and last not in sizes:
            is_own_length = spec.dims[-1] == UNNAMED or spec.dims[-1] != model.inputs[new[0]].dims[1]
            if isinstance(spec.dims[-1], str) and is_own_length:  # a decoder's mask covers its cache too
                shapes[name] = (*shapes[name][:-1], past[0] + shapes[new[0]][1])
    return shapes


def _usual_size(spec: InputSpec, axis: int) -> int:
    dim = spec.dims[axis]
    if isinstance(dim, int):
        return dim
    if axis == 0:
        return 1
    if len(spec.dims) == 4 and not any(word in f"{spec.name} {dim}".lower() for word in ("mask", "past", "seq")):
        return _IMAGE_CHANNELS if axis == 1 and not isinstance(spec.dims[3], int) else _IMAGE_SIDE
    return _SEQUENCE_LENGTH


def _values(model: Model, spec: InputSpec, shapes: Shapes, random: np.random.Generator, padded: bool) -> Array:
    name, shape = spec.name.lower(), shapes[spec.name]
    if "mask" in name and len(shape) >= 2:
        keep = _padding_mask(shape, random, padded)
        if spec.dtype.kind == "f" and len(shape) == 4 and "attention" in name:
            return np.where(keep, 0, np.finfo(spec.dtype).min)
        return ~keep if "padding" in name else keep
    if spec.dtype.kind == "f":
        return random.standard_normal(shape)
    if spec.dtype == np.uint8:
        return random.integers(0, 256, shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if _is_a_length(spec):
        return np.full(shape, max((size for other in shapes.values() for size in other[1:]), default=1))
    rows = _table_rows(model, spec.name) or 2
    return random.integers(0, min(rows, 2 if spec.dtype.kind == "b" else np.iinfo(spec.dtype).max), shape)


def _is_a_length(spec: InputSpec) -> bool:
    return holds_lengths(spec.name, spec.dtype, len(spec.dims))


def _padding_mask(shape: Shape, random: np.random.Generator, padded: bool) -> Array:
    """Each row keeps at least a quarter of its positions, and is padded on the right."""
    length = shape[-1]
    shortest = -(-length // 4) if padded else length
    lengths = random.integers(shortest, max(length, shortest + 1), (shape[0],) + (1,) * (len(shape) - 1))
    return np.broadcast_to(np.arange(length) < lengths, shape)


def _table_rows(model: Model, tensor: str) -> int | None:
    """The size of the smallest table that an input indexes."""
    model = flat(model)
    readers = [node for ids in model.downstream([tensor], through=_ID_CARRIERS) for node in model.consumers(ids)]
    lookups = [node for node in readers if node.op_type == "Gather" and node.input[0] in model.constants]
    return min((model.constants[node.input[0]].dims[attribute(node, "axis", 0)] for node in lookups), default=None)

"""The range of input shapes that an engine is built for."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any

import numpy as np

from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.model import UNNAMED, Array, Inputs, Tensors
from precision_tuner.system.errors import InputError, suggestion
from precision_tuner.system.files import digest_of
from precision_tuner.system.size_limits import SAMPLE_BYTES, require_at_most

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Axis = tuple[str, int]  # an input and one of its dimensions
_SHORTEST_COUNT = 8  # fewer values may count up by chance


@dataclass(frozen=True)
class Profile:
    """As stated by the user, each part may name only some inputs. As settled, each names all."""

    min: Shapes = field(default_factory=dict)
    opt: Shapes = field(default_factory=dict)
    max: Shapes = field(default_factory=dict)
    values: dict[str, tuple[Shape, Shape, Shape]] = field(default_factory=dict)  # of inputs that hold a shape
    unequal: tuple[str, ...] = field(default=(), compare=False)  # names that dimensions of different sizes share

    def parts(self) -> dict[str, Shapes]:
        return {"min": self.min, "opt": self.opt, "max": self.max}

    @property
    def varies_beyond_batch(self) -> bool:
        """The only size of a vector is no batch."""
        return any(low[len(low) > 1 :] != self.max[name][len(low) > 1 :] for name, low in self.min.items())

    @property
    def fingerprint(self) -> str:
        return digest_of(self.parts(), self.values)[:16]

    def where(self, keep: Callable[[str, Shape], bool]) -> "Profile":
        low, usual, high = ({key: one for key, one in part.items() if keep(key, one)} for part in self.parts().values())
        return Profile(low, usual, high, self.values, self.unequal)

    def as_trtexec_takes_it(self) -> dict[str, Shapes]:
        """An input that holds a shape stands with its values."""
        return {
            part: shapes | {name: values[index] for name, values in self.values.items()}
            for index, (part, shapes) in enumerate(self.parts().items())
        }


def format_shape(shape: tuple[int | str, ...]) -> str:
    if any(isinstance(dim, str) for dim in shape):
        return f"[{', '.join(map(str, shape))}]"
    return "x".join(map(str, shape)) or "scalar"


def shape_lists(profile: Profile, *, quote: bool = False) -> dict[str, str]:
    """Each part as `a:1x3,b:1x4`. With `quote`, a name that holds a colon is put in quotes, as trtexec wants."""
    parts = {part: shapes for part, shapes in profile.as_trtexec_takes_it().items() if shapes}
    if unfit := [name for name in parts.get("opt", ()) if "," in name or "'" in name]:
        raise InputError(f"The name of input {unfit[0]!r} cannot stand in a list of shapes. Use `tune build`.")
    names = {name: f"'{name}'" if quote and ":" in name else name for shapes in parts.values() for name in shapes}
    return {part: ",".join(f"{names[name]}:{format_shape(one[name])}" for name in one) for part, one in parts.items()}


def shapes_of(sample: Tensors) -> Shapes:
    return {name: array.shape for name, array in sample.items()}


def shapes_or_values(inputs: Inputs, sample: Tensors) -> Shapes:
    values = {name: tuple(sample[name].ravel().tolist()) for name in sample if inputs[name].holds_shape}
    return shapes_of(sample) | values


def resized(sample: Tensors, shapes: Shapes) -> Tensors:
    """A sample cropped, or repeated along each axis, to other shapes. Positions go on counting instead."""
    result = {}
    for name, array in sample.items():
        for axis, size in enumerate(shapes[name]):
            missing = size - array.shape[axis]
            if not array.size:
                array = np.zeros(shapes[name], array.dtype)
            elif missing > 0 and axis == array.ndim - 1 and _holds_positions(name, array):
                further = array.max(axis, keepdims=True) + np.arange(1, missing + 1, dtype=array.dtype)
                array = np.concatenate([array, further], axis)
            elif missing:
                array = array.take(range(size), axis, mode="wrap")
        result[name] = array
    lengths = [name for name, array in sample.items() if holds_lengths(name, array.dtype, array.ndim)]
    return result | {name: _cropped_lengths(result[name], sample, shapes) for name in lengths}


def holds_lengths(name: str, dtype: np.dtype[Any], rank: int) -> bool:
    return "len" in name.lower() and dtype.kind == "i" and rank <= 1


def _cropped_lengths(lengths: Array, sample: Tensors, shapes: Shapes) -> Array:
    """They go with the shortest axis that held them, among those whose size changes."""
    sizes = [pair for name, array in sample.items() for pair in zip(array.shape[1:], shapes[name][1:], strict=True)]
    axes = [(old, new) for old, new in sizes if old != new and old >= lengths.max(initial=0)]
    return np.asarray(np.minimum(lengths, min(axes)[1]), lengths.dtype) if axes else lengths


def _holds_positions(name: str, array: Array) -> bool:
    counts_up = array.shape[-1] > _SHORTEST_COUNT and bool((np.diff(array) == 1).all())
    return array.dtype.kind == "i" and (counts_up or "position" in name.lower())


def stated_sizes(inputs: Inputs, shapes: Shapes, part: str) -> dict[Axis, int]:
    """Check one part of a stated profile. A size given for a named dimension holds for every input that has it."""
    sizes: dict[Axis, int] = {}
    by_symbol: dict[int | str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            known = f"the model's inputs are {', '.join(inputs)}.{suggestion(name, inputs)}"
            raise InputError(f"The {part} shapes name {name!r}, but {known}")
        if not inputs[name].accepts(shape):
            raise InputError(
                f"The {part} shape of {name!r} is {format_shape(shape)}, but the model takes"
                f" {format_shape(inputs[name].dims)}. Only its dynamic dimensions can vary."
            )
        size = math.prod(shape) * inputs[name].dtype.itemsize
        require_at_most(size, SAMPLE_BYTES, f"The {part} shape of {name!r}", "bytes", "Narrow the range.")
        sizes |= {(name, axis): size for axis, size in enumerate(shape)}
        by_symbol |= {dim: size for dim, size in zip(inputs[name].dims, shape, strict=True) if dim != UNNAMED}
    dims = {(name, axis): dim for name, spec in inputs.items() for axis, dim in enumerate(spec.dims)}
    shared = {axis: by_symbol[dim] for axis, dim in dims.items() if dim in by_symbol}
    return shared | sizes


def settle_profile(inputs: Inputs, stated: Profile, samples: Mapping[str, Tensors]) -> Profile:
    """Fill in what is not stated: min and max are the samples' extremes, and opt is their commonest shape."""
    low, usual, high = (stated_sizes(inputs, shapes, part) for part, shapes in stated.parts().items())
    axes = [(name, axis) for name, spec in inputs.items() for axis in range(len(spec.dims))]
    seen = [tuple(sample[name].shape[axis] for name, axis in axes) for sample in samples.values()]
    columns = dict(zip(axes, zip(*seen, strict=True), strict=True))
    counts = Counter(seen)
    commonest = dict(zip(axes, max(counts, key=lambda sizes: (counts[sizes], sum(sizes))), strict=True))

    sums = _sums(columns) | _mask_lengths(inputs, columns)
    opt = commonest | usual
    opt |= {total: usual.get(total, opt[first] + opt[second]) for total, (first, second) in sums.items()}
    least = {axis: min(*columns[axis], opt[axis]) for axis in axes} | low
    most = {axis: max(*columns[axis], opt[axis]) for axis in axes} | high
    for total, (first, second) in sums.items():
        for sizes, given in ((least, low), (most, high)):
            sizes[total] = given.get(total, sizes[first] + sizes[second])

    def shapes(sizes: dict[Axis, int]) -> Shapes:
        return {name: tuple(sizes[name, axis] for axis in range(len(spec.dims))) for name, spec in inputs.items()}

    seen_and_stated = {axis: (*columns[axis], least[axis], opt[axis], most[axis]) for axis in axes}
    unequal = tuple(sorted({*stated.unequal, *_unequal_names(inputs, seen_and_stated)}))
    profile = Profile(shapes(least), shapes(opt), shapes(most), unequal=unequal)
    profile.values.update(_shape_values(inputs, stated, samples, profile.opt))
    for label, sample in samples.items():
        remedy = "Widen the range with min_shapes and max_shapes, or remove the sample."
        _require_within(profile, shapes_of(sample), f"sample {label}", remedy)
    _require_within(profile, profile.opt, "the opt shapes", "Keep min <= opt <= max in every dimension.")
    return profile


def _unequal_names(inputs: Inputs, columns: dict[Axis, Shape]) -> Iterator[str]:
    first: dict[str, Shape] = {}
    for (name, axis), sizes in columns.items():
        if isinstance(dim := inputs[name].dims[axis], str) and dim != UNNAMED and first.setdefault(dim, sizes) != sizes:
            yield dim


def _sums(columns: dict[Axis, tuple[int, ...]]) -> dict[Axis, tuple[Axis, Axis]]:
    """Dimensions that always equal the sum of two others, as a mask's length is past plus new."""
    varying = {sizes: axis for axis, sizes in columns.items() if len(set(sizes)) > 1}
    totals = {
        tuple(map(sum, zip(first, second, strict=True))): (varying[first], varying[second])
        for first, second in combinations(varying, 2)
    }
    return {axis: totals[sizes] for axis, sizes in columns.items() if sizes in totals and sizes in varying}


def _mask_lengths(inputs: Inputs, columns: dict[Axis, Shape]) -> dict[Axis, tuple[Axis, Axis]]:
    """The same for a decoder whose samples all have one length of cache, or all one new token."""
    lengths = [(name, axis) for name, axis in columns if axis and isinstance(inputs[name].dims[axis], str)]
    masks = [(name, axis) for name, axis in lengths if "mask" in name.lower() and axis + 1 == len(inputs[name].dims)]
    pasts = [axis for axis in lengths if is_cache(axis[0])]
    news = [axis for axis in lengths if not is_cache(axis[0]) and "mask" not in axis[0].lower()]
    return {
        mask: (past, new)
        for mask, past, new in product(masks, pasts, news)
        if columns[mask] == tuple(map(sum, zip(columns[past], columns[new], strict=True)))
        and inputs[mask[0]].dims[mask[1]] not in {inputs[new[0]].dims[new[1]]} - {UNNAMED}
    }


def _shape_values(
    inputs: Inputs, stated: Profile, samples: Mapping[str, Tensors], opt: Shapes
) -> Iterator[tuple[str, tuple[Shape, Shape, Shape]]]:
    """From the least to the largest in the samples. Opt is that of the sample that is timed, if there is one."""
    timed = next((sample for sample in samples.values() if shapes_of(sample) == opt), next(iter(samples.values())))
    for name in (name for name, spec in inputs.items() if spec.holds_shape):
        seen = np.array([*(sample[name].ravel() for sample in samples.values()), *stated.values.get(name, [])])
        low, usual, high = (tuple(row.tolist()) for row in (seen.min(axis=0), timed[name].ravel(), seen.max(axis=0)))
        yield name, (low, usual, high)


def _require_within(profile: Profile, shapes: Shapes, owner: str, remedy: str) -> None:
    for name, shape in shapes.items():
        low, high = profile.min[name], profile.max[name]
        if not all(least <= size <= most for least, size, most in zip(low, shape, high, strict=True)):
            span = f"{format_shape(low)} to {format_shape(high)}"
            raise InputError(f"{name!r} is {format_shape(shape)} in {owner}, outside its range of {span}. {remedy}")

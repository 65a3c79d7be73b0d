"""The magnitudes in every float tensor, from reductions added to the graph, so that no tensor is kept."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.graph.flat import flat
from precision_tuner.graph.gauges import Gauges
from precision_tuner.graph.model import RESHAPING_OPS, Array, Model, Tensors
from precision_tuner.graph.regions import is_square
from precision_tuner.graph.sessions import side_by_side
from precision_tuner.graph.surgery import Surgery, collector_paused
from precision_tuner.samples.probes import LOUDER

_SAME_VALUES = RESHAPING_OPS | {"Cast", "Transpose"}
_NEVER_NEGATIVE = frozenset({"Abs", "Relu", "Sigmoid", "Softmax", "Sqrt"})
_STEPS_BEFORE_A_DIVISOR = 4


@dataclass(frozen=True)
class Ranges:
    peak: dict[str, float]  # the largest finite magnitude
    least: dict[str, float]  # the smallest magnitude above zero, for divisors and what they are made from
    shapes: dict[str, tuple[int, ...]]  # on the first sample that computes the tensor
    loud: dict[str, float] = field(default_factory=dict)  # the peak to expect with louder inputs

    def only(self, keep: Callable[[str], bool]) -> "Ranges":
        parts = (self.peak, self.least, self.loud)
        peak, least, loud = ({name: size for name, size in part.items() if keep(name)} for part in parts)
        return Ranges(peak, least, self.shapes, loud)


def divisors(model: Model) -> dict[str, list[str]]:
    """The tensors in which a small value must not become zero, each with the nodes that would then go wrong."""
    found: dict[str, list[str]] = {}
    for node in model.float_nodes.values():
        has_fixed_power = node.op_type == "Pow" and node.input[1] in model.constants
        is_root_or_inverse = has_fixed_power and (model.values(node.input[1]) < 1).all()
        if node.op_type in ("Div", "Log", "Reciprocal", "Sqrt") or is_root_or_inverse:
            found.setdefault(node.input[1 if node.op_type == "Div" else 0], []).append(node.name)
    return found


def measure_ranges(
    model: Model,
    samples: Iterable[Callable[[], Tensors]],
    masked: Collection[str] = (),
    quiet_and_loud: Iterable[tuple[int, Tensors]] = (),
) -> Ranges:
    """`samples` each load one. `masked` are the tensors that carry huge mask fills.

    `quiet_and_loud` are the positions of samples, each with a louder form of it, which show how much a tensor grows.
    A tensor of a body that never runs has no range.
    """
    watched = _near_divisors(model := flat(model))
    probed, gauges, probes = _add_probes(model, watched, masked)
    runner = Fp32Runner(probed, fold=False)

    def measure(load: Callable[[], Tensors]) -> Ranges:
        results, inputs = gauges.read(runner.run(sample := load())), list(filter(model.is_float, model.inputs))
        peak = {name: _peak(sample[name]) for name in inputs}
        for name, ends in probes.peak.items():
            if sizes := [abs(float(results[end])) for end in ends if end in results]:
                peak[name] = max(filter(math.isfinite, sizes), default=0.0)
        for name, source in probes.aliases.items():
            if (size := peak.get(source, weights.peak.get(source))) is not None:
                peak[name] = size
        least = {name: _least(sample[name]) for name in watched.intersection(inputs)}
        least |= {name: _least(results[probe]) for name, probe in probes.least.items() if probe in results}
        shapes = fixed | {name: sample[name].shape for name in inputs}
        shapes |= {name: tuple(results[probe].tolist()) for name, probe in probes.shape.items() if probe in results}
        return Ranges(peak, least, shapes)

    weights = _ranges_of_weights(model, watched)
    fixed = {name: tuple(filter(None, dims)) for name, dims in model.dims.items() if all(dims) and model.is_float(name)}
    each = side_by_side(measure, samples)
    ranges = reduce(_both, each, weights)
    for position, loud in quiet_and_loud:
        with suppress(Exception):  # the model may not take it, as with an index that leaves its table
            quiet, found = each[position].peak, measure(loud.copy)
            ranges.least.update(_both(ranges, found).least)  # as where a Softmax grows sharper
            left_behind = {name: LOUDER * peak for name, peak in quiet.items()}  # if it takes another branch
            for name, peak in (left_behind | found.peak).items():
                growth = min(peak / (quiet.get(name) or math.inf), LOUDER**2)
                ranges.loud[name] = max(peak, growth * ranges.peak.get(name, 0), ranges.loud.get(name, 0))
    return ranges


def _ranges_of_weights(model: Model, watched: set[str]) -> Ranges:
    names = list(filter(model.is_float, model.constants))
    peak = {name: max(map(_peak, model.chunks(name)), default=0) for name in names}
    least = {name: min(map(_least, model.chunks(name)), default=math.inf) for name in watched.intersection(names)}
    return Ranges(peak, least, {name: tuple(tensor.dims) for name, tensor in model.constants.items()})


def _both(first: Ranges, second: Ranges) -> Ranges:
    def merged(pick: Callable[..., float], one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
        return one | {name: pick(size, one.get(name, size)) for name, size in other.items()}

    peak, least = merged(max, first.peak, second.peak), merged(min, first.least, second.least)
    return Ranges(peak, least, second.shapes | first.shapes)


def _peak(values: Array) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))


def _least(values: Array) -> float:
    return float(np.min(np.abs(values), where=(values != 0) & np.isfinite(values), initial=np.inf))


def _near_divisors(model: Model) -> set[str]:
    watched = frontier = set(filter(model.is_float, divisors(model)))
    for _ in range(_STEPS_BEFORE_A_DIVISOR):
        producers = [model.producers[name] for name in frontier if name in model.producers]
        frontier = {name for node in producers for name in node.input if model.is_float(name)}
        watched = watched | frontier
    return watched


@dataclass(frozen=True)
class _Probes:
    """The gauges added for each tensor."""

    peak: dict[str, list[str]] = field(default_factory=dict)
    least: dict[str, str] = field(default_factory=dict)
    shape: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # tensors that hold another's values need no peak


@collector_paused()
def _add_probes(model: Model, watched: set[str], masked: Collection[str]) -> tuple[Model, Gauges, _Probes]:
    surgery, probes = Surgery(model, short_names=True), _Probes()
    add, zero, infinity = surgery.add, surgery.constant("zero", 0), surgery.constant("infinity", np.inf)
    gauges, tensors = Gauges(surgery), surgery.tensors()
    for name, node in model.producers.items():
        if not model.is_float(name):
            continue
        graph = surgery.home_of(tensor := tensors[name])
        if graph is not surgery.graph or None in model.dims.get(name, (None,)):  # bodies may declare stale sizes
            probes.shape[name] = gauges.shape(tensor, graph)
        if node.op_type in _SAME_VALUES and model.is_float(node.input[0]) and name not in watched:
            probes.aliases[name] = node.input[0]
            continue
        # Two huge fills add up to -inf, which would hide one alone.
        finite = add("Where", add("Less", add("Abs", tensor), infinity), tensor, zero) if name in masked else tensor
        probes.peak[name] = [gauges.highest(add("ReduceMax", finite, keepdims=0), graph)]
        # Two reductions, since the -inf of a mask would hide the peak of an absolute value.
        if is_signed := node.op_type not in _NEVER_NEGATIVE and not is_square(model, node):
            probes.peak[name].append(gauges.lowest(add("ReduceMin", finite, keepdims=0), graph))
        if name in watched:
            size = add("Abs", tensor) if is_signed else tensor
            above_zero = add("Where", add("Greater", size, zero), size, infinity)
            probes.least[name] = gauges.lowest(add("ReduceMin", above_zero, keepdims=0), graph)
    return gauges.finish(), gauges, probes

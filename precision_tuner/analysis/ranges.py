"""The magnitudes in every float tensor, from reductions added to the graph, so that no tensor is kept."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from precision_tuner.accuracy.fp32 import Fp32Runner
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
    shapes: dict[str, tuple[int, ...]]  # on the first sample
    inside: dict[str, float]  # the peak within each If, Loop and Scan, by node
    loud: dict[str, float] = field(default_factory=dict)  # the peak to expect with louder inputs

    def only(self, keep: Callable[[str], bool]) -> "Ranges":
        parts = (self.peak, self.least, self.loud)
        peak, least, loud = ({name: size for name, size in part.items() if keep(name)} for part in parts)
        return Ranges(peak, least, self.shapes, self.inside, loud)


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
    quiet_and_loud: tuple[int, Tensors] | None = None,
) -> Ranges:
    """`samples` each load one. `masked` are the tensors that carry huge mask fills.

    `quiet_and_loud` are the position of a sample and a louder form of it, which show how much each tensor grows.
    """
    watched = _near_divisors(model)
    probed, probes = _add_probes(model, watched, masked)
    runner = Fp32Runner(probed, fold=False)

    def measure(load: Callable[[], Tensors]) -> Ranges:
        results, inputs = runner.run(sample := load()), list(filter(model.is_float, model.inputs))
        peak = {name: _peak(sample[name]) for name in inputs}
        for name, ends in probes.peak.items():
            peak[name] = max(filter(math.isfinite, (abs(float(results[end])) for end in ends)), default=0.0)
        for name, source in probes.aliases.items():
            peak[name] = peak.get(source, weights.peak.get(source, 0))
        least = {name: _least(sample[name]) for name in watched.intersection(inputs)}
        least |= {name: _least(results[probe]) for name, probe in probes.least.items()}
        shapes = fixed | {name: sample[name].shape for name in inputs}
        shapes |= {name: tuple(results[probe].tolist()) for name, probe in probes.shape.items()}
        return Ranges(peak, least, shapes, {name: _peak(results[probe]) for name, probe in probes.inside.items()})

    weights = _ranges_of_weights(model, watched)
    fixed = {name: tuple(filter(None, dims)) for name, dims in model.dims.items() if all(dims) and model.is_float(name)}
    each = side_by_side(measure, samples)
    ranges = reduce(_both, each, weights)
    if quiet_and_loud is not None:
        position, loud = quiet_and_loud
        with suppress(Exception):  # the model may not take it, as with an index that leaves its table
            found = measure(lambda: loud)
            ranges.least.update(_both(ranges, found).least)  # as where a Softmax grows sharper
            for name, peak in found.peak.items():
                growth = min(peak / (each[position].peak[name] or math.inf), LOUDER**2)
                ranges.loud[name] = max(peak, growth * ranges.peak[name])
    return ranges


def _ranges_of_weights(model: Model, watched: set[str]) -> Ranges:
    names = list(filter(model.is_float, model.constants))
    peak = {name: max(map(_peak, model.chunks(name)), default=0) for name in names}
    least = {name: min(map(_least, model.chunks(name)), default=math.inf) for name in watched.intersection(names)}
    return Ranges(peak, least, {name: tuple(tensor.dims) for name, tensor in model.constants.items()}, {})


def _both(first: Ranges, second: Ranges) -> Ranges:
    def merged(pick: Callable[..., float], one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
        return one | {name: pick(size, one.get(name, size)) for name, size in other.items()}

    peak, inside = merged(max, first.peak, second.peak), merged(max, first.inside, second.inside)
    return Ranges(peak, merged(min, first.least, second.least), second.shapes | first.shapes, inside)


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
    """The outputs added for each tensor."""

    peak: dict[str, list[str]] = field(default_factory=dict)
    least: dict[str, str] = field(default_factory=dict)
    shape: dict[str, str] = field(default_factory=dict)
    inside: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # tensors that hold another's values need no peak


@collector_paused()
def _add_probes(model: Model, watched: set[str], masked: Collection[str]) -> tuple[Model, _Probes]:
    surgery, probes = Surgery(model, short_names=True), _Probes()
    add, zero, infinity = surgery.add, surgery.constant("zero", 0), surgery.constant("infinity", np.inf)

    def probe(op: str, tensor: gs.Tensor) -> str:
        return surgery.expose(add(op, tensor, keepdims=0))

    for node in surgery.nodes.values():
        if node.name in model.float_nodes and any(node.subgraphs()):
            probes.inside[node.name] = surgery.expose(_probe_bodies(surgery, node, zero))
        for name, tensor in [(one.name, one) for one in node.outputs if model.is_float(one.name)]:
            if None in model.dims.get(name, (None,)):
                probes.shape[name] = surgery.expose(add("Shape", tensor))
            if node.op in _SAME_VALUES and model.is_float(node.inputs[0].name) and name not in watched:
                probes.aliases[name] = node.inputs[0].name
                continue
            # Two huge fills add up to -inf, which would hide one alone.
            finite = add("Where", add("Less", add("Abs", tensor), infinity), tensor, zero) if name in masked else tensor
            # Two reductions, since the -inf of a mask would hide the peak of an absolute value.
            is_signed = node.op not in _NEVER_NEGATIVE and not is_square(model, model.nodes[node.name])
            probes.peak[name] = [probe(op, finite) for op in ("ReduceMax", "ReduceMin")[: 1 + is_signed]]
            if name in watched:
                size = add("Abs", tensor) if is_signed else tensor
                probes.least[name] = probe("ReduceMin", add("Where", add("Greater", size, zero), size, infinity))
    return surgery.finish(), probes


def _probe_bodies(surgery: Surgery, node: gs.Node, zero: gs.Tensor) -> gs.Tensor:
    """Give the node one more output, which holds the largest magnitude in each run of a body."""
    for body in node.subgraphs():
        with surgery.inside(body):
            watched = [one for inner in body.nodes for one in inner.outputs if surgery.model.is_float(one.name)]
            watched += [_probe_bodies(surgery, inner, zero) for inner in body.nodes if any(inner.subgraphs())]
            peak = surgery.add("Identity", zero)
            for tensor in watched:
                peak = surgery.add("Max", surgery.add("ReduceMax", surgery.add("Abs", tensor), keepdims=0), peak)
        peak.dtype, peak.shape = TensorProto.FLOAT, []
        body.outputs.append(peak)
    for name in node.attrs.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attrs[name].append(0)
    node.outputs.append(surgery.variable(f"{node.name}/peak"))
    return node.outputs[-1]

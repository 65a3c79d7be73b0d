"""The magnitudes in every float tensor, from reductions added to the graph, so that no tensor is kept."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import RESHAPING_OPS, Array, Model, Tensors, subgraphs

_SAME_VALUES = RESHAPING_OPS | {"Cast", "Transpose"}
_STEPS_BEFORE_A_DIVISOR = 4


@dataclass(frozen=True)
class Ranges:
    peak: dict[str, float]  # the largest finite magnitude
    least: dict[str, float]  # the smallest magnitude above zero, for divisors and what they are made from
    shapes: dict[str, tuple[int, ...]]  # on the first sample
    inside: dict[str, float]  # the peak within each If, Loop and Scan, by node

    def only(self, keep: Callable[[str], bool]) -> "Ranges":
        peak, least = ({name: size for name, size in part.items() if keep(name)} for part in (self.peak, self.least))
        return Ranges(peak, least, self.shapes, self.inside)


def divisors(model: Model) -> dict[str, list[str]]:
    """The tensors in which a small value must not become zero, each with the nodes that would then go wrong."""
    found: dict[str, list[str]] = {}
    for node in model.float_nodes.values():
        is_root_or_inverse = (
            node.op_type == "Pow" and node.input[1] in model.constants and (model.values(node.input[1]) < 1).all()
        )
        if node.op_type in ("Div", "Log", "Reciprocal", "Sqrt") or is_root_or_inverse:
            found.setdefault(node.input[1 if node.op_type == "Div" else 0], []).append(node.name)
    return found


def measure_ranges(model: Model, samples: Iterable[Tensors], masked: Collection[str] = ()) -> Ranges:
    """`masked` are the tensors that carry huge mask fills."""
    watched = _near_divisors(model)
    probed, probes = _add_probes(model, watched, masked)
    ranges = Ranges({}, {}, {name: tuple(tensor.dims) for name, tensor in model.constants.items()}, {})

    def note(tensor: str, for_peak: list[Array], for_least: list[Array]) -> None:
        ranges.peak[tensor] = max([ranges.peak.get(tensor, 0.0), *map(_peak, for_peak)])
        if tensor in watched:
            ranges.least[tensor] = min([ranges.least.get(tensor, math.inf), *map(_least, for_least)])

    for name in filter(model.is_float, model.constants):
        for chunk in model.chunks(name):
            note(name, [chunk], [chunk])
    runner = Fp32Runner(probed, fold=False)
    for sample in samples:
        results = runner.run(sample)
        for name in filter(model.is_float, model.inputs):
            note(name, [sample[name]], [sample[name]])
            ranges.shapes.setdefault(name, sample[name].shape)
        for name, extremes in probes.peak.items():
            note(name, [results[probe] for probe in extremes], [results[probe] for probe in probes.least.get(name, [])])
        for name, probe in probes.inside.items():
            ranges.inside[name] = max(ranges.inside.get(name, 0), _peak(results[probe]))
        for name, probe in probes.shape.items():
            ranges.shapes.setdefault(name, tuple(results[probe].tolist()))
    for name, source in probes.aliases.items():
        ranges.peak[name] = ranges.peak[source]
    return ranges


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
    least: dict[str, list[str]] = field(default_factory=dict)
    shape: dict[str, str] = field(default_factory=dict)
    inside: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # tensors that hold another's values need no peak


def _add_probes(model: Model, watched: set[str], masked: Collection[str]) -> tuple[Model, _Probes]:
    editor, probes = Editor(model), _Probes()
    zero = editor.add_constant("zero", np.array(0, np.float32))
    infinity = editor.add_constant("infinity", np.array(np.inf, np.float32))

    def probe(op: str, tensor: str, **attributes: int) -> str:
        editor.expose(output := editor.add(op, [tensor], None, **attributes))
        return output

    for node in model.nodes.values():
        copy = editor.keep(node)
        if node.name in model.float_nodes and subgraphs(node):
            probes.inside[node.name] = _probe_bodies(editor, copy, zero)
            editor.expose(probes.inside[node.name])
        for tensor in filter(model.is_float, node.output):
            probes.shape[tensor] = probe("Shape", tensor)
            if node.op_type in _SAME_VALUES and model.is_float(node.input[0]) and tensor not in watched:
                probes.aliases[tensor] = node.input[0]
                continue
            # Two reductions, since the -inf of a mask would hide the peak of an absolute value.
            finite = tensor
            if tensor in masked:  # two huge fills add up to -inf, which would hide one alone
                finite = editor.add(
                    "Where", [editor.add("Less", [editor.add("Abs", [tensor]), infinity]), tensor, zero]
                )
            probes.peak[tensor] = [probe(op, finite, keepdims=0) for op in ("ReduceMax", "ReduceMin")]
            if tensor in watched:
                magnitude = editor.add("Abs", [tensor])
                above_zero = editor.add("Where", [editor.add("Greater", [magnitude, zero]), magnitude, infinity])
                probes.least[tensor] = [probe("ReduceMin", above_zero, keepdims=0)]
    return editor.finish(), probes


def _probe_bodies(editor: Editor, node: NodeProto, zero: str) -> str:
    """Give the node one more output, which holds the largest magnitude in each run of a body."""
    for body in subgraphs(node):
        with editor.inside(body):
            peak = editor.add("Identity", [zero])
            for inner in body.node:
                copy, watched = editor.keep(inner), list(filter(editor.model.is_float, inner.output))
                watched += [_probe_bodies(editor, copy, zero)] if subgraphs(inner) else []
                for tensor in watched:
                    peak = editor.add("Max", [editor.add("ReduceMax", [editor.add("Abs", [tensor])], keepdims=0), peak])
            body.output.append(onnx.helper.make_tensor_value_info(peak, TensorProto.FLOAT, []))
    for entry in node.attribute:
        if entry.name in ("scan_output_axes", "scan_output_directions"):
            entry.ints.append(0)
    node.output.append(editor.names.fresh(f"{node.name}/peak"))
    return node.output[-1]

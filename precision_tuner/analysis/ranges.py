"""The magnitudes in every float tensor, from reductions added to the graph, so that no tensor is kept."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import RESHAPING_OPS, Array, Model, Tensors

_SAME_VALUES = RESHAPING_OPS | {"Cast", "Transpose"}
_STEPS_BEFORE_A_DIVISOR = 4


@dataclass(frozen=True)
class Ranges:
    peak: dict[str, float]  # the largest finite magnitude
    least: dict[str, float]  # the smallest magnitude above zero, for divisors and what they are made from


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


def measure_ranges(model: Model, samples: Iterable[Tensors]) -> Ranges:
    watched = _near_divisors(model)
    probed, peak_probes, least_probes, aliases = _add_probes(model, watched)
    ranges = Ranges({}, {})

    def note(tensor: str, for_peak: list[Array], for_least: list[Array]) -> None:
        ranges.peak[tensor] = max([ranges.peak.get(tensor, 0.0), *map(_peak, for_peak)])
        if tensor in watched:
            ranges.least[tensor] = min([ranges.least.get(tensor, math.inf), *map(_least, for_least)])

    for name in filter(model.is_float, model.constants):
        values = [model.values(name)]
        note(name, values, values)
    runner = Fp32Runner(probed)
    for sample in samples:
        results = runner.run(sample)
        for name in filter(model.is_float, model.inputs):
            note(name, [sample[name]], [sample[name]])
        for name, probes in peak_probes.items():
            note(name, [results[probe] for probe in probes], [results[probe] for probe in least_probes.get(name, [])])
    for name, source in aliases.items():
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


def _add_probes(
    model: Model, watched: set[str]
) -> tuple[Model, dict[str, list[str]], dict[str, list[str]], dict[str, str]]:
    editor = Editor(model)
    zero = editor.add_constant("zero", np.array(0, np.float32))
    infinity = editor.add_constant("infinity", np.array(np.inf, np.float32))
    peak_probes, least_probes, aliases = {}, {}, {}
    for node in model.nodes.values():
        editor.keep(node)
        for tensor in filter(model.is_float, node.output):
            if node.op_type in _SAME_VALUES and model.is_float(node.input[0]) and tensor not in watched:
                aliases[tensor] = node.input[0]
                continue
            # Two reductions, since the -inf of a mask would hide the peak of an absolute value.
            peak_probes[tensor] = [editor.add(op, [tensor], keepdims=0) for op in ("ReduceMax", "ReduceMin")]
            if tensor in watched:
                magnitude = editor.add("Abs", [tensor])
                above_zero = editor.add("Where", [editor.add("Greater", [magnitude, zero]), magnitude, infinity])
                least_probes[tensor] = [editor.add("ReduceMin", [above_zero], keepdims=0)]
    for probes in [*peak_probes.values(), *least_probes.values()]:
        for probe in probes:
            editor.expose(probe)
    return editor.finish(), peak_probes, least_probes, aliases

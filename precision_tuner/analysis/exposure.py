"""The pins that the samples pass without, but that louder or quieter inputs need."""

import math
import sys
from collections.abc import Iterator, Set

import numpy as np
from onnx import NodeProto

from precision_tuner.analysis.hazards import describe, nodes_touching, reach_of, short_number
from precision_tuner.analysis.ranges import Ranges, divisors
from precision_tuner.formats.plan import Edit, PinGroup
from precision_tuner.formats.precisions import FP16_MAX
from precision_tuner.graph.model import MOVEMENT_OPS, Model, attribute
from precision_tuner.graph.regions import Regions, is_square
from precision_tuner.rewrites.equalise import factors, nodes_around
from precision_tuner.samples.probes import LOUDER

_SUMS = frozenset({"CumSum", "ReduceL1", "ReduceSum"})
_KEEP_A_FLOOR = MOVEMENT_OPS | {"Abs", "Add", "Cast", "Clip", "Max", "ReduceMean", "ReduceSum", "Sum"}
_MOST_STEPS_FROM_AN_EPSILON = 8
_LOST = 2.0**-21  # below this, fp16 changes a value by up to 6% or more
_LEAST_DIVISOR = 2 / FP16_MAX  # a builder may divide by multiplying with the reciprocal
_LARGEST_EPSILON = 1e-2
_SCORES_AND_BOUNDS = frozenset({"Clip", "Max", "Min", "Sigmoid", "Softmax", "Tanh"})
_SHIFTS = frozenset({"Add", "Clip", "Max", "Min", "Sub"})


def headroom_pins(model: Model, regions: Regions, ranges: Ranges, taken: Set[str]) -> list[PinGroup]:
    """What a louder input overflows: as measured, and by rule for squares and sums, which token ids never make loud."""
    risks = [
        (reach, describe(model, tensor), nodes_touching(model, tensor))
        for tensor in ranges.peak.keys() - model.constants.keys()
        if (reach := max(ranges.loud.get(tensor, 0), ranges.peak[tensor] * _growth(model, tensor))) > FP16_MAX
    ]
    sums = {name: _inner_sum_of_squares(node, ranges) * LOUDER**2 for name, node in model.float_nodes.items()}
    for name in (name for name, reach in sums.items() if reach > FP16_MAX):
        risks.append((sums[name], f"the sum of squares in {model.nodes[name].op_type}", {name}))
    if not risks:
        return []
    reach, subject, _ = max(risks, key=lambda risk: (not risk[2] <= taken, *risk[:2]))
    why = f"headroom: with inputs {LOUDER} times as large, {subject} reaches {short_number(reach)}"
    return [PinGroup(regions.with_whole_norms(name for *_, nodes in risks for name in nodes), why, guard="headroom")]


def equalising_pins(model: Model, ranges: Ranges, edit: Edit) -> PinGroup | None:
    """If its factors use up the headroom. Any channel may hold the peak, as far as the ranges tell."""
    nodes = frozenset(nodes_around(model, edit.target))
    scaled = [one.output[0] for one in model.upstream([edit.target], lambda node: node.name in nodes)]
    if max(reach_of(ranges, name) for name in scaled) * factors(edit).max() <= FP16_MAX:
        return None
    return PinGroup(nodes, f"headroom: `equalise` may take {edit.target} beyond fp16", guard="headroom")


def chunking_pins(model: Model, ranges: Ranges, name: str) -> PinGroup | None:
    """If the chunks of a Conv could leave fp16's range. They may cancel, so its result says nothing about them."""
    source, weights, *bias = filter(None, model.nodes[name].input)
    gain, offset = np.abs(model.values(weights)).sum(axis=(1, 2)), sum(np.abs(model.values(one)) for one in bias)
    if np.max(reach_of(ranges, source) * gain + offset) <= FP16_MAX:
        return None
    return PinGroup(
        frozenset({name}), "headroom: `chunk_kernels` may take its partial sums beyond fp16", guard="headroom"
    )


def _growth(model: Model, tensor: str, seen: Set[str] = frozenset()) -> int:
    if (node := model.producers.get(tensor)) is None:
        return 1
    if is_square(model, node) or node.op_type == "ReduceSumSquare":
        return LOUDER**2
    if node.op_type not in _SUMS:
        return 1
    origins = (model.producers.get(name) for name in model.origins(node.input[0]))
    summed = [one.output[0] for one in origins if one and one.name not in seen]  # a loop may sum its own sum
    return max([LOUDER, *(_growth(model, name, {*seen, node.name}) for name in summed)])


def _inner_sum_of_squares(node: NodeProto, ranges: Ranges) -> float:
    """For the operators that TensorRT spells out. A bound will do, since they are cheap to pin."""
    if node.op_type == "ReduceL2":
        return ranges.peak.get(node.output[0], 0) ** 2
    if node.op_type == "LpNormalization" and (shape := ranges.shapes.get(node.input[0])):
        return ranges.peak.get(node.input[0], 0) ** 2 * shape[attribute(node, "axis", -1)]
    return 0


def epsilon_pins(model: Model, regions: Regions, fused: Set[str], taken: Set[str]) -> list[PinGroup]:
    """From each epsilon to the division or logarithm that it protects, if fp16 loses it or cannot invert it."""
    readers, nodes, sizes = divisors(model), set(), []

    def follow(node: NodeProto, epsilon: float, floor: float, path: list[str]) -> None:
        path = [*path, node.name]
        for reader in model.consumers(node.output[0]) if len(path) < _MOST_STEPS_FROM_AN_EPSILON else ():
            after = _floor_after(model, reader, floor)
            if reader.name in readers.get(node.output[0], ()) and (after is None or after > 1):
                is_inverted = reader.op_type != "Log" and (after or 1 / floor) > 1 / _LEAST_DIVISOR
                if is_inverted or epsilon < _LOST:
                    sizes.append(({*path, reader.name} <= taken, epsilon))
                    nodes.update([*path, reader.name])
                    nodes.update(nodes_touching(model, reader.output[0]) if is_inverted and after else ())
            elif after is not None:
                follow(reader, epsilon, max(after, sys.float_info.min), path)

    for node, epsilon in _epsilons(model):
        if node.name not in fused:
            follow(node, epsilon, epsilon, [])
    if not sizes:
        return []
    why = f"epsilon: {short_number(min(sizes)[1])} guards against zero, and fp16 loses it or its reciprocal"
    return [PinGroup(regions.with_whole_norms(nodes & model.float_nodes.keys()), why, guard="epsilon")]


def _epsilons(model: Model) -> Iterator[tuple[NodeProto, float]]:
    """The nodes that read a tiny constant, each with it."""
    for node in [*model.float_nodes_of(_KEEP_A_FLOOR), *model.links.values()]:
        yield from ((node, value) for value in _scalars(model, node) if 0 < value <= _LARGEST_EPSILON)


def _scalars(model: Model, node: NodeProto) -> list[float]:
    constants = [name for name in node.input if name in model.constants and model.is_float(name)]
    values = [model.values(name).item() for name in constants if math.prod(model.constants[name].dims) == 1]
    return [*values, attribute(node, "min", 0), attribute(node, "max", 0)]


def absorbed_epsilon_pins(model: Model, regions: Regions) -> list[PinGroup]:
    """An epsilon that rounding absorbs before a Sub leaves it as a divisor, as in log(1 - min(p, 0.9999))."""
    readers, nodes = divisors(model), set[str]()

    def holds_one(node: NodeProto) -> bool:
        gaps = [abs(1 - abs(value)) for value in _scalars(model, node)]
        added = map(abs, _scalars(model, node)) if node.op_type in ("Add", "Sub") else ()
        return node.op_type in _SHIFTS and any(0 < gap <= _LARGEST_EPSILON for gap in [*gaps, *added])

    for node in model.float_nodes_of({"Sub"}):
        before = [node, *model.sources(node)]
        reached = model.downstream(node.output, MOVEMENT_OPS | {"Cast"}) | {*node.output}
        dividing = [name for tensor in reached for name in readers.get(tensor, ())]
        if dividing and (holders := [step.name for step in before if holds_one(step)]):
            scores = model.upstream(node.input, lambda step: step.op_type in _SCORES_AND_BOUNDS)
            nodes.update(step.name for step in scores)
            nodes.update(dividing, holders, (model.producers[one].name for one in reached))
    why = "epsilon: rounding would absorb it before a subtraction, and leave a divisor of zero"
    return [PinGroup(regions.with_whole_norms(nodes & model.float_nodes.keys()), why, guard="epsilon")]


def _floor_after(model: Model, node: NodeProto, floor: float) -> float | None:
    """What a node makes of an epsilon that is all that it reads."""
    if node.op_type == "Pow" and node.input[1] in model.constants:
        return float(np.power(floor, model.values(node.input[1]).min(), dtype=np.float64))
    by_op = {"Sqrt": math.sqrt(floor), "Reciprocal": 1 / floor}
    is_one_over = node.op_type == "Div" and node.input[0] in model.constants
    return floor if node.op_type in _KEEP_A_FLOOR else 1 / floor if is_one_over else by_op.get(node.op_type)

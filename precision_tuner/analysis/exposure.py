"""The pins that the samples pass without, but that louder, quieter or more confident inputs need."""

import math
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from precision_tuner.analysis.hazards import FP16_MAX, describe, nodes_touching, short_number
from precision_tuner.analysis.ranges import Ranges, divisors
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, Model, attribute
from precision_tuner.graph.norms import is_square
from precision_tuner.graph.regions import Regions
from precision_tuner.plan import PinGroup
from precision_tuner.samples.probes import LOUDER

_SUMS = frozenset({"CumSum", "ReduceL1", "ReduceSum"})
_KEEP_A_FLOOR = MOVEMENT_OPS | {"Abs", "Add", "Cast", "Clip", "Max", "ReduceMean", "ReduceSum", "Sum"}
_MOST_STEPS_FROM_AN_EPSILON = 8
_LOST = 2.0**-21  # below this, fp16 changes a value by up to 6% or more
_LEAST_DIVISOR = 2 / FP16_MAX  # a builder may divide by multiplying with the reciprocal
_SATURATING_LOGIT = {"Sigmoid": 4.0, "Softmax": 4.0, "Tanh": 2.0}  # from here, fp16's steps are 3% of what is left to 1
_RANKING_OPS = frozenset({"ArgMax", "ArgMin", "NonMaxSuppression", "TopK"})
_KEEP_THE_ORDER = MOVEMENT_OPS | {"Cast", "Neg", "ReduceMax", "ReduceMin", "TopK"}


def headroom_pins(model: Model, regions: Regions, ranges: Ranges) -> list[PinGroup]:
    """What a louder input overflows: as measured, and by rule for squares and sums, which token ids never make loud."""
    risks = [
        (reach, describe(model, tensor), nodes_touching(model, tensor))
        for tensor in ranges.peak.keys() - model.constants.keys()
        if (reach := max(ranges.loud.get(tensor, 0), ranges.peak[tensor] * _growth(model, tensor))) > FP16_MAX
    ]
    risks += [
        (reach, f"the sum of squares in {node.op_type}", {name})
        for name, node in model.float_nodes.items()
        if (reach := _inner_sum_of_squares(node, ranges) * LOUDER**2) > FP16_MAX
    ]
    if not risks:
        return []
    reach, subject, _ = max(risks, key=lambda risk: risk[:2])
    why = f"headroom: with inputs {LOUDER} times as large, {subject} reaches {short_number(reach)}"
    return [PinGroup(regions.with_whole_norms(name for *_, nodes in risks for name in nodes), why, guard="headroom")]


def _growth(model: Model, tensor: str) -> int:
    if (node := model.producers.get(tensor)) is None:
        return 1
    if is_square(model, node) or node.op_type == "ReduceSumSquare":
        return LOUDER**2
    return max(LOUDER, _growth(model, node.input[0])) if node.op_type in _SUMS else 1


def _inner_sum_of_squares(node: NodeProto, ranges: Ranges) -> float:
    """For the operators that TensorRT spells out. A bound will do, since they are cheap to pin."""
    if node.op_type == "ReduceL2":
        return ranges.peak.get(node.output[0], 0) ** 2
    if node.op_type == "LpNormalization" and (shape := ranges.shapes.get(node.input[0])):
        return ranges.peak.get(node.input[0], 0) ** 2 * shape[attribute(node, "axis", -1)]
    return 0


def epsilon_pins(model: Model, regions: Regions, fused: frozenset[str]) -> list[PinGroup]:
    """From each epsilon to the division or logarithm that it protects, if fp16 loses it or cannot invert it."""
    readers, nodes, sizes = divisors(model), set(), []

    def follow(node: NodeProto, epsilon: float, floor: float, path: list[str]) -> None:
        path = [*path, node.name]
        for reader in model.consumers(node.output[0]) if len(path) < _MOST_STEPS_FROM_AN_EPSILON else ():
            after = _floor_after(model, reader, floor)
            if reader.name in readers.get(node.output[0], ()) and (after is None or after > 1):
                is_inverted = reader.op_type != "Log" and (after or 1 / floor) > 1 / _LEAST_DIVISOR
                if is_inverted or epsilon < _LOST:
                    sizes.append(epsilon)
                    nodes.update([*path, reader.name])
                    nodes.update(nodes_touching(model, reader.output[0]) if is_inverted and after else ())
            elif after is not None:
                follow(reader, epsilon, after, path)

    for node, epsilon in _epsilons(model):
        if node.name not in fused:
            follow(node, epsilon, epsilon, [])
    if not sizes:
        return []
    why = f"epsilon: {short_number(min(sizes))} guards against zero, and fp16 loses it or its reciprocal"
    return [PinGroup(regions.with_whole_norms(nodes & model.float_nodes.keys()), why, guard="epsilon")]


def _epsilons(model: Model) -> Iterator[tuple[NodeProto, float]]:
    """The nodes that read a tiny constant, each with it."""
    for node in model.float_nodes.values():
        if node.op_type in _KEEP_A_FLOOR:
            constants = [name for name in node.input if name in model.constants and model.is_float(name)]
            scalars = [model.values(name).item() for name in constants if math.prod(model.constants[name].dims) == 1]
            tiny = [value for value in [*scalars, attribute(node, "min", 0)] if 0 < value < _LEAST_DIVISOR]
            yield from ((node, value) for value in tiny)


def _floor_after(model: Model, node: NodeProto, floor: float) -> float | None:
    """What a node makes of an epsilon that is all that it reads."""
    if node.op_type == "Pow" and node.input[1] in model.constants:
        return float(np.power(floor, model.values(node.input[1]).min(), dtype=np.float64))
    by_op = {"Sqrt": math.sqrt(floor), "Reciprocal": 1 / floor}
    is_one_over = node.op_type == "Div" and node.input[0] in model.constants
    return floor if node.op_type in _KEEP_A_FLOOR else 1 / floor if is_one_over else by_op.get(node.op_type)


def saturation_pins(model: Model, ranges: Ranges) -> list[PinGroup]:
    """A last Sigmoid, Softmax or Tanh that rounds distinct scores to one value, with the way to their reader."""
    nodes = {
        name
        for node in model.float_nodes.values()
        if node.op_type in _SATURATING_LOGIT and ranges.peak.get(node.input[0], 0) > _SATURATING_LOGIT[node.op_type]
        if not any(reader.op_type in PRODUCT_OPS for reader in model.consumers(node.output[0]))
        for name in _way_to_a_ranking(model, node)
    }
    why = "saturation: fp16 would round distinct scores to the same value"
    return [PinGroup(frozenset(nodes & model.float_nodes.keys()), why, guard="saturation")]


def _way_to_a_ranking(model: Model, node: NodeProto) -> set[str]:
    """The nodes from this one to an output or a ranking that sees its scores in their order. Empty if none does."""
    found: set[str] = set()
    for reader in model.consumers(node.output[0]):
        is_affine = reader.op_type in ("Add", "Div", "Mul", "Sub") and not model.constants.keys().isdisjoint(
            reader.input
        )
        if reader.op_type in _RANKING_OPS:
            found.add(reader.name)
        if (is_affine or reader.op_type in _KEEP_THE_ORDER) and model.is_float(reader.output[0]):
            found |= _way_to_a_ranking(model, reader)
    return found | {node.name} if found or node.output[0] in model.outputs else set()

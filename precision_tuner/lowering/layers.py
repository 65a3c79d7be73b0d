"""Lower a plan to per-layer constraints, for the weakly typed builders of TensorRT 8.6 and 10.

The builder compiles a fused region once with fp32 and once with half precision as its default, and keeps the faster.
Inside it, Shuffle and Normalization layers always take that default. So asking either for fp32, or asking that of the
tensor that a Shuffle reads, leaves only the fp32 version, and asking them for half precision leaves only the other.
"""

from collections import defaultdict
from dataclasses import dataclass

from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import MOVEMENT_OPS, Model
from precision_tuner.lowering.free_layers import HALF_LAYERS, LAYER_KINDS, bound_precisions

_WIDEST_FIRST = ("fp32", None, "bf16", "fp16")


@dataclass(frozen=True)
class LayerLinks:
    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, node: NodeProto) -> "LayerLinks":
        return cls(node.name, LAYER_KINDS.get(node.op_type, ""), (*node.input,), (*node.output,))


@dataclass(frozen=True)
class Constraint:
    precision: Precision
    binds_outputs: bool = True


def layer_constraints(layers: list[LayerLinks], model: Model, plan: Plan, *, insist: bool) -> dict[int, Constraint]:
    """By position. Only with `insist` do the layers in the plan's default precision get one."""
    planned = _planned_precisions(layers, model := flat(model), plan)
    producers = {tensor: index for index, layer in enumerate(layers) for tensor in layer.outputs}
    convolved = {layer.inputs[0] for layer in layers if layer.kind == "CONVOLUTION"}
    moved = {name for node in model.nodes.values() if node.op_type in MOVEMENT_OPS for name in node.output}

    def must_stay_free(index: int, shuffle: LayerLinks) -> bool:
        source = producers.get(shuffle.inputs[0])
        if planned.get(index) != "fp32":
            return source is not None and planned.get(source) == "fp32"
        is_constant = source is not None and layers[source].kind == "CONSTANT"
        return not (is_constant or shuffle.outputs[0] in convolved or shuffle.outputs[0] in moved)

    free = {index for index, layer in enumerate(layers) if layer.kind == "SHUFFLE" and must_stay_free(index, layer)}
    read_freely = {layers[index].inputs[0] for index in free}

    def binds_outputs(layer: LayerLinks, precision: Precision) -> bool:
        changes_an_output = precision != "fp32" and any(map(model.is_result, layer.outputs))
        return not changes_an_output and (layer.kind == "CONSTANT" or read_freely.isdisjoint(layer.outputs))

    return {
        index: Constraint(precision, binds_outputs(layers[index], precision))
        for index, precision in planned.items()
        if index not in free and (precision != plan.default or (insist and layers[index].kind in HALF_LAYERS))
    }


def _planned_precisions(layers: list[LayerLinks], model: Model, plan: Plan) -> dict[int, Precision]:
    """For the layers of each node that `bound_precisions` has.

    The parser gives a node's name to one layer, and its output's name to one tensor. Its other layers (constants,
    broadcasts, steps of a composite operator) have unpredictable names, so they follow the layers that they feed.
    """
    bound, nodes = bound_precisions(model, plan), model.nodes.values()
    by_layer_name = {node.name: bound.get(node.name) for node in nodes}
    by_tensor_name = {name: bound.get(node.name) for node in nodes for name in node.output}
    precisions: dict[int, Precision] = {}
    read_in: dict[str, list[Precision | None]] = defaultdict(list)
    for index, layer in reversed(list(enumerate(layers))):
        claims = [by_tensor_name[tensor] for tensor in layer.outputs if tensor in by_tensor_name]
        claims += [by_layer_name[layer.name]] if layer.name in by_layer_name else []
        claims = claims or [precision for tensor in layer.outputs for precision in read_in[tensor]]
        precision = min(claims, key=_WIDEST_FIRST.index, default=None)
        for tensor in layer.inputs:
            read_in[tensor].append(precision)
        if precision is not None:
            precisions[index] = precision
    return precisions

"""Lower a plan to per-layer constraints, for the weakly typed builders of TensorRT 8.6 and 10.

The builder compiles a fused region once with fp32 and once with half precision as its default, and keeps the faster.
Inside it, Shuffle and Normalization layers always take that default. So asking either for fp32, or asking that of the
tensor that a Shuffle reads, leaves only the fp32 version, and asking them for half precision leaves only the other.
"""

from collections import defaultdict
from dataclasses import dataclass

from precision_tuner.formats.plan import Plan, Precision
from precision_tuner.graph.model import MOVEMENT_OPS, Model, with_inner_nodes
from precision_tuner.lowering.operators import QDQ_OPS, Slots, half_slots

_ALWAYS_HAVE_HALF_KERNELS = frozenset({
    "ACTIVATION", "CONVOLUTION", "ELEMENTWISE", "MATRIX_MULTIPLY", "NORMALIZATION", "REDUCE", "SHUFFLE", "SOFTMAX",
    "UNARY",
})  # fmt: skip

_WIDEST_FIRST = ("fp32", None, "bf16", "fp16")


@dataclass(frozen=True)
class LayerLinks:
    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Constraint:
    precision: Precision
    binds_outputs: bool = True


def can_insist_on_half(model: Model, plan: Plan) -> bool:
    """Whether the unpinned layers can be held to half precision too, which spares the builder the fp32 version."""
    moves_in_fp32 = any(model.nodes[name].op_type in MOVEMENT_OPS for name in plan.pinned & model.nodes.keys())
    return bool(plan.pinned) and not (moves_in_fp32 or plan.in_int8 or plan.in_bf16 or plan.accumulated)


def layer_constraints(layers: list[LayerLinks], model: Model, plan: Plan, *, insist: bool) -> dict[int, Constraint]:
    """By position. Only with `insist` do the layers in the plan's default precision get one."""
    planned = _planned_precisions(layers, model, plan)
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
    return {
        index: Constraint(precision, layers[index].kind == "CONSTANT" or read_freely.isdisjoint(layers[index].outputs))
        for index, precision in planned.items()
        if index not in free
        and (precision != plan.default or (insist and layers[index].kind in _ALWAYS_HAVE_HALF_KERNELS))
    }


def _planned_precisions(layers: list[LayerLinks], model: Model, plan: Plan) -> dict[int, Precision]:
    """For the layers of each node that is pinned or can run in half precision.

    The parser gives a node's name to one layer, and its output's name to one tensor. Its other layers (constants,
    broadcasts, steps of a composite operator) have unpredictable names, so they follow the layers that they feed.
    """
    by_layer_name: dict[str, Precision | None] = {}
    by_tensor_name: dict[str, Precision | None] = {}
    for outer in model.nodes.values():
        planned = plan.precision_of(outer.name)
        has_no_half = planned != "fp32" and (outer.op_type in QDQ_OPS or half_slots(model, outer, planned) == Slots())
        for node in with_inner_nodes(outer):
            by_layer_name[node.name] = None if has_no_half else planned
            by_tensor_name.update(dict.fromkeys(node.output, by_layer_name[node.name]))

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

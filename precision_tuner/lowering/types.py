"""The one place that decides each node's type. Every lowering, export and cost estimate reads its result."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS, NUMBER_TYPES, Precision
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.model import PRODUCT_OPS, Model, per_model, subgraphs, with_inner_nodes
from precision_tuner.graph.opset import raise_with_pins
from precision_tuner.lowering.operators import QDQ_OPS, half_on_request, half_slots
from precision_tuner.system.errors import InputError

HALF_SCALE_OPSET = 19  # from which Q/DQ nodes take half precision
_BF16_CONV_OPSET = 22


@dataclass(frozen=True)
class NodeType:
    precision: Precision  # of its arithmetic, which is never TF32
    inputs: frozenset[int] = frozenset()  # the positions that are in a half precision. Other floats are fp32.
    outputs: frozenset[int] = frozenset()
    factors: Literal["tf32", "int8"] | None = None  # what a product's operands are rounded to besides
    lacks_half: bool = False  # it is fp32 because its operator has no other form, and not because the plan says so


_FP32, _WITHOUT_HALF = NodeType("fp32"), NodeType("fp32", lacks_half=True)


def assign_types(model: Model, plan: Plan) -> dict[str, NodeType]:
    """For every node, also inside an If, Loop or Scan, whose precision its bodies take."""
    in_fp32 = (half_on_request(model) - plan.also_half) | open_ended_loops(model)
    asked = {name: "fp32" if name in in_fp32 else plan.precision_of(name) for name in model.nodes}
    forms = {half: _in_half(model, half, opset_for(model, plan)) for half in HALF_PRECISIONS if half in asked.values()}
    types = {}
    for name, (outer, is_product) in _outer_nodes(model).items():
        types[name] = _FP32 if asked[outer] == "fp32" else forms[asked[outer]][name]
        if name in plan.in_int8 or (is_product and plan.uses_tf32 and types[name].precision == "fp32"):
            types[name] = replace(types[name], factors="int8" if name in plan.in_int8 else "tf32")
    return types


@per_model
def nodes_without_half(model: Model, half: Precision) -> frozenset[str]:
    """The nodes that stay in fp32 whatever a plan says."""
    types = _in_half(model, half, opset_for(model, Plan(half, also_half=half_on_request(model))))
    return frozenset(name for name in model.float_nodes if types[name].lacks_half)


def opset_for(model: Model, plan: Plan) -> int:
    """The one at which the operators take the plan's types. A weakly typed builder needs no such conversion."""
    opsets = [model.opset]
    if plan.default == "fp16" and _half_qdq(model, plan):
        opsets.append(HALF_SCALE_OPSET)
    if plan.uses_bf16:
        in_bf16 = (model.nodes[name] for name in model.nodes if plan.default == "bf16" or name in plan.in_bf16)
        opsets.append(_BF16_CONV_OPSET if any(one.op_type == "Conv" for one in in_bf16) else NUMBER_TYPES["bf16"].opset)
    return max(opsets)


def raise_for_half(model: Model, plan: Plan) -> tuple[Model, Plan]:
    try:
        return raise_with_pins(model, plan, opset_for(model, plan), needed_by="bf16")
    except InputError:
        if not (qdq := _half_qdq(model, plan)):
            raise
        return raise_for_half(model, replace(plan, also_half=plan.also_half - qdq))  # they then stay in fp32


def _half_qdq(model: Model, plan: Plan) -> set[str]:
    return {name for name in plan.also_half & model.nodes.keys() if model.nodes[name].op_type in QDQ_OPS}


@per_model
def _outer_nodes(model: Model) -> dict[str, tuple[str, bool]]:
    """For each node, the one in the main graph that holds it, and whether it is a product."""
    nodes = model.nodes.items()
    return {one.name: (name, one.op_type in PRODUCT_OPS) for name, node in nodes for one in with_inner_nodes(node)}


@per_model
def _in_half(model: Model, half: Precision, opset: int) -> dict[str, NodeType]:
    types: dict[str, NodeType] = {}
    for outer in model.nodes.values():
        for node in reversed(list(with_inner_nodes(outer))):
            slots = half_slots(model, node, half, opset)
            bodies = [types[inner.name] for body in subgraphs(node) for inner in body.node]
            takes_half = any(slots) or not all(inner.lacks_half for inner in bodies)
            types[node.name] = _shared(half, *slots) if takes_half else _WITHOUT_HALF
    return types


_shared = cache(NodeType)  # a graph has few distinct ones

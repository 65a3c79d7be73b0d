"""The one place that decides each node's type. Every lowering, export and cost estimate reads its result."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS, NUMBER_TYPES, ByteType, Precision
from precision_tuner.graph.flat import flat
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.model import PRODUCT_OPS, Model, per_model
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
    factors: Literal["tf32"] | ByteType | None = None  # what a product's operands are rounded to besides
    lacks_half: bool = False  # it is fp32 because its operator has no other form, and not because the plan says so


_FP32, _WITHOUT_HALF = NodeType("fp32"), NodeType("fp32", lacks_half=True)


def assign_types(model: Model, plan: Plan) -> dict[str, NodeType]:
    """For every node, also inside an If, Loop or Scan."""
    model, whole, in_fp32 = flat(model), with_inner_pins(model, plan), _unlisted(model, plan)
    asked = {name: "fp32" if name in in_fp32 else whole.precision_of(name) for name in model.nodes}
    forms = {half: _in_half(model, half, opset_for(model, plan)) for half in HALF_PRECISIONS if half in asked.values()}
    types = {name: _FP32 if precision == "fp32" else forms[precision][name] for name, precision in asked.items()}
    for name in _products(model) if plan.uses_tf32 else ():
        types[name] = replace(types[name], factors="tf32") if types[name].precision == "fp32" else types[name]
    return types | {name: replace(types[name], factors=plan.byte_type) for name in plan.quantized & types.keys()}


def with_inner_pins(model: Model, plan: Plan) -> Plan:
    """With each node inside an If, Loop or Scan pinned if that is in fp32, and otherwise in bf16 if that is."""
    if not (inner := flat(model).body_of):
        return plan
    pinned, in_bf16, unlisted = set(plan.pinned), set(plan.in_bf16), _unlisted(model, plan)
    for name, body in inner.items():  # outer ones first
        if body.holder in pinned or body.holder in unlisted:
            pinned.add(name)
        elif body.holder in in_bf16:
            in_bf16.add(name)
    return replace(plan, pinned=frozenset(pinned), in_bf16=frozenset(in_bf16 - pinned))


def _unlisted(model: Model, plan: Plan) -> frozenset[str]:
    """The nodes that are in fp32 without a pin."""
    return (half_on_request(model) - plan.also_half) | open_ended_loops(model)


@per_model
def nodes_without_half(model: Model, half: Precision) -> frozenset[str]:
    """The nodes that stay in fp32 whatever a plan says."""
    model = flat(model)
    types = _in_half(model, half, opset_for(model, Plan(half, also_half=half_on_request(model))))
    return frozenset(name for name in model.float_nodes if types[name].lacks_half)


def opset_for(model: Model, plan: Plan) -> int:
    """The one at which the operators take the plan's types. A weakly typed builder needs no such conversion."""
    opsets = [model.opset]
    if plan.default == "fp16" and _half_qdq(model, plan):
        opsets.append(HALF_SCALE_OPSET)
    if plan.uses_bf16:
        # Stored bf16 policies were measured with the Convs of their bodies in fp32, so those raise no opset.
        by_default = model.main.nodes if plan.default == "bf16" else {}
        in_bf16 = (node for name, node in flat(model).nodes.items() if name in by_default or name in plan.in_bf16)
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
def _products(model: Model) -> list[str]:
    return [name for name, node in model.nodes.items() if node.op_type in PRODUCT_OPS]


@per_model
def _in_half(model: Model, half: Precision, opset: int) -> dict[str, NodeType]:
    types: dict[str, NodeType] = {}
    holding_half: set[str] = set()
    for name, node in reversed(model.nodes.items()):
        slots = half_slots(model, node, half, opset)
        takes_half = any(slots) or name in holding_half
        types[name] = _shared(half, *slots) if takes_half else _WITHOUT_HALF
        if takes_half and name in model.body_of:
            holding_half.add(model.body_of[name].holder)
    return types


_shared = cache(NodeType)  # a graph has few distinct ones

"""Every layer that builder constraints, or their trtexec form, leave without the type that `assign_types` gives.

1. Nodes that lack a half form, and Q/DQ nodes without a pin: the builder's choice is the only one that it has.
2. `STRUCTURAL_LAYERS` and layers that compute shapes, which refuse a precision.
3. A Shuffle that reads fp32, or that only prepares a pinned layer's operand. `layers.py` says why.
4. Layers in the default precision, unless `can_insist_on_half` and their kind is among `HALF_LAYERS`.
5. For trtexec, every layer that has no name of a node. A pin that would need one is refused.
6. For trtexec, index arithmetic in the default precision, since any of it may turn out to compute shapes.
"""

from collections.abc import Iterable

from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import MOVEMENT_OPS, Model, all_nodes, with_inner_nodes
from precision_tuner.graph.regions import FUSED_NORMS
from precision_tuner.lowering.operators import QDQ_OPS, half_on_request
from precision_tuner.lowering.types import assign_types
from precision_tuner.rewrites.fp32_sums import FP32_SUMS

STRUCTURAL_LAYERS = frozenset({
    "ASSERTION", "CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT", "DEQUANTIZE", "ITERATOR", "LOOP_OUTPUT",
    "QUANTIZE", "RECURRENCE", "SHAPE", "TRIP_LIMIT",
})  # fmt: skip
# The kinds of layer that always have a half-precision kernel, and the operators whose name such a layer gets.
HALF_LAYERS = {
    "ACTIVATION": {"LeakyRelu", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"},
    "CONVOLUTION": {"Conv"},
    "ELEMENTWISE": {"Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Equal", "Greater", "Less"},
    "MATRIX_MULTIPLY": {"Gemm", "MatMul"},
    "NORMALIZATION": {"LayerNormalization"},
    "REDUCE": {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"},
    "SHUFFLE": {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"},
    "SOFTMAX": {"Softmax"},
    "UNARY": {"Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Round", "Sin", "Sqrt"},
}
LAYER_KINDS = {op: kind for kind, ops in HALF_LAYERS.items() for op in ops}
_SEVERAL_LAYER_OPS = {"Gemm", "LayerNormalization", "Trilu"}
_ONE_LAYER_OPS = {*LAYER_KINDS, *MOVEMENT_OPS, "Cast"} - _SEVERAL_LAYER_OPS
# A pin on one of these leaves only the fp32 version of its fused region. Two moves take a type of their own.
_PINNED_WITH_THEIR_REGION = (MOVEMENT_OPS - {"Identity", "Slice"}) | FUSED_NORMS


def is_one_layer(node: NodeProto) -> bool:
    """Whether the parser does all of a node's arithmetic in the layer with its name."""
    is_chain = node.op_type in ("Max", "Min") and len(node.input) != 2
    return node.op_type in _ONE_LAYER_OPS and len(node.output) == 1 and not is_chain


def bound_precisions(model: Model, plan: Plan) -> dict[str, Precision]:
    """The assigned precision of each node but those of the first point."""
    free = {node.name for node in all_nodes(model.proto) if node.op_type in QDQ_OPS} - plan.pinned
    types = assign_types(model, plan)
    return {name: types[name].precision for name in types.keys() - free if not types[name].lacks_half}


def own_precisions(model: Model, plan: Plan) -> set[str]:
    """The nodes that need a constraint, since the builder's flag would give them another type."""
    bound = bound_precisions(model, plan) if plan.is_half else {}
    return {name for name in flat(model).float_nodes if bound.get(name, plan.default) != plan.default}


def also_half_hint(model: Model, plan: Plan, nodes: Iterable[str]) -> str:
    """For an export that refuses these nodes, although the policy may have no pin on them."""
    unlisted = half_on_request(model).intersection(nodes) - plan.pinned
    return f" Node {min(unlisted)!r} is in fp32 only because the policy's `also_half` lacks it." if unlisted else ""


def can_insist_on_half(model: Model, plan: Plan) -> bool:
    """Whether the unpinned layers can be held to half precision too, which spares the builder the fp32 version."""
    held = [one for name in own_precisions(model, plan) for one in with_inner_nodes(flat(model).nodes[name])]
    is_mixed = plan.quantized or plan.in_bf16 or FP32_SUMS.targets(plan)
    return bool(plan.pinned) and not is_mixed and not any(node.op_type in _PINNED_WITH_THEIR_REGION for node in held)

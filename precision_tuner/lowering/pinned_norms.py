"""Spell out pinned norms, since a weakly typed builder keeps one in fp32 only by doing so for its whole region."""

from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, attribute
from precision_tuner.graph.surgery import Surgery, become


def with_pinned_norms_decomposed(model: Model, plan: Plan) -> tuple[Model, Plan]:
    model = flat(model)
    counts = {name: _normalised_axes(model, model.nodes[name]) for name in sorted(plan.pinned & model.nodes.keys())}
    if not (counts := {name: count for name, count in counts.items() if count > 0}):
        return model, plan
    surgery = Surgery(model)
    for name, count in counts.items():
        _decompose(surgery, surgery.nodes[name], list(range(-count, 0)))
    return surgery.finish_with_pins(plan)


def _normalised_axes(model: Model, node: NodeProto) -> int:
    """How many there are at the end. It is 0 or less for any other node, and where an unknown rank hides that."""
    if node.op_type not in ("InstanceNormalization", "LayerNormalization") or len(node.output) > 1:
        return 0
    first = attribute(node, "axis", -1) if node.op_type == "LayerNormalization" else 2
    return -first if first < 0 else len(model.dims.get(node.input[0], ())) - first


def _decompose(surgery: Surgery, norm: gs.Node, axes: list[int]) -> None:
    add, mean = surgery.add, partial(surgery.add_reduction, "ReduceMean", axes=axes)
    source, *affine = (tensor for tensor in norm.inputs if tensor.name)
    if norm.op == "InstanceNormalization":
        affine = [_by_channel(surgery, tensor, len(axes)) for tensor in affine]
    scale, *bias = affine
    epsilon = surgery.constant(f"{norm.name}/epsilon", norm.attrs.get("epsilon", 1e-5))
    centred = add("Sub", source, mean(source))
    unit = add("Div", centred, add("Sqrt", add("Add", mean(add("Mul", centred, centred)), epsilon)))
    if bias:
        become(norm, "Add", add("Mul", unit, scale), *bias)
    else:
        become(norm, "Mul", unit, scale)


def _by_channel(surgery: Surgery, vector: gs.Tensor, later_axes: int) -> gs.Tensor:
    shape = [-1] + [1] * later_axes
    if vector.name in surgery.model.constants:  # which spares a pinned move
        return surgery.constant(f"{vector.name}/by_channel", surgery.values(vector).reshape(shape))
    return surgery.add("Reshape", vector, surgery.constant(f"{vector.name}/shape", shape, np.int64))

"""Hide a length's formula from the builder, by reshaping a tensor to its own shape through a float."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Model
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS, strided_axis

_FRACTION = 0.25  # which the cast to an integer drops again


def with_hidden_lengths(model: Model, plan: Plan) -> tuple[Model, Plan]:
    names = sorted(HIDE_LENGTHS.targets(plan) & model.nodes.keys()) if plan.is_half else []
    if not (axes := {name: axis for name in names if (axis := strided_axis(model, model.nodes[name]))}):
        return model, plan
    surgery = Surgery(model)
    on_floats = [step for name, axis in axes.items() for step in _hide(surgery, name, axis)]
    return surgery.finish(), replace(plan, pinned=plan.pinned.union(on_floats))


def _hide(surgery: Surgery, name: str, axis: int) -> list[str]:
    """The new nodes that compute on floats. Half precision would round a long length."""
    add, dims = surgery.add, surgery.model.dims[surgery.model.nodes[name].output[0]]

    def integer(value: int) -> gs.Tensor:
        return surgery.constant(f"{name}/size", [value], np.int64)

    reshape = surgery.add_after(surgery.nodes[name], "Reshape")
    length = add("Cast", add("Gather", add("Shape", reshape.inputs[0]), integer(axis)), to=TensorProto.FLOAT)
    longer = add("Add", length, surgery.constant(f"{name}/fraction", [_FRACTION]))
    hidden = add("Cast", longer, to=TensorProto.INT64)
    sizes = (hidden if index == axis else integer(size or 0) for index, size in enumerate(dims))  # 0 copies a size
    reshape.inputs.append(add("Concat", *sizes, axis=0))
    return [tensor.inputs[0].name for tensor in (length, longer, hidden)]

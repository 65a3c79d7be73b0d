"""Spell the constants of pinned index arithmetic as an integer times powers of two.

Inside a fused fp16 region, TensorRT 8.6 stores a constant in fp16 even if it and its reader are pinned. Integers and
moderate powers of two survive that, and pinned nodes multiply them back together without rounding.
"""

import math

import numpy as np
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor, add_reduction
from precision_tuner.graph.model import Array, Model, attribute
from precision_tuner.graph.regions import Regions
from precision_tuner.lowering.int8 import quantize
from precision_tuner.rewrites.table import rewritten

_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_MANTISSA_BITS = 24
_LARGEST_STEP = 14  # fp16 holds 2**-14 to 2**15 exactly


def with_exact_constants(model: Model, plan: Plan) -> tuple[Model, Plan]:
    nodes = plan.pinned & Regions(model).index_arithmetic if plan.pinned else frozenset()
    if not nodes:
        return model, plan
    editor = Editor(model)
    for node in model.nodes.values():
        inputs = list(node.input)
        if node.name in nodes and node.op_type in _ARITHMETIC:
            for index, name in enumerate(inputs):
                if name in model.constants and _changes_in_fp16(values := model.values(name)):
                    inputs[index] = _as_integer_and_scales(editor, name, values, inputs[1 - index])
        editor.keep(node).input[:] = inputs
    return editor.finish_with_pins(plan)


def _changes_in_fp16(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(values).all() and (values.astype(np.float16) != values).any())


def _as_integer_and_scales(editor: Editor, name: str, values: Array, other: str) -> str:
    fractions, exponents = np.frexp(values)
    exponents = exponents - _MANTISSA_BITS
    mantissa = editor.add_constant(f"{name}/mantissa", np.asarray(fractions * 2**_MANTISSA_BITS, np.int32))
    # A zero that depends on the data. With constants alone here, the builder puts the whole region in fp32.
    zero = editor.add("Cast", [editor.add("Less", [other, other])], to=TensorProto.INT32)
    mantissa = editor.add("Add", [mantissa, zero])
    tensor = editor.add("Cast", [mantissa], to=TensorProto.FLOAT)
    for _ in range(math.ceil(np.abs(exponents).max() / _LARGEST_STEP)):
        step = np.clip(exponents, -_LARGEST_STEP, _LARGEST_STEP)
        tensor = editor.add("Mul", [tensor, editor.add_constant(f"{name}/scale", np.asarray(2.0**step, np.float32))])
        exponents = exponents - step
    return tensor


def decompose_pinned_norms(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """A weakly typed builder keeps a Normalization layer in fp32 only by doing so for its whole fused region."""
    first_axes = {}
    for node in map(model.nodes.__getitem__, plan.pinned & model.nodes.keys()):
        if node.op_type == "LayerNormalization" and len(node.output) == 1:
            axis = attribute(node, "axis", -1)
            if (from_end := axis if axis < 0 else axis - len(model.dims.get(node.input[0], ()))) < 0:
                first_axes[node.name] = from_end
    if not first_axes:
        return model, plan
    editor = Editor(model)
    for name, node in model.nodes.items():
        if name in first_axes:
            _decompose(editor, node, list(range(first_axes[name], 0)))
        else:
            editor.keep(node)
    return editor.finish_with_pins(plan)


def _decompose(editor: Editor, norm: NodeProto, axes: list[int]) -> None:
    def mean(tensor: str) -> str:
        return add_reduction(editor, "ReduceMean", tensor, axes)

    source, scale, *bias = filter(None, norm.input)
    epsilon = editor.add_constant(f"{norm.name}/epsilon", np.array(attribute(norm, "epsilon", 1e-5), np.float32))
    centred = editor.add("Sub", [source, mean(source)])
    deviation = editor.add("Sqrt", [editor.add("Add", [mean(editor.add("Mul", [centred, centred])), epsilon])])
    factors = [editor.add("Div", [centred, deviation]), scale]
    if bias:
        editor.replace(norm, "Add", [editor.add("Mul", factors), *bias])
    else:
        editor.replace(norm, "Mul", factors)


def constrained_graph(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """The fp32 graph that the constraints apply to."""
    lowered, plan = with_exact_constants(*decompose_pinned_norms(*rewritten(model, plan)))
    return quantize(lowered, model, plan), plan

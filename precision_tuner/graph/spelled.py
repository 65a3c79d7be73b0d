"""Spell the constants of pinned index arithmetic as an integer times powers of two.

Inside a fused fp16 region, TensorRT 8.6 stores a constant in fp16 even if it and its reader are pinned. Integers and
moderate powers of two survive that, and pinned nodes multiply them back together without rounding.
"""

import math

import numpy as np
from onnx import TensorProto

from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Array, Model
from precision_tuner.graph.regions import Regions
from precision_tuner.plan import Plan

_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_MANTISSA_BITS = 24
_LARGEST_STEP = 14  # fp16 holds 2**-14 to 2**15 exactly


def spell_out_constants(model: Model, plan: Plan) -> tuple[Model, Plan]:
    nodes = plan.pinned & Regions(model).index_arithmetic if plan.pinned else frozenset()
    if not nodes:
        return model, plan
    editor = Editor(model)
    for node in model.nodes.values():
        inputs = list(node.input)
        if node.name in nodes and node.op_type in _ARITHMETIC:
            for index, name in enumerate(inputs):
                if name in model.constants and _changes_in_fp16(values := model.values(name)):
                    inputs[index] = _spell(editor, name, values, inputs[1 - index])
        editor.keep(node).input[:] = inputs
    return editor.finish_with_pins(plan)


def _changes_in_fp16(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(values).all() and (values.astype(np.float16) != values).any())


def _spell(editor: Editor, name: str, values: Array, other: str) -> str:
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

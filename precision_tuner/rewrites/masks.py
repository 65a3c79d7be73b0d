"""Replace huge mask fill values, such as -3.4e38, with one that half precision can add."""

import numpy as np
import onnx

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Array, Model


def mask_sources(model: Model) -> list[str]:
    """The tensors that a policy may name as masks."""
    filled = [node.output[0] for node in model.nodes.values() if node.op_type == "ConstantOfShape"]
    return [name for name in [*model.inputs, *model.constants, *filled] if model.is_float(name)]


def soften_masks(model: Model, plan: Plan) -> Model:
    if not plan.masks:
        return model
    editor = Editor(model)
    limit = abs(plan.mask_fill)

    def clipped(values: Array) -> Array:
        return np.asarray(np.clip(values, -limit, limit), np.float32)

    for name in sorted(plan.masks & model.constants.keys()):
        editor.set_constant(name, clipped(model.values(name)))
    bounded_inputs = {
        name: editor.add("Max", [name, editor.add_constant(f"{name}/fill", np.array(-limit, np.float32))])
        for name in sorted(plan.masks & model.inputs.keys())
    }
    for original in model.nodes.values():
        node = editor.keep(original)
        node.input[:] = [bounded_inputs.get(name, name) for name in node.input]
        if node.op_type == "ConstantOfShape" and node.output[0] in plan.masks:
            for entry in node.attribute:
                entry.t.CopyFrom(onnx.numpy_helper.from_array(clipped(onnx.numpy_helper.to_array(entry.t))))
    return editor.finish()

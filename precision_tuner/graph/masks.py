"""Find huge mask fill values, such as -3.4e38, and replace them with one that half precision can add."""

from collections.abc import Iterable

import numpy as np
import onnx

from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import MOVEMENT_OPS, Array, Model, Tensors, attribute
from precision_tuner.plan import MASK_FILL, Plan

_CARRIERS = MOVEMENT_OPS | {
    "Add",
    "Cast",
    "Clip",
    "Div",
    "Equal",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "Pad",
    "ScatterND",
    "Sub",
}
_BOUNDS = frozenset({"Clip", "Max", "Min"})
_SINKS = frozenset({"ArgMax", "Attention", "LogSoftmax", "MaxPool", "ReduceMax", "Sigmoid", "Softmax", "TopK"})


def find_masks(model: Model, samples: list[Tensors]) -> dict[str, float]:
    """The constants and inputs that look like mask fills, each with its magnitude.

    Such a tensor holds one huge value, and simple arithmetic carries it to a Softmax, a maximum or an output.
    """
    reaching = _tensors_reaching_a_sink(model)
    found = {}
    for name in filter(model.is_float, reaching):
        if all(node.op_type in _BOUNDS for node in model.consumers(name)):
            continue  # a bound works as well when it saturates
        for values in _known_values(model, name, samples):
            magnitudes = np.abs(values[np.isfinite(values)])
            huge = magnitudes[magnitudes > 2 * abs(MASK_FILL)]
            if huge.size and huge.min() >= 0.99 * huge.max() and (name not in model.inputs or values.max() <= 0):
                found[name] = float(huge.max())
    return found


def _tensors_reaching_a_sink(model: Model) -> set[str]:
    reaching = set(model.outputs)
    for node in reversed(model.nodes.values()):
        if node.op_type in _SINKS or (node.op_type in _CARRIERS and not reaching.isdisjoint(node.output)):
            reaching.update(node.input)
    return reaching


def _known_values(model: Model, tensor: str, samples: list[Tensors]) -> Iterable[Array]:
    if tensor in model.constants:
        return model.chunks(tensor)
    if tensor in model.inputs:
        return [sample[tensor] for sample in samples]
    node = model.producers[tensor]
    if node.op_type == "ConstantOfShape" and (value := attribute(node, "value")) is not None:
        return [onnx.numpy_helper.to_array(value)]
    return []


def carried_by_masks(model: Model, masks: Iterable[str]) -> set[str]:
    """The masks, and the tensors that their values reach on the way to a Softmax or the like."""
    return model.downstream(masks, through=_CARRIERS)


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

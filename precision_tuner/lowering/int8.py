"""Write a plan's INT8 layers as QuantizeLinear and DequantizeLinear pairs, in the form that TensorRT fuses."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx
from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import PRODUCT_OPS, Array, Model, attribute

HALF_SCALE_OPSET = 19
INT8_MAX = 127


def is_quantized(model: Model) -> bool:
    """A weakly typed builder then needs its INT8 flag."""
    return any(node.op_type == "DequantizeLinear" for node in model.nodes.values())


def quantized_products(model: Model) -> frozenset[str]:
    """Those that the model itself feeds through Q/DQ."""
    results = [node.output[0] for node in model.nodes.values() if node.op_type == "DequantizeLinear"]
    return frozenset(node.name for name in results for node in model.consumers(name) if node.op_type in PRODUCT_OPS)


def channel_axis(model: Model, node: NodeProto) -> int | None:
    """For a product that can run in INT8, the axis of its weights along which the output channels lie."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in model.constants:
        return None
    weights = model.constants.get(node.input[1])
    if weights is None or not model.is_float(node.input[1]) or (node.op_type != "Conv" and len(weights.dims) != 2):
        return None
    return 0 if node.op_type == "Conv" or attribute(node, "transB") else 1


def int8_layers(model: Model) -> list[dict[str, str]]:
    """Each product that can run in INT8, as its nodes and the activation that each reads in INT8.

    A convolution comes with the residual Add that it feeds: TensorRT fuses the two only if the shortcut is INT8 too.
    """
    layers = {
        node.output[0]: {node.name: node.input[0]}
        for node in model.float_nodes.values()
        if channel_axis(model, node) is not None
    }
    for node in model.float_nodes.values():
        if node.op_type != "Add" or not model.constants.keys().isdisjoint(node.input):
            continue
        for main, shortcut in (node.input, reversed(node.input)):
            is_convolved = main in layers and model.producers[main].op_type == "Conv"
            if is_convolved and main != shortcut and len(model.consumers(main)) == 1:
                layers[main][node.name] = shortcut
                break
    return list(layers.values())


def int8_inputs(model: Model) -> dict[str, str]:
    """The nodes that a policy may put in INT8, each with the activation that then needs a range."""
    return {name: tensor for layer in int8_layers(model) for name, tensor in layer.items()}


@dataclass(frozen=True)
class Operand:
    """An input that a node reads in INT8."""

    index: int
    peaks: Array  # the magnitude that becomes 127: one, or one for each channel
    axis: int | None = None


def int8_operands(model: Model, plan: Plan) -> dict[str, list[Operand]]:
    if not plan.in_int8:
        return {}
    ranges, operands = dict(plan.int8_ranges), {}
    for name, activation in int8_inputs(model).items():
        if name in plan.in_int8:
            node = model.nodes[name]
            operands[name] = [Operand(list(node.input).index(activation), np.array(ranges[activation]))]
            if (axis := channel_axis(model, node)) is not None:
                weights = np.abs(model.values(node.input[1])) / dict(plan.rescaled).get(name, 1)
                peaks = weights.max(axis=tuple(other for other in range(weights.ndim) if other != axis))
                operands[name].append(Operand(1, np.where(peaks > 0, peaks, 1), axis))
    return operands


def through_int8(editor: Editor, tensor: str, element_type: int, operand: Operand) -> str:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    scales = np.maximum(operand.peaks / INT8_MAX, float(ml_dtypes.finfo(dtype).smallest_subnormal))
    grid = [
        editor.add_constant(f"{tensor}/scale", np.asarray(scales, dtype)),
        editor.add_constant(f"{tensor}/zero_point", np.zeros(operand.peaks.shape, np.int8)),
    ]
    whole = editor.add("QuantizeLinear", [tensor, *grid], axis=operand.axis)
    return editor.add("DequantizeLinear", [whole, *grid], axis=operand.axis)


def quantize(lowered: Model, source: Model, plan: Plan) -> Model:
    """`lowered` is `source` after rewriting and retyping, which keep the names of nodes but not of tensors."""
    if not (operands := int8_operands(source, plan)):
        return lowered
    editor = Editor(lowered)
    made: dict[tuple[str, int | None], str] = {}
    for name, node in lowered.nodes.items():
        inputs = list(node.input)
        for operand in operands.get(name, []):
            tensor = inputs[operand.index]
            if (tensor, operand.axis) not in made:
                made[tensor, operand.axis] = through_int8(editor, tensor, lowered.types[tensor], operand)
            inputs[operand.index] = made[tensor, operand.axis]
        copy = editor.keep(node)
        copy.input[:] = inputs
        if name in operands and node.op_type == "Conv" and attribute(node, "kernel_shape") is None:
            # TensorRT 8.6 does not infer it from weights that come out of a node.
            kernel_shape = source.constants[source.nodes[name].input[1]].dims[2:]
            copy.attribute.append(onnx.helper.make_attribute("kernel_shape", kernel_shape))
    return editor.finish()


def with_int8_only_in(plan: Plan, nodes: frozenset[str], model: Model) -> Plan:
    tensors = {tensor for name, tensor in int8_inputs(model).items() if name in nodes}
    return replace(plan, in_int8=nodes, int8_ranges=frozenset(one for one in plan.int8_ranges if one[0] in tensors))

"""Move the constant scales and shifts after a convolution, such as a batch norm, into its weights and bias."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto

from precision_tuner.graph.model import Array, Model, attribute
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.equalise import convolutions_of_activations, scaled_along

_BATCH_NORM_EPSILON = 1e-5


def with_scales_folded(model: Model) -> Model:
    if not (convolutions := convolutions_of_activations(model.main)):
        return model
    surgery = Surgery(model)
    for name in convolutions:
        fold_scales(surgery, surgery.nodes[name])
    return surgery.finish()


def fold_scales(surgery: Surgery, conv: gs.Node) -> None:
    """The convolution must have constant weights and no other bias than a constant one."""
    model, source, weights = surgery.model, conv.inputs[0], conv.inputs[1]
    values, results = surgery.values(weights), [conv.outputs[0]]
    gains = np.ones(len(values))
    bias = sum((surgery.values(one) for one in conv.inputs[2:] if one.name), np.zeros(len(values)))
    while len(readers := model.consumers(name := results[-1].name)) == 1 and not model.is_result(name):
        if readers[0].name in model.body_of or not (step := _affine(model, readers[0], name, values.shape)):
            break
        gains, bias = gains * step[0], bias * step[0] + step[1]
        results.append(surgery.nodes[readers[0].name].outputs[0])
    if len(results) == 1:
        return
    folded = surgery.constant(f"{weights.name}__folded", scaled_along(values, gains, 0))
    conv.inputs = [source, folded, surgery.constant(f"{conv.name}/bias", bias)]
    for result in results:
        result.inputs.clear()
    conv.outputs = [results.pop()]
    for result in results:  # whose shape may still be read
        surgery.add("Identity", conv.outputs[0], output=result)


def _affine(model: Model, node: NodeProto, tensor: str, weights: tuple[int, ...]) -> tuple[Array, Array] | None:
    """The gain and the shift that a node gives each channel of a convolution's result, if that is all that it does."""
    others = [name for name in node.input if name != tensor]
    if not others or not all(name in model.constants for name in others) or len(node.output) > 1:
        return None
    if node.op_type == "BatchNormalization" and node.input[0] == tensor:
        scale, bias, mean, variance = (model.values(name).astype(np.float64) for name in others)
        gain = scale / np.sqrt(variance + attribute(node, "epsilon", _BATCH_NORM_EPSILON))
        return gain, bias - mean * gain
    if node.op_type not in ("Add", "Div", "Mul", "Sub") or (node.op_type == "Div" and node.input[0] != tensor):
        return None
    dims = tuple(model.constants[others[0]].dims)
    dims = (1,) * (len(weights) - len(dims)) + dims
    if dims not in [(1, channels) + (1,) * (len(weights) - 2) for channels in (1, weights[0])]:
        return None
    constant, sign = model.values(others[0]).astype(np.float64).ravel(), np.array(1 if node.input[0] == tensor else -1)
    if not np.isfinite(constant).all() or (node.op_type == "Div" and not constant.all()):
        return None
    if node.op_type in ("Add", "Sub"):
        return (np.ones(1), constant) if node.op_type == "Add" else (sign, -sign * constant)
    return constant if node.op_type == "Mul" else 1 / constant, np.zeros(1)

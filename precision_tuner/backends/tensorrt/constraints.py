"""Apply a plan's constraints to a weakly typed network."""

from typing import Any

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import NUMBER_TYPES, PRECISIONS
from precision_tuner.graph.model import Model
from precision_tuner.lowering.free_layers import STRUCTURAL_LAYERS, own_precisions
from precision_tuner.lowering.layers import Constraint, LayerLinks, layer_constraints
from precision_tuner.lowering.quantization import is_quantized

_FLOATS = {NUMBER_TYPES[name].tensorrt for name in PRECISIONS}


def layer_links(layer: Any) -> LayerLinks:
    inputs, outputs = ([tensor.name for tensor in side] for side in _tensors_of(layer))
    return LayerLinks(layer.name, layer.type.name, tuple(inputs), tuple(outputs))


def constrain(trt: Any, network: Any, config: Any, model: Model, plan: Plan, *, insist: bool) -> None:
    """Allow the plan's precisions, and make the builder obey its pins or fail."""
    if is_quantized(model):
        config.set_flag(trt.BuilderFlag.INT8)
    if not plan.is_half:
        return
    config.set_flag(getattr(trt.BuilderFlag, plan.default.upper()))
    if plan.in_bf16:
        config.set_flag(trt.BuilderFlag.BF16)
    if not plan.pinned and not own_precisions(model, plan):
        return
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    layers = layers_of(network)
    for index, constraint in layer_constraints(list(map(layer_links, layers)), model, plan, insist=insist).items():
        _apply(getattr(trt.DataType, NUMBER_TYPES[constraint.precision].tensorrt), layers[index], constraint)


def _apply(data_type: Any, layer: Any, constraint: Constraint) -> None:
    inputs, outputs = _tensors_of(layer)
    if layer.type.name in STRUCTURAL_LAYERS or any(tensor.is_shape_tensor for tensor in outputs):
        return
    float_outputs = [index for index, tensor in enumerate(outputs) if _is_float(tensor)]
    if any(map(_is_float, inputs)) or (float_outputs and not inputs):
        layer.precision = data_type
    for index in float_outputs if constraint.binds_outputs else ():
        layer.set_output_type(index, data_type)


def _is_float(tensor: Any) -> bool:
    return tensor.dtype.name in _FLOATS


def layers_of(network: Any) -> list[Any]:
    return list(map(network.get_layer, range(network.num_layers)))


def _tensors_of(layer: Any) -> tuple[list[Any], list[Any]]:
    inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
    return inputs, list(map(layer.get_output, range(layer.num_outputs)))

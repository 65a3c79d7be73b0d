"""Lower a plan to per-layer constraints, for the weakly typed builders of TensorRT 8.6 and 10."""

from dataclasses import dataclass
from typing import Any

from precision_tuner.graph.model import Model, inner_nodes
from precision_tuner.plan import Plan

# These route values between scopes, compute nothing, and refuse a precision.
_STRUCTURAL_LAYERS = frozenset({
    "ASSERTION", "CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT", "DEQUANTIZE", "ITERATOR", "LOOP_OUTPUT",
    "QUANTIZE", "RECURRENCE", "SHAPE", "TRIP_LIMIT",
})  # fmt: skip


@dataclass(frozen=True)
class LayerLinks:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def layers_to_pin(layers: list[LayerLinks], model: Model, plan: Plan) -> set[int]:
    """The positions of the layers that belong to fp32 nodes.

    The parser gives a node's name to one layer, and its output's name to one tensor. Its other layers (constants,
    broadcasts, steps of a composite operator) have unpredictable names, so they follow the layers that they feed.
    """
    by_layer_name, by_tensor_name = {}, {}
    for outer in model.nodes.values():
        for node in (outer, *inner_nodes(outer)):
            by_layer_name[node.name] = plan.precision_of(outer.name) == "fp32"
            by_tensor_name.update(dict.fromkeys(node.output, by_layer_name[node.name]))

    pinned: set[int] = set()
    read_in_fp32: set[str] = set()
    for index, layer in reversed(list(enumerate(layers))):
        claims = [by_tensor_name[tensor] for tensor in layer.outputs if tensor in by_tensor_name]
        claims += [by_layer_name[layer.name]] if layer.name in by_layer_name else []
        if any(claims) if claims else not read_in_fp32.isdisjoint(layer.outputs):
            pinned.add(index)
            read_in_fp32.update(layer.inputs)
    return pinned


def layer_links(layer: Any) -> LayerLinks:
    inputs, outputs = _tensors_of(layer)
    return LayerLinks(layer.name, tuple(tensor.name for tensor in inputs), tuple(tensor.name for tensor in outputs))


def constrain(trt: Any, network: Any, config: Any, model: Model, plan: Plan) -> None:
    """Allow the plan's precision, and make the builder obey its pins or fail."""
    if any(node.op_type == "DequantizeLinear" for node in model.nodes.values()):
        config.set_flag(trt.BuilderFlag.INT8)
    if not plan.is_half:
        return
    config.set_flag(getattr(trt.BuilderFlag, plan.default.upper()))
    if not plan.pinned:
        return
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    layers = layers_of(network)
    for index in layers_to_pin(list(map(layer_links, layers)), model, plan):
        _pin(trt, layers[index])


def _pin(trt: Any, layer: Any) -> None:
    inputs, outputs = _tensors_of(layer)
    if layer.type.name in _STRUCTURAL_LAYERS or any(tensor.is_shape_tensor for tensor in outputs):
        return
    float_outputs = [index for index, tensor in enumerate(outputs) if tensor.dtype == trt.float32]
    if any(tensor.dtype == trt.float32 for tensor in inputs) or (float_outputs and not inputs):
        layer.precision = trt.float32
    for index in float_outputs:
        layer.set_output_type(index, trt.float32)


def layers_of(network: Any) -> list[Any]:
    return list(map(network.get_layer, range(network.num_layers)))


def _tensors_of(layer: Any) -> tuple[list[Any], list[Any]]:
    inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
    return inputs, list(map(layer.get_output, range(layer.num_outputs)))

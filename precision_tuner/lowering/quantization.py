"""Write a plan's INT8 or FP8 layers as QuantizeLinear and DequantizeLinear pairs, in the form that TensorRT fuses."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto

from precision_tuner.formats.plan import Edit, Plan
from precision_tuner.formats.precisions import FP16_MAX, NUMBER_TYPES, ByteType, Precision
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import PRODUCT_OPS, Array, Model, attribute, per_model
from precision_tuner.graph.surgery import Surgery
from precision_tuner.lowering.operators import numpy_type
from precision_tuner.rewrites.balanced import BALANCED, balanced
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.equalise import EQUALISE, scaled_along
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.unsigned import UNSIGNED, rectified

UNSIGNED_STEPS = 255
FOR_INT8 = frozenset({BALANCED.key, EQUALISE.key, UNSIGNED.key})  # rewrites whose targets are quantized activations


def is_quantized(model: Model) -> bool:
    """A weakly typed builder then needs its INT8 flag."""
    return any(node.op_type == "DequantizeLinear" for node in flat(model).nodes.values())


def quantized_products(model: Model) -> frozenset[str]:
    """Those that the model itself feeds through Q/DQ."""
    results = [node.output[0] for node in model.nodes.values() if node.op_type == "DequantizeLinear"]
    return frozenset(node.name for name in results for node in model.consumers(name) if node.op_type in PRODUCT_OPS)


def channel_axis(model: Model, node: NodeProto) -> int | None:
    """For a product that can be quantized, the axis of its weights along which the output channels lie."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in model.constants:
        return None
    weights = model.constants.get(node.input[1])
    if weights is None or not model.is_float(node.input[1]) or (node.op_type != "Conv" and len(weights.dims) != 2):
        return None
    return 0 if node.op_type == "Conv" or attribute(node, "transB") else 1


@per_model
def _products(model: Model) -> dict[str, NodeProto]:
    """By their results. Those inside a body are left out, since calibration cannot expose what they read."""
    return {node.output[0]: node for node in model.main.float_nodes.values() if channel_axis(model, node) is not None}


@per_model
def shortcuts(model: Model) -> dict[str, dict[str, str]]:
    """For each residual Add, the operands that it may quantize, each with the convolution that makes the other one.

    TensorRT fuses that convolution with the Add only if the shortcut is quantized.
    """
    model, found = model.main, defaultdict[str, dict[str, str]](dict)
    for node in model.float_nodes_of({"Add"}):
        if not model.constants.keys().isdisjoint(node.input):
            continue
        for main, shortcut in (node.input, reversed(node.input)):
            is_convolved = main in _products(model) and model.producers[main].op_type == "Conv"
            if is_convolved and main != shortcut and len(model.consumers(main)) == 1:
                found[node.name][shortcut] = model.producers[main].name
    return dict(found)


def quantizable_layers(model: Model, ranged: Container[str] = ()) -> list[dict[str, str]]:
    """Each product that can be quantized, as its nodes and the activation that each then reads in a byte type.

    A convolution comes with the residual Add that it feeds. Where either operand can be the shortcut, one that is
    `ranged` is preferred.
    """
    layers = {node.name: {node.name: node.input[0]} for node in _products(model.main).values()}
    for add, convolutions in shortcuts(model.main).items():
        shortcut = max(convolutions, key=ranged.__contains__)
        layers[convolutions[shortcut]][add] = shortcut
    return list(layers.values())


def quantizable_inputs(model: Model, ranged: Container[str] = ()) -> dict[str, str]:
    """The nodes that a policy may quantize, each with the activation that then needs a range."""
    return {name: tensor for layer in quantizable_layers(model, ranged) for name, tensor in layer.items()}


def quantizable_tensors(model: Model) -> list[str]:
    """With every choice of shortcut."""
    return list(dict.fromkeys(chain(quantizable_inputs(model).values(), *shortcuts(model.main).values())))


@dataclass(frozen=True)
class Operand:
    """An input that a node reads in a byte type."""

    index: int
    byte_type: ByteType
    peaks: Array  # the magnitude that becomes its largest value: one, or one for each channel
    axis: int | None = None
    is_unsigned: bool = False  # which builders cannot run, so `with_signed_operands` must follow
    rounded: Array | None = None  # weights to use instead, which lie on their steps

    @property
    def largest(self) -> float:
        return UNSIGNED_STEPS if self.is_unsigned else NUMBER_TYPES[self.byte_type].largest


def quantized_operands(model: Model, plan: Plan, rewritten: Model) -> dict[str, list[Operand]]:
    """By node. Rewrites keep the names of nodes, but not their tensors or weights."""
    if not plan.quantized:
        return {}
    ranges, operands, unsigned = dict(plan.quantized_ranges), {}, _unsigned(model, plan, rewritten)
    balancing = plan.edits(BALANCED.key) if plan.byte_type == "int8" else {}
    for name, activation in quantizable_inputs(model, ranges).items():
        if name in plan.quantized and name in rewritten.nodes:
            node = model.nodes[name]
            index, peak = list(node.input).index(activation), np.array(ranges[activation])
            own = [Operand(index, plan.byte_type, peak, is_unsigned=activation in unsigned)]
            if (axis := channel_axis(model, node)) is not None:
                changed = rewritten.nodes[name].input[1]
                weights = rewritten.values(changed if changed in rewritten.constants else node.input[1])
                peaks = np.abs(weights).max(axis=tuple(other for other in range(weights.ndim) if other != axis))
                own.append(Operand(1, plan.byte_type, np.where(peaks > 0, peaks, 1), axis))
            if node.op_type == "Conv" and (activation in unsigned or activation in balancing):
                own[1] = _with_rounded_weights(_with_half_steps(own[1]), weights, balancing.get(activation))
            operands[name] = [_with_half_steps(own[0]), *own[1:]] if activation in unsigned else own
    return operands


def _with_rounded_weights(operand: Operand, weights: Array, balancing: Edit | None) -> Operand:
    """Not left to the builder, which rounds each to the nearest step, and a tie perhaps the other way than we do."""
    steps = operand.peaks / operand.largest
    in_steps = scaled_along(weights, 1 / steps, 0)
    whole = (balanced(in_steps, balancing) if balancing else np.round(in_steps)).clip(-operand.largest, operand.largest)
    return replace(operand, rounded=scaled_along(whole, steps, 0).astype(np.float32))


def _with_half_steps(operand: Operand) -> Operand:
    """Offsets and rounded weights hold only for the very scales that a graph in fp16 stores. None gets smaller."""
    steps = np.clip(operand.peaks / operand.largest, np.finfo(np.float16).smallest_subnormal, FP16_MAX)
    nearest = steps.astype(np.float16)
    stored = np.where(nearest < steps, np.nextafter(nearest, np.float16(FP16_MAX)), nearest)
    return replace(operand, peaks=stored.astype(np.float64) * operand.largest)


def _unsigned(model: Model, plan: Plan, rewritten: Model) -> set[str]:
    """The listed activations that every reader quantizes, and whose convolutions have their results as they were."""
    listed = UNSIGNED.targets(plan) if plan.byte_type == "int8" and not plan.uses_bf16 else frozenset()
    ranges = dict(plan.quantized_ranges)
    inputs, quantized = quantizable_inputs(model, ranges), plan.quantized & rewritten.nodes.keys()
    changed = RESCALE.targets(plan) | CHUNK_KERNELS.targets(plan)
    return {
        tensor
        for tensor, around in (rectified(model.main) if listed else {}).items()
        if tensor in listed and all(name in quantized and inputs.get(name) == tensor for name in around.readers)
        if around.source_beside(ranges)
        if changed.isdisjoint([*around.sources.values(), *around.readers.values()])
    }


def through_qdq(surgery: Surgery, tensor: gs.Tensor, precision: Precision, operand: Operand) -> gs.Tensor:
    dtype = numpy_type(precision)
    scales = np.maximum(operand.peaks / operand.largest, float(ml_dtypes.finfo(dtype).smallest_subnormal))
    stored = np.uint8 if operand.is_unsigned else numpy_type(operand.byte_type)
    scale = surgery.constant(f"{tensor.name}/scale", scales, dtype)
    zero_point = surgery.constant(f"{tensor.name}/zero_point", np.zeros_like(scales), stored)
    axis: dict[str, Any] = {} if operand.axis is None else {"axis": operand.axis}
    whole = surgery.add("QuantizeLinear", tensor, scale, zero_point, **axis)
    return surgery.add("DequantizeLinear", whole, scale, zero_point, **axis)


def quantized_only_in(plan: Plan, nodes: frozenset[str], model: Model) -> Plan:
    inputs = quantizable_inputs(model, dict(plan.quantized_ranges))
    tensors = {tensor for name, tensor in inputs.items() if name in nodes}
    ranges = frozenset(one for one in plan.quantized_ranges if one[0] in tensors)
    edits = frozenset(one for one in plan.rewrites if one.key not in FOR_INT8 or one.target in tensors)
    plan = replace(plan, rewrites=edits)
    return replace(plan, quantized=nodes, quantized_ranges=ranges, byte_type=plan.byte_type if nodes else "int8")

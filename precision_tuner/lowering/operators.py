"""Which inputs and outputs of a node take a half-precision type."""

from dataclasses import dataclass

import onnx
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Plan, Precision
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.model import ONNX_DOMAINS, Model, attribute, subgraphs
from precision_tuner.graph.schemas import type_variable

ELEMENT_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
QDQ_OPS = frozenset({"DequantizeLinear", "QuantizeLinear"})
_SCHEMA_TYPES = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}

# ONNX allows these in half precision, but TensorRT does not, or their meaning depends on the type.
_ALWAYS_FP32 = frozenset({
    "Bernoulli", "BitCast", "Celu", "EyeLike", "MeanVarianceNormalization", "NonMaxSuppression", "RandomNormalLike",
    "RandomUniformLike", "Range", "STFT",
})  # fmt: skip
_WITHOUT_BF16 = frozenset({
    "ConvTranspose", "DeformConv", "GRU", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool", "Mish", "NonZero",
    "RoiAlign", "Shrink",
})  # fmt: skip
# Inputs that hold coordinates or counts, not data.
_EXACT_INPUTS = {"Dropout": (1,), "OneHot": (0, 1), "Resize": (1, 2), "Upsample": (1,)}


@dataclass(frozen=True)
class Slots:
    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


def half_on_request(model: Model) -> frozenset[str]:
    """The nodes that take a half precision only if a plan lists them, since TensorRT cannot always build them in it."""
    nodes = frozenset(name for name, node in model.float_nodes.items() if subgraphs(node) or node.op_type in QDQ_OPS)
    return nodes - open_ended_loops(model)


def left_in_fp32(model: Model, plan: Plan) -> frozenset[str]:
    """Without a pin."""
    return (half_on_request(model) - plan.also_half) | open_ended_loops(model)


def half_slots(model: Model, node: NodeProto, precision: Precision) -> Slots:
    """The positions that change type when a node is given `precision`. None do where it must stay in fp32."""
    if (
        precision not in _SCHEMA_TYPES
        or not model.works_on_floats(node)
        or node.domain not in ONNX_DOMAINS
        or node.op_type in _ALWAYS_FP32
        or (precision == "bf16" and node.op_type in _WITHOUT_BF16 | QDQ_OPS)
        or attribute(node, "output_dtype") == TensorProto.FLOAT
        or subgraphs(node)
        or any(name and name not in model.types for name in [*node.input, *node.output])
        or not onnx.defs.has(node.op_type, model.opset)
    ):
        return Slots()
    if node.op_type == "Cast":
        return Slots(outputs=frozenset({0} if model.is_float(node.output[0]) else ()))

    schema = onnx.defs.get_schema(node.op_type, model.opset)
    allowed = {
        rule.type_param_str for rule in schema.type_constraints if _SCHEMA_TYPES[precision] in rule.allowed_type_strs
    }
    inputs = {
        index: type_variable(schema.inputs, index)
        for index, name in enumerate(node.input)
        if model.is_float(name) and index not in _EXACT_INPUTS.get(node.op_type, ())
    }
    if not allowed.issuperset(inputs.values()):
        return Slots()
    outputs = (
        index
        for index, name in enumerate(node.output)
        if name and (type_variable(schema.outputs, index) in inputs.values() or node.op_type == "DequantizeLinear")
    )
    return Slots(frozenset(inputs), frozenset(outputs))

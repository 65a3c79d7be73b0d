"""Which inputs and outputs of a node take a half-precision type."""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from precision_tuner.formats.precisions import NUMBER_TYPES, ByteType, Precision
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.model import ONNX_DOMAINS, Model, attribute, per_model, subgraphs
from precision_tuner.graph.schemas import signature, type_variable

QDQ_OPS = frozenset({"DequantizeLinear", "QuantizeLinear"})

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


@per_model
def half_on_request(model: Model) -> frozenset[str]:
    """The nodes that take a half precision only if a plan lists them, since TensorRT cannot always build them in it.

    Those inside a body follow the node that holds it.
    """
    model = model.main
    nodes = frozenset(name for name, node in model.float_nodes.items() if subgraphs(node) or node.op_type in QDQ_OPS)
    return nodes - open_ended_loops(model)


def half_slots(model: Model, node: NodeProto, half: Precision, opset: int) -> tuple[frozenset[int], frozenset[int]]:
    """The positions of the inputs and outputs that take `half` at that opset. None do where it must stay in fp32."""
    op = node.op_type
    if (
        not model.works_on_floats(node)
        or node.domain not in ONNX_DOMAINS
        or op in _ALWAYS_FP32
        or (half == "bf16" and op in _WITHOUT_BF16 | QDQ_OPS)
        or attribute(node, "output_dtype") == TensorProto.FLOAT
        or subgraphs(node)
        or any(name and name not in model.types for name in node.input[:] + node.output[:])
        or not onnx.defs.has(op, opset)
    ):
        return frozenset(), frozenset()
    if op == "Cast":
        return frozenset(), frozenset({0} if model.is_float(node.output[0]) else ())

    parameters, results, allowed = signature(op, opset, NUMBER_TYPES[half].element)
    data = [at for at, name in enumerate(node.input[:]) if model.is_float(name) and at not in _EXACT_INPUTS.get(op, ())]
    inputs = {at: type_variable(parameters, at) for at in data}
    if not allowed.issuperset(inputs.values()):
        return frozenset(), frozenset()
    made = {at: type_variable(results, at) for at, name in enumerate(node.output[:]) if name}
    outputs = [at for at in made if made[at] in inputs.values() or op == "DequantizeLinear"]
    return frozenset(inputs), frozenset(outputs)


def numpy_type(precision: Precision | ByteType) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(NUMBER_TYPES[precision].element)

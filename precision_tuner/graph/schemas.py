"""What ONNX's operator schemas allow."""

from collections.abc import Sequence

import onnx
from onnx import NodeProto, TensorProto

from precision_tuner.graph.model import ONNX_DOMAINS, Model


def accepts_float(model: Model, node: NodeProto, tensor: str) -> bool:
    if node.domain not in ONNX_DOMAINS or not onnx.defs.has(node.op_type, model.opset) or tensor not in node.input:
        return True
    schema = onnx.defs.get_schema(node.op_type, model.opset)
    variable = type_variable(schema.inputs, list(node.input).index(tensor))
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    return "tensor(float)" in allowed.get(variable, [variable])


def type_variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    return parameters[min(index, len(parameters) - 1)].type_str  # the last one may be variadic


def schema_type(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"

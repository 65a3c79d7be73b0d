"""What ONNX's operator schemas allow."""

from functools import cache

import onnx
from onnx import NodeProto, TensorProto

from precision_tuner.graph.model import ONNX_DOMAINS, Model


def accepts_float(model: Model, node: NodeProto, tensor: str) -> bool:
    if node.domain not in ONNX_DOMAINS or not onnx.defs.has(node.op_type, model.opset) or tensor not in node.input:
        return True
    inputs, _, allowed = signature(node.op_type, model.opset, TensorProto.FLOAT)
    return type_variable(inputs, list(node.input).index(tensor)) in {*allowed, "tensor(float)"}


@cache
def signature(op: str, opset: int, element: int) -> tuple[list[str], list[str], set[str]]:
    """The type variables of an operator's inputs and of its outputs, and those that allow `element`."""
    schema = onnx.defs.get_schema(op, opset)
    allowed = {one.type_param_str for one in schema.type_constraints if schema_type(element) in one.allowed_type_strs}
    return [one.type_str for one in schema.inputs], [one.type_str for one in schema.outputs], allowed


def type_variable(variables: list[str], index: int) -> str:
    return variables[min(index, len(variables) - 1)]  # the last one may be variadic


def schema_type(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"

"""Tell a graph's constants, however they are written, from the nodes that compute."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto

from precision_tuner.graph.model import ONNX_DOMAINS


def constants_and_nodes(
    graph: GraphProto, outer: Mapping[str, TensorProto], computed: Collection[str] = ()
) -> tuple[dict[str, TensorProto], list[NodeProto]]:
    """`outer` are the constants of the graphs around it. The nodes that make the tensors in `computed` stay."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        foldable = node.domain in ONNX_DOMAINS and not any(name in computed for name in node.output[:])
        if foldable and node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
            constants[node.output[0]] = tensor
        elif foldable and node.op_type == "Identity" and ((source := node.input[0]) in constants or source in outer):
            constants[node.output[0]] = constants[source] if source in constants else outer[source]
        else:
            nodes.append(node)
    return constants, nodes


def _constant_of(node: NodeProto) -> TensorProto | None:
    for entry in node.attribute:
        if entry.name == "value":
            return entry.t
        if entry.name.startswith(("value_float", "value_int")):
            dtype = np.float32 if "float" in entry.name else np.int64
            return onnx.numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(entry), dtype))
    return None

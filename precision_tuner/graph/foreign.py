"""Operators that ONNX does not define: those of ONNX Runtime, and TensorRT plugins."""

import re

import onnx
import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, TensorProto

from precision_tuner.graph import sessions
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import ONNX_DOMAINS, Model, Tensors, all_nodes, tensors_read, with_inner_nodes
from precision_tuner.graph.schemas import accepts_float, schema_type
from precision_tuner.graph.surgery import Surgery, become

_PLUGIN_DOMAIN = "trt.plugins"  # TensorRT goes by an operator's name alone, but ONNX's own tools need a domain


def foreign_nodes(model: Model) -> list[NodeProto]:
    """With each If, Loop or Scan that holds one."""
    return [node for node in model.main.nodes.values() if any(map(_is_foreign, with_inner_nodes(node)))]


def _is_foreign(node: NodeProto) -> bool:
    return not onnx.defs.has(node.op_type, "" if node.domain in ONNX_DOMAINS else node.domain)


def blamed_node(model: Model, error: BaseException | None) -> NodeProto | None:
    """The one that ONNX Runtime names as its reason for not loading the model."""
    nodes = filter(_is_foreign, all_nodes(model.proto))
    return next((node for node in nodes if re.search(rf"\b{re.escape(node.op_type)}\b", str(error))), None)


def declare_domains(proto: ModelProto) -> None:
    """Graphs that were edited by hand often lack the import, without which nothing can be inferred."""
    declared = {*ONNX_DOMAINS, *(entry.domain for entry in proto.opset_import)}
    used = {node.domain for node in all_nodes(proto)}
    proto.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(used - declared))


def with_foreign_types(model: Model) -> Model:
    """ONNX's type inference stops at such an operator, so ask ONNX Runtime what it returns, or else guess."""
    if not (nodes := foreign_nodes(model)):
        return model
    untyped = [name for node in nodes for name in node.output if name and name not in model.types]
    try:
        results = sessions.open_session(with_outputs(model, untyped).path).get_outputs()
    except Exception as error:
        if blamed_node(model, error) is None:
            return model  # making the reference meets the same fault, and explains it
        for node in all_nodes(model.proto):
            if node.domain in ONNX_DOMAINS and _is_foreign(node):
                node.domain = _PLUGIN_DOMAIN
        declare_domains(model.proto)
        types = {name: _guessed_type(model, name) for name in untyped}
    else:
        elements = {schema_type(element): element for element in TensorProto.DataType.values()}
        types = {one.name: elements[one.type] for one in results if one.name in untyped and one.type in elements}
    graph = model.proto.graph
    annotations = [value for value in graph.value_info if value.name not in types]
    annotations += [onnx.helper.make_tensor_value_info(name, element, None) for name, element in types.items()]
    del graph.value_info[:]
    graph.value_info.extend(annotations)
    return Model(model.proto, model.files)


def _guessed_type(model: Model, tensor: str) -> int:
    """The fp32 engine that serves as the reference confirms it."""
    is_float = all(accepts_float(model, reader, tensor) for reader in model.consumers(tensor))
    return TensorProto.FLOAT if is_float else TensorProto.INT32


def foreign_results(model: Model) -> list[str]:
    return [name for node in foreign_nodes(model) for name in node.output if name]


def without_foreign_nodes(model: Model, results: Tensors) -> tuple[Model, dict[str, str]]:
    """A model that takes their results as inputs and gives their operands as outputs, and the input for each result.

    Each leaves an Identity of its name, so that plans for this model fit the whole one.
    """
    surgery, inputs = Surgery(model), {}
    for foreign in foreign_nodes(model):
        for operand in tensors_read(foreign):
            if operand in model.producers and model.is_float(operand):
                surgery.expose(gs.Variable(operand))
        node = surgery.nodes[foreign.name]
        first, *others = (tensor for tensor in node.outputs if tensor.name)
        become(node, "Identity", surgery.variable(first.name))
        node.outputs = [first]
        for name, fed in [(first.name, node.inputs[0]), *((other.name, other) for other in others)]:
            inputs[name] = surgery.add_input(fed, model.types[name], [None] * results[name].ndim).name
        surgery.expose(first)
    return surgery.finish(), inputs

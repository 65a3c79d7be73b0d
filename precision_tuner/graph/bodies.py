"""Bring the bodies of If, Loop and Scan into a form that can be retyped like the rest of the graph."""

from onnx import GraphProto, ModelProto, TensorProto

from precision_tuner.graph.model import attribute, nested_graphs, subgraphs
from precision_tuner.graph.names import Names, all_names
from precision_tuner.graph.weights import INLINE_BYTES, byte_size


def name_tensors_apart(proto: ModelProto) -> None:
    """Bodies may reuse each other's names, even for other types. The main graph's names stay."""
    names, seen = Names(all_names(proto)), set[str]()

    def visit(graph: GraphProto, outer: dict[str, str]) -> None:
        made = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        made.update(name for node in graph.node for name in node.output if name)
        renamed = outer | {name: names.fresh(name) for name in sorted(made & seen)}
        seen.update(made)
        if renamed:
            for value in [*graph.input, *graph.output, *graph.value_info]:
                value.name = renamed.get(value.name, value.name)
            for tensor in graph.initializer:
                tensor.name = renamed.get(tensor.name, tensor.name)
        for node in graph.node:
            if renamed:
                node.input[:] = [renamed.get(name, name) for name in node.input]
                node.output[:] = [renamed.get(name, name) for name in node.output]
            for body in subgraphs(node):
                visit(body, renamed)

    visit(proto.graph, {})


def hoist_weights(graph: GraphProto) -> None:
    """Move the bodies' large constants to the main graph, whose weights stay on disk."""
    for body in list(nested_graphs(graph))[1:]:
        fixed = {value.name for value in [*body.input, *body.output]}
        for index, tensor in reversed(list(enumerate(body.initializer))):
            if tensor.name not in fixed and byte_size(tensor) > INLINE_BYTES:
                graph.initializer.append(tensor)
                del body.initializer[index]
        for index, node in reversed(list(enumerate(body.node))):
            value = attribute(node, "value") if node.op_type == "Constant" and node.output[0] not in fixed else None
            if isinstance(value, TensorProto) and byte_size(value) > INLINE_BYTES:
                value.name = node.output[0]
                graph.initializer.append(value)
                del body.node[index]

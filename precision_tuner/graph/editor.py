"""Derive a new model from an existing one, node by node."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from precision_tuner.files import Workspace
from precision_tuner.graph.model import Array, Model, nested_graphs, tensors_read
from precision_tuner.plan import Plan

# Shape inference reads small constants, so they stay in the graph.
_INLINE_BYTES = 4096

Branch = Callable[[], Mapping[str, str]]  # adds nodes, and returns its own name for each of an If's outputs


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


class WeightFile:
    """Moves large tensors out of a graph and into one file of a model's folder."""

    def __init__(self, files: Workspace) -> None:
        self._path = files.new_file(".weights")

    def store(self, array: Array, name: str) -> TensorProto:
        tensor = onnx.numpy_helper.from_array(array, name)
        if array.nbytes <= _INLINE_BYTES or not tensor.HasField("raw_data"):
            return tensor
        with self._path.open("ab") as stream:
            offset = stream.tell()
            length = stream.write(tensor.raw_data)
        stub = TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": self._path.name, "offset": offset, "length": length}.items():
            stub.external_data.add(key=key, value=str(value))
        return stub


class Editor:
    """Starts with a model's inputs, outputs and constants, and no nodes. Add nodes in topological order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.names = Names(all_names(model.proto))
        self._nodes: list[NodeProto] = []
        self._constants = dict(model.constants)
        self._extra_outputs: dict[str, None] = {}
        self._extra_inputs: list[ValueInfoProto] = []
        self._weights = WeightFile(model.files)

    def keep(self, node: NodeProto) -> NodeProto:
        """Append a copy of a node, which the caller may go on to change."""
        copy = NodeProto()
        copy.CopyFrom(node)
        self._nodes.append(copy)
        return copy

    def add(self, op: str, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> str:
        """Append a new node and return its output."""
        name = self.names.fresh(f"{inputs[0]}/{op}")
        output = output or self.names.fresh(f"{name}_output")
        self._nodes.append(onnx.helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def replace(self, node: NodeProto, op: str, inputs: Sequence[str], **attributes: Any) -> None:
        """Append a new node under the name and outputs of an old one."""
        self._nodes.append(onnx.helper.make_node(op, inputs, node.output, node.name, **attributes))

    def add_if(self, condition: str, results: Mapping[str, int], then: Branch, otherwise: Branch) -> None:
        """Append an If whose outputs and their types are `results`."""

        def body(add_nodes: Branch) -> GraphProto:
            start, names = len(self._nodes), add_nodes()
            outputs = [onnx.helper.make_tensor_value_info(names[name], kind, None) for name, kind in results.items()]
            graph = onnx.helper.make_graph(self._nodes[start:], "branch", [], outputs)
            del self._nodes[start:]
            return graph

        name, on, off = self.names.fresh("If"), body(then), body(otherwise)
        self._nodes.append(
            onnx.helper.make_node("If", [condition], list(results), name, then_branch=on, else_branch=off)
        )

    def add_input(self, wanted_name: str, element_type: int, shape: Sequence[int]) -> str:
        name = self.names.fresh(wanted_name)
        self._extra_inputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
        return name

    def set_constant(self, name: str, array: Array) -> str:
        self._constants[name] = self._weights.store(array, name)
        return name

    def add_constant(self, wanted_name: str, array: Array) -> str:
        return self.set_constant(self.names.fresh(wanted_name), array)

    def expose(self, tensor: str) -> None:
        if tensor not in self.model.outputs:
            self._extra_outputs[tensor] = None

    def finish(self) -> Model:
        """The new model, without the nodes and constants that no output needs."""
        needed = {*self.model.outputs, *self._extra_outputs}
        live = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                live.append(node)
                needed.update(tensors_read(node))
        proto = ModelProto()
        proto.CopyFrom(self.model.proto)
        graph = proto.graph
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(reversed(live))
        graph.initializer.extend(tensor for name, tensor in self._constants.items() if name in needed)
        graph.value_info.extend(value for value in self.model.proto.graph.value_info if value.name in needed)
        graph.input.extend(self._extra_inputs)
        graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, self._extra_outputs))
        return Model(proto, self.model.files)

    def finish_with_pins(self, plan: Plan) -> tuple[Model, Plan]:
        """The new model, and the plan with every added node pinned."""
        model = self.finish()
        return model, replace(plan, pinned=plan.pinned | (model.nodes.keys() - self.model.nodes.keys()))


def all_names(proto: ModelProto) -> set[str]:
    names: set[str] = set()
    for graph in nested_graphs(proto.graph):
        names.update(value.name for value in graph.input)
        names.update(tensor.name for tensor in graph.initializer)
        for node in graph.node:
            names.update([node.name, *node.output])
    return names


def name_nodes(proto: ModelProto) -> None:
    """Give every node a unique name. An unnamed node gets TensorRT's name for it."""
    nodes = [node for graph in nested_graphs(proto.graph) for node in graph.node]
    names = Names(node.name for node in nodes)
    seen = {""}
    for node in nodes:
        if node.name in seen:
            node.name = names.fresh(node.name or f"node_of_{next(filter(None, node.output), node.op_type)}")
        seen.add(node.name)


def with_outputs(model: Model, tensors: Iterable[str]) -> Model:
    editor = Editor(model)
    for node in model.nodes.values():
        editor.keep(node)
    for tensor in tensors:
        editor.expose(tensor)
    return editor.finish()

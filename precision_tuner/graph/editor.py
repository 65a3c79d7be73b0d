"""Derive a new model from an existing one, node by node."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Array, Model, nested_graphs, tensors_read
from precision_tuner.graph.weights import WeightFile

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


class Editor:
    """Starts with a model's inputs, outputs and constants, and no nodes. Add nodes in topological order."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.names = Names(all_names(model.proto))
        self._nodes: list[NodeProto] = []
        self._constants = dict(model.constants)
        self._extra_outputs: dict[str, None] = {}
        self._extra_inputs: list[ValueInfoProto] = []
        self._weights = WeightFile.among(model.files)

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

    @property
    def last_node(self) -> NodeProto:
        return self._nodes[-1]

    @contextmanager
    def inside(self, body: GraphProto) -> Iterator[None]:
        """The nodes added meanwhile replace those of `body`."""
        outer, self._nodes = self._nodes, []
        yield
        live = _live(self._nodes, {value.name for value in body.output})
        del body.node[:]
        body.node.extend(live)
        self._nodes = outer

    def add_if(self, condition: str, results: Mapping[str, int], then: Branch, otherwise: Branch) -> None:
        """Append an If whose outputs and their types are `results`."""

        def body(add_nodes: Branch) -> GraphProto:
            graph = GraphProto(name="branch")
            with self.inside(graph):
                names = add_nodes()
                graph.output.extend(_value(names[name], kind) for name, kind in results.items())
            return graph

        name, on, off = self.names.fresh("If"), body(then), body(otherwise)
        self._nodes.append(
            onnx.helper.make_node("If", [condition], list(results), name, then_branch=on, else_branch=off)
        )

    def add_input(self, wanted_name: str, element_type: int, shape: Sequence[int]) -> str:
        return self.declare_input(self.names.fresh(wanted_name), element_type, shape)

    def declare_input(self, name: str, element_type: int, shape: Sequence[int | None]) -> str:
        self._extra_inputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
        return name

    def set_constant(self, name: str, array: Array) -> str:
        self._constants[name] = self._weights.store(name, array.shape, [array])
        return name

    def convert_constant(self, constant: str, wanted_name: str, convert: Callable[[Array], Array]) -> str:
        """Add a constant that is `convert` of each of another's values."""
        name, dims = self.names.fresh(wanted_name), self.model.constants[constant].dims
        self._constants[name] = self._weights.store(name, dims, map(convert, self.model.chunks(constant)))
        return name

    def add_constant(self, wanted_name: str, array: Array) -> str:
        return self.set_constant(self.names.fresh(wanted_name), array)

    def expose(self, tensor: str) -> None:
        if tensor not in self.model.outputs:
            self._extra_outputs[tensor] = None

    def finish(self) -> Model:
        """The new model, without the nodes and constants that no output needs."""
        needed = {*self.model.outputs, *self._extra_outputs}
        live = _live(self._nodes, needed)
        proto = ModelProto()
        proto.CopyFrom(self.model.proto)
        graph = proto.graph
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(live)
        graph.initializer.extend(tensor for name, tensor in self._constants.items() if name in needed)
        declared = {*self._extra_outputs, *(value.name for value in self._extra_inputs)}
        described = needed - declared
        graph.value_info.extend(value for value in self.model.proto.graph.value_info if value.name in described)
        graph.input.extend(self._extra_inputs)
        graph.output.extend(_value(name, self.model.types.get(name)) for name in self._extra_outputs)
        return Model(proto, self.model.files)

    def finish_with_pins(self, plan: Plan) -> tuple[Model, Plan]:
        """The new model, and the plan with every added node pinned."""
        model = self.finish()
        return model, replace(plan, pinned=plan.pinned | (model.nodes.keys() - self.model.nodes.keys()))


def _live(nodes: list[NodeProto], needed: set[str]) -> list[NodeProto]:
    """Those that lead to the `needed` tensors, to which all that they read is added."""
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            live.append(node)
            needed.update(tensors_read(node))
    return live[::-1]


def _value(name: str, element_type: int | None) -> ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, element_type, None) if element_type else ValueInfoProto(name=name)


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


_AXES_AS_INPUT_OPSET = 18


def add_reduction(editor: Editor, op: str, tensor: str, axes: list[int]) -> str:
    if editor.model.opset < _AXES_AS_INPUT_OPSET:
        return editor.add(op, [tensor], axes=axes)
    return editor.add(op, [tensor, editor.add_constant(f"{tensor}/axes", np.array(axes, np.int64))])

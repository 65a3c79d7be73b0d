"""Edit a model with onnx-graphsurgeon, and lose nothing on the way there and back.

Only nodes, their links, their numbers and their bodies enter the library. It cannot read weights that are on disk, and
it drops or alters metadata, some attributes and some types, so all of those are put back from the original.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike, DTypeLike
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.extract import expose_and_prune, prune
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Array, Model, body_reads, nested_graphs, subgraphs
from precision_tuner.graph.names import Names, all_names
from precision_tuner.graph.scopes import Scopes
from precision_tuner.graph.weights import WeightFile, read_values

_ORIGINAL = "precision_tuner.original"  # an attribute that says where the rest of a node is, and follows its copies
_AXES_AS_INPUT_OPSET = 18


class Surgery:
    """New nodes may be added in any order, and find their own way into the right body.

    Constants appear as variables, whose values this object holds. `model` and `nodes` cover the bodies too.
    """

    def __init__(self, model: Model, *, short_names: bool = False) -> None:
        """`short_names` save time and memory in a graph that nobody reads."""
        self.model, self._short_names = (model := flat(model)), short_names
        self.names = Names(all_names(model.proto))
        self.added: set[str] = set()  # the names of the new nodes
        self._constants = dict(model.constants)
        self._weights = WeightFile.among(model.files)
        self._exposed: list[str] = []
        self._originals: list[Any] = []  # the graphs, and the nodes of which some part was left out
        outline = ModelProto(graph=model.proto.graph, opset_import=model.proto.opset_import)
        self._strip(outline.graph, model.proto.graph)
        self.graph = gs.import_onnx(outline)
        self._scopes = Scopes(self.graph) if model.main is not model else None
        self._scope = None if self._scopes else self.graph  # where new nodes go, if that is known
        self._unplaced: list[gs.Node] = []
        self._set_in_bodies: dict[str, dict[str, TensorProto]] = {}  # by the number that `_strip` gives the body
        self.graphs: list[gs.Graph] = self._scopes.graphs if self._scopes else [self.graph]  # outer before inner
        self.nodes: dict[str, gs.Node] = {node.name: node for graph in self.graphs for node in graph.nodes}
        sources = [tensor for graph in self.graphs for tensor in graph.inputs]
        sources += [self.nodes[name].outputs[0] for name in self.nodes.keys() - model.nodes.keys()]
        self.sources: dict[str, gs.Tensor] = {tensor.name: tensor for tensor in sources}  # inputs and constants

    def add(self, op: str, *inputs: gs.Tensor, output: gs.Tensor = None, **attributes: Any) -> gs.Tensor:
        """Add a node and return its result. Unlike `Graph.layer`, this takes constant time."""
        name = self.names.fresh("n" if self._short_names else f"{inputs[0].name}/{op}")
        output = output or self.variable(f"{name}_output")
        nodes = self._unplaced if self._scope is None else self._scope.nodes
        nodes.append(gs.Node(op, name, attributes, inputs, [output]))
        self.added.add(name)
        return output

    def add_after(self, node: gs.Node, op: str, *operands: gs.Tensor) -> gs.Node:
        """Pass a node's result through a new node, which is returned."""
        result, node.outputs[0] = node.outputs[0], self.variable(f"{node.outputs[0].name}/before_{op}")
        return self.add(op, node.outputs[0], *operands, output=result).inputs[0]

    def add_reduction(self, op: str, tensor: gs.Tensor, axes: list[int]) -> gs.Tensor:
        if self.model.opset < _AXES_AS_INPUT_OPSET:
            return self.add(op, tensor, axes=axes)
        return self.add(op, tensor, self.constant(f"{tensor.name}/axes", axes, np.int64))

    @contextmanager
    def inside(self, body: gs.Graph) -> Iterator[None]:
        """The nodes that are added meanwhile go to `body`."""
        outer, self._scope = self._scope, body
        yield
        self._scope = outer

    def home_of(self, tensor: gs.Tensor) -> gs.Graph:
        """The graph that made a tensor before any edit."""
        return self._scopes.homes.get(tensor.name, self.graph) if self._scopes else self.graph

    def tensors(self) -> dict[str, gs.Tensor]:
        nodes = [*self.nodes.values(), *self._unplaced, *self.graph.nodes]
        return self.sources | {tensor.name: tensor for node in nodes for tensor in [*node.inputs, *node.outputs]}

    def variable(self, wanted_name: str) -> gs.Variable:
        return gs.Variable(self.names.fresh(wanted_name))

    def add_input(self, tensor: gs.Variable, element: int, shape: Sequence[int | None] | None) -> gs.Variable:
        tensor.dtype, tensor.shape = element, shape
        self.graph.inputs.append(tensor)
        return tensor

    def expose(self, tensor: gs.Tensor) -> str:
        assert self.home_of(tensor) is self.graph, "a tensor of a body cannot be an output"
        self._exposed.append(tensor.name)
        return tensor.name

    def values(self, constant: gs.Tensor) -> Array:
        return read_values(self._constants[constant.name], self.model.files.folder)

    def constant(self, wanted_name: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> gs.Variable:
        return self.set_values(self.variable(wanted_name), np.asarray(values, dtype))

    def set_values(self, tensor: gs.Tensor, values: Array) -> gs.Tensor:
        """A tensor that a node computed becomes a constant."""
        tensor.inputs.clear()
        if (home := self.home_of(tensor)) is not self.graph:  # it may be the body's result, so it stays there
            self._constants[tensor.name] = numpy_helper.from_array(values, tensor.name)
            self._set_in_bodies.setdefault(home.doc_string, {})[tensor.name] = self._constants[tensor.name]
        else:
            self._constants[tensor.name] = self._weights.store(tensor.name, values.shape, [values])
        return tensor

    def converted(self, constant: str, wanted_name: str, convert: Callable[[Array], Array]) -> gs.Variable:
        """A new constant, made from another piece by piece."""
        tensor, dims = self.variable(wanted_name), self.model.constants[constant].dims
        self._constants[tensor.name] = self._weights.store(tensor.name, dims, map(convert, self.model.chunks(constant)))
        return tensor

    def exported(self, graph: gs.Graph) -> GraphProto:
        """A body may be given to a node in this form, which takes far less memory."""
        _sort(graph, early=self.added)
        return OnnxExporter.export_graph(graph, do_type_check=False)

    def finish(self) -> Model:
        """The new model, without the nodes and constants that no output needs."""
        if self._scopes:
            self._scopes.place(self._unplaced, set(self._exposed))
        fields = {field.name: value for field, value in self.model.proto.ListFields()}
        fields["graph"] = self.exported(self.graph)
        proto = ModelProto(**fields)
        self._restore(proto.graph)
        del proto.graph.initializer[:]
        homes = self._scopes.homes if self._scopes else {}
        own = (one for name, one in self._constants.items() if homes.get(name, self.graph) is self.graph)
        proto.graph.initializer.extend(own)
        for body in list(nested_graphs(proto.graph))[:0:-1] if self._scopes else ():
            prune(body)
        expose_and_prune(proto.graph, self._exposed, self.model)
        return Model(proto, self.model.files)

    def finish_with_pins(self, plan: Plan) -> tuple[Model, Plan]:
        """The new model, and the plan with every new node pinned."""
        return self.finish(), replace(plan, pinned=plan.pinned | self.added)

    def _strip(self, graph: GraphProto, original: GraphProto) -> None:
        graph.doc_string = str(len(self._originals))
        self._originals.append(original)
        graph.input.extend(ValueInfoProto(name=tensor.name) for tensor in graph.initializer)
        del graph.initializer[:], graph.value_info[:]
        for value in [*graph.input, *graph.output]:
            value.ClearField("type")
        for node, whole in zip(graph.node, original.node, strict=True):
            if node.metadata_props or node.doc_string or not all(map(_survives, node.attribute[:])):
                del node.attribute[:]
                node.attribute.extend(filter(_survives, whole.attribute))
                node.attribute.add(name=_ORIGINAL, type=AttributeProto.INT, i=len(self._originals))
                self._originals.append(whole)
            for body, whole_body in zip(subgraphs(node), subgraphs(whole), strict=True) if node.attribute else ():
                self._strip(body, whole_body)

    def _restore(self, graph: GraphProto) -> None:
        for node in graph.node if len(self._originals) > 1 else ():
            attributes = {entry.name: index for index, entry in enumerate(node.attribute)}
            if _ORIGINAL in attributes:
                whole = self._originals[node.attribute.pop(attributes[_ORIGINAL]).i]
                node.attribute.extend(one for one in whole.attribute if not (_survives(one) or one.name in attributes))
                node.MergeFrom(NodeProto(metadata_props=whole.metadata_props, doc_string=whole.doc_string or None))
            for body in subgraphs(node) if attributes else ():
                self._restore(body)
        if graph.doc_string:  # else it is a new body
            whole = self._originals[int(graph.doc_string)]
            inputs, outputs = [one for one in graph.input if one.HasField("type")], graph.output[len(whole.output) :]
            del graph.input[:], graph.output[:], graph.value_info[:]
            graph.MergeFrom(GraphProto(input=[*whole.input, *inputs], output=[*whole.output, *outputs]))
            changed = self._set_in_bodies.get(graph.doc_string, {})
            constants = {tensor.name: tensor for tensor in whole.initializer} | changed
            graph.MergeFrom(GraphProto(initializer=constants.values(), value_info=whole.value_info))
            graph.doc_string = whole.doc_string


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a large edit, whose many objects Python would scan again and again. They are freed right after it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            gc.collect(1)


def become(node: gs.Node, op: str, *inputs: gs.Tensor, **attributes: Any) -> None:
    """Make a node another operator, under the same name and with the same results."""
    node.op, node.inputs, node.attrs, node.domain = op, inputs, attributes, None


def _survives(entry: AttributeProto) -> bool:
    return entry.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.GRAPH) or bool(entry.ints)


def _sort(graph: gs.Graph, early: Collection[str]) -> set[str]:
    """Keep the order, but run the `early` nodes as soon as their inputs exist. Returns all that the graph reads.

    `Graph.toposort` goes level by level, which would keep the results of all branches in memory at once.
    """
    pending, waiting = [], defaultdict(list)
    for node in sorted(graph.nodes, key=lambda node: node.name not in early)[::-1]:
        bodies: list[Iterable[str]] = [_sort(body, early) for body in node.attrs.values() if isinstance(body, gs.Graph)]
        bodies += [body_reads(body) for body in node.attrs.values() if isinstance(body, GraphProto)]
        pending.append((node, {tensor.name for tensor in node.inputs}.union(*bodies)))
    read = {tensor.name for tensor in graph.outputs}.union(*(names for _, names in pending))
    unmade, graph.nodes = {tensor.name for node in graph.nodes for tensor in node.outputs} - {""}, []
    while pending:
        node, names = entry = pending.pop()
        if missing := unmade & names:
            waiting[min(missing)].append(entry)
            continue
        graph.nodes.append(node)
        for tensor in node.outputs:
            unmade.discard(tensor.name)
            pending += reversed(waiting.pop(tensor.name, ()))
    assert not waiting, "the edit made a cycle"
    return read

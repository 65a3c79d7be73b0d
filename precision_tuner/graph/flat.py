"""A view of a model in which the nodes inside If, Loop and Scan stand beside those of the main graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from precision_tuner.graph.constants import constants_and_nodes
from precision_tuner.graph.model import LINK, SHAPE_OPS, Body, InputSpec, Model, attribute, per_model, subgraphs

_Passed = tuple[dict[str, list[str]], list[list[str]]]  # the sources of each input of a body, and of each result


def flat(model: Model) -> Model:
    """The view in which every query covers the bodies. Without bodies, that is the model itself."""
    return _flat_if_nested(model.main) or model


@per_model
def _flat_if_nested(model: Model) -> Model | None:
    return _FlatModel(model) if any(map(subgraphs, model.nodes.values())) else None


class _FlatModel(Model):
    """An If, Loop or Scan stands just before its inner nodes, and neither reads nor makes a tensor.

    What it hands over the boundary of a body goes through a link instead, which is a producer and a consumer but is
    not among the `nodes`. What a body captures is read directly. The constants of bodies count as `constants`.
    """

    def __init__(self, main: Model) -> None:
        super().__init__(main.proto, main.files)
        self._main = main
        self.nodes, self.constants, self.body_of = {}, dict(main.constants), {}
        self.flow = list(self._enter(main.nodes.values(), None))

    def __reduce__(self) -> tuple[Any, ...]:
        return flat, (self._main,)

    @property
    def main(self) -> Model:
        return self._main

    def _enter(self, nodes: Iterable[NodeProto], body: Body | None) -> Iterator[NodeProto]:
        for node in nodes:
            self.nodes[node.name] = node
            if body is not None:
                self.body_of[node.name] = body
            if not subgraphs(node):
                yield node
                continue
            entries, exits = _links(node)
            steps = list(entries)
            for entry in (entry for entry in node.attribute if entry.HasField("g")):
                steps += self._enter(self._without_constants(entry.g), Body(node.name, entry.name))
            yield from steps * (1 if node.op_type == "If" else 2) + exits

    def _without_constants(self, body: GraphProto) -> list[NodeProto]:
        constants, nodes = constants_and_nodes(body, self.constants)
        for name in [name for name in constants if all(name != value.name for value in body.input)]:
            self.constants[name] = TensorProto()
            self.constants[name].CopyFrom(constants[name])
            self.constants[name].name = name
        return nodes

    @cached_property
    def producers(self) -> dict[str, NodeProto]:
        return {tensor: node for node in self.flow for tensor in node.output if tensor}

    @cached_property
    def _consumers(self) -> dict[str, list[NodeProto]]:
        consumers = defaultdict(list)
        for node in {node.name: node for node in self.flow if node.op_type not in SHAPE_OPS}.values():
            for tensor in dict.fromkeys(filter(None, node.input)):
                consumers[tensor].append(node)
        return dict(consumers)

    @cached_property
    def inputs(self) -> dict[str, InputSpec]:
        return self._main.inputs

    @cached_property
    def _inferred(self) -> dict[str, tuple[int, tuple[int | None, ...] | None]]:
        return self._main._inferred


def _links(holder: NodeProto) -> tuple[list[NodeProto], list[NodeProto]]:
    """Those that make the inputs of its bodies, and those that make its own results."""

    entering, leaving = (_passed_by_loop if holder.op_type in ("Loop", "Scan") else _passed_by_branches)(holder)
    entries = [_link(name, sources) for name, sources in entering.items()]
    return entries, [_link(name, sources) for name, sources in zip(holder.output, leaving, strict=False) if name]


def _link(target: str, sources: list[str]) -> NodeProto:
    name = f"\0{target}"  # which no node has
    return NodeProto(name=name, op_type=LINK, input=filter(None, sources), output=[target])


def _passed_by_branches(holder: NodeProto) -> _Passed:
    """For an operator other than If, anything may go anywhere."""
    bodies = subgraphs(holder)
    entering = {value.name: holder.input[:] for body in bodies for value in body.input}
    if holder.op_type == "If":
        return entering, [[body.output[at].name for body in bodies] for at in range(len(holder.output))]
    return entering, [[value.name for body in bodies for value in body.output]] * len(holder.output)


def _passed_by_loop(holder: NodeProto) -> _Passed:
    """The carried values come first, and may come from the start or from the trip before."""
    (body,), is_loop = subgraphs(holder), holder.op_type == "Loop"
    controls = 2 if is_loop else 0  # the number of the trip and the condition
    taken = [value.name for value in body.input[controls:]]
    given, returned = holder.input[controls:], [value.name for value in body.output[1 if is_loop else 0 :]]
    count = len(taken) - attribute(holder, "num_scan_inputs", 0)
    carried = [[given[at], returned[at]] for at in range(count)]
    entering: dict[str, list[str]] = {value.name: [] for value in body.input[:controls]}
    entering |= dict(zip(taken, carried + [[name] for name in given[count:]], strict=False))
    return entering, carried + [[name] for name in returned[count:]]

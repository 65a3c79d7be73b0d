"""Unique names for nodes and tensors."""

from collections.abc import Iterable

from onnx import ModelProto

from precision_tuner.graph.model import all_nodes, nested_graphs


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


def all_names(proto: ModelProto) -> set[str]:
    names: set[str] = set()
    for graph in nested_graphs(proto.graph):
        names.update(value.name for value in graph.input)
        names.update(tensor.name for tensor in graph.initializer)
        for node in graph.node:
            names.update([node.name, *node.output[:]])
    return names


def name_nodes(proto: ModelProto) -> None:
    """Give every node a unique name. An unnamed node gets TensorRT's name for it."""
    nodes = all_nodes(proto)
    names = Names(node.name for node in nodes)
    seen = {""}
    for node in nodes:
        if node.name in seen:
            node.name = names.fresh(node.name or f"node_of_{next(filter(None, node.output), node.op_type)}")
        seen.add(node.name)

"""Unique names for nodes and tensors."""

from collections.abc import Iterable

from onnx import GraphProto, ModelProto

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
    """Give every node a unique name. An unnamed node gets TensorRT's name for it.

    A body that repeats earlier names has its role put before all of its own, so that one pattern selects it.
    """
    names, seen = Names(node.name for node in all_nodes(proto)), set[str]()

    def visit(graph: GraphProto, role: str) -> None:
        is_repeated = bool(role) and any(node.name in seen for node in graph.node)
        for node in graph.node:
            wanted = node.name or f"node_of_{next(filter(None, node.output), node.op_type)}"
            if is_repeated or not node.name or node.name in seen:
                node.name = names.fresh(f"{role}/{wanted.removeprefix('/')}" if is_repeated else wanted)
            seen.add(node.name)
        for entry in [entry for node in graph.node for entry in node.attribute[:] if entry.HasField("g")]:
            visit(entry.g, entry.name)

    visit(proto.graph, "")

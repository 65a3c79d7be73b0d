"""Which graph each node of an edited model belongs in: the main one, or a body at some depth."""

from collections.abc import Iterator
from itertools import takewhile

import onnx_graphsurgeon as gs

_Path = tuple[int, ...]  # the identities of the graphs from the main one inward


class Scopes:
    """Made before any edit."""

    def __init__(self, main: gs.Graph) -> None:
        self._paths = dict(_paths(main, ()))
        self._graphs = {id(graph): graph for graph in [main, *main.subgraphs(recursive=True)]}
        self.graphs: list[gs.Graph] = list(self._graphs.values())
        self.homes: dict[str, gs.Graph] = {  # the graph that makes each tensor
            tensor.name: graph
            for graph in self.graphs
            for tensor in [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)]
        }

    def place(self, new: list[gs.Node], outputs: set[str]) -> None:
        """Put each node into the innermost graph that holds all its readers, so that it runs only when they do.

        One that takes over an old tensor goes where that was made, and one that nothing reads goes nowhere.
        """
        found: dict[int, _Path] = {id(node): self._paths[id(one)] for one in self.graphs for node in one.nodes}
        unplaced, pending = set(map(id, new)), list(new)
        while pending:
            result = (node := pending[-1]).outputs[0]
            if waiting := [one for one in result.outputs if id(one) in unplaced and id(one) not in found]:
                pending += waiting
                continue
            paths = [path for reader in result.outputs if (path := found.get(id(reader)))]
            if result.name in self.homes or result.name in outputs:
                paths = [self._paths[id(self.homes.get(result.name, self.graphs[0]))]]
            shared = takewhile(lambda graphs: len(set(graphs)) == 1, zip(*paths, strict=False))
            found[id(pending.pop())] = tuple(graphs[0] for graphs in shared)
        for node in new:
            if path := found[id(node)]:
                self._graphs[path[-1]].nodes.append(node)


def _paths(graph: gs.Graph, outer: _Path) -> Iterator[tuple[int, _Path]]:
    yield id(graph), (path := (*outer, id(graph)))
    for body in graph.subgraphs():
        yield from _paths(body, path)

"""Cut a model at the narrow places between its blocks, where an extra output disturbs an engine least."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from precision_tuner.graph.model import MOVEMENT_OPS, Model, has_products, with_inner_nodes
from precision_tuner.graph.regions import Regions

_MOST_TAPS = 20
_PRODUCTS_IN_A_BLOCK = 7  # a tensor that outlives more, such as a mask, is at every place and narrows none


@dataclass(frozen=True)
class Segment:
    nodes: frozenset[str]
    tap: str | None  # the tensor that it ends in. The last one ends in the model's outputs.


def find_segments(model: Model, regions: Regions) -> list[Segment]:
    """Every node is in exactly one, and each reads only those before it. Inner nodes go with their If, Loop or Scan."""
    model = model.main  # only its tensors can be taps
    segments, left = [], set(model.nodes)

    def with_bodies(nodes: Iterable[str]) -> frozenset[str]:
        return frozenset(one.name for name in nodes for one in with_inner_nodes(model.nodes[name]))

    for tap in _taps(model, regions):
        nodes = frozenset(node.name for node in model.upstream([tap], lambda node: node.name in left))
        segments.append(Segment(with_bodies(nodes), tap))
        left.difference_update(nodes)
    return [*segments, Segment(with_bodies(left), None)]


def _taps(model: Model, regions: Regions) -> list[str]:
    """Between two products, only the last narrow place counts, so that an activation stays with its product."""
    position = {name: index for index, name in enumerate(model.nodes)}
    products = list(accumulate(map(has_products, model.nodes.values())))
    varying = set(filter(model.is_float, model.downstream(model.inputs)))
    inner = _inner_tensors(model, regions)
    ending: Counter[int] = Counter()  # how many of the tensors that count are last read at each position

    def count(tensors: Iterable[str], made_at: int) -> int:
        ends = [max((position[one.name] for one in model.consumers(name)), default=made_at) for name in tensors]
        ending.update(near := [end for end in ends if products[end] - products[made_at] <= _PRODUCTS_IN_A_BLOCK])
        return len(near)

    live, narrow = count(varying.intersection(model.inputs), 0), {}
    for index, node in enumerate(model.nodes.values()):
        own = count(made := varying.intersection(node.output), index)
        live += own - ending[index]
        is_computed = node.op_type not in MOVEMENT_OPS and made.isdisjoint(inner) and made.isdisjoint(model.outputs)
        if len(made) == 1 and live == own and is_computed and products[index] < products[-1]:
            narrow[products[index]] = made.pop()
    places = list(narrow.values())
    chosen = np.linspace(0, len(places) - 1, min(len(places), _MOST_TAPS)).round().astype(int)
    return [places[index] for index in chosen]


def _inner_tensors(model: Model, regions: Regions) -> set[str]:
    """Those inside a norm or an attention core, which an output would keep from being fused."""
    return {
        tensor
        for group in [*regions.norms, *regions.attentions]
        for name in group & model.nodes.keys()
        for tensor in model.nodes[name].output
        if any(reader.name in group for reader in model.consumers(tensor))
    }

"""An fp32 graph whose rounding is switched on region by region, so that one session emulates any choice of them."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import GraphProto, TensorProto

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.model import Model, per_model, tensors_read
from precision_tuner.graph.regions import Region
from precision_tuner.graph.surgery import collector_paused
from precision_tuner.lowering.emulated import Rounder
from precision_tuner.lowering.quantization import quantized_operands
from precision_tuner.lowering.typed import fits
from precision_tuner.lowering.types import raise_for_half
from precision_tuner.rewrites.table import rewritten


@dataclass(frozen=True)
class SwitchedGraph:
    model: Model
    switches: str  # the input that holds one boolean for each region
    drift: str  # the input that is 1 for sums in half precision, and 0 for sums in fp32


@collector_paused()
def switched_graph(model: Model, plan: Plan, regions: Sequence[Region], drifts: Mapping[str, float]) -> SwitchedGraph:
    """A region that is on rounds as the emulated graph does, and everything else is exact.

    `drifts` says by how many times its own rounding error a product's result is further off when summed in half
    precision.
    """
    lowered, lowered_plan = raise_for_half(*rewritten(model, plan))
    return _Switcher(lowered, lowered_plan, quantized_operands(model, plan, lowered)).switched(regions, drifts)


class _Switcher(Rounder):
    """Each region becomes an If with a rounded and an exact copy of it, so one that is off costs nothing extra."""

    def switched(self, regions: Sequence[Region], drifts: Mapping[str, float]) -> SwitchedGraph:
        surgery, self._drifts = self.surgery, drifts
        switches = surgery.add_input(surgery.variable("switches"), TensorProto.BOOL, [len(regions)])
        self._drift = surgery.add_input(surgery.variable("drift"), TensorProto.FLOAT, [])
        region_of = {name: index for index, region in enumerate(regions) for name in region.nodes}
        for graph in surgery.graphs:
            with surgery.inside(graph):
                self._switch(graph, region_of, switches)
        return SwitchedGraph(surgery.finish(), switches.name, self._drift.name)

    def _switch(self, graph: gs.Graph, region_of: Mapping[str, int], switches: gs.Tensor) -> None:
        surgery, replaced, outputs = self.surgery, set[int](), {tensor.name for tensor in graph.outputs}
        for region, nodes in self._stretches(list(graph.nodes), region_of):
            inside = {node.name for node in nodes}
            made = [tensor for node in nodes for tensor in node.outputs]
            results = [one for one in made if one.name in outputs or {reader.name for reader in one.outputs} - inside]
            switch = surgery.add("Gather", switches, surgery.constant("region", region, np.int64))
            graph.nodes.append(gs.Node("If", nodes[0].name, self._branches(nodes, results), [switch], results))
            replaced.update(map(id, nodes))
            self._drift.outputs.clear()
            gc.collect(0)  # the rounded copy, which nothing refers to now
        graph.nodes = [node for node in graph.nodes if id(node) not in replaced]

    def _stretches(self, nodes: list[gs.Node], region_of: Mapping[str, int]) -> Iterator[tuple[int, list[gs.Node]]]:
        """A region's nodes wait until another node reads one of their results, which may split it in several Ifs."""
        waiting: dict[int, list[gs.Node]] = {}
        made_by: dict[str, int] = {}
        holders = {body.holder for body in self.model.body_of.values()}
        for node in (node for node in nodes if node.name in self.types):
            assigned, original = self.types[node.name], self.model.nodes[node.name]
            rounds = (assigned.precision != "fp32" or assigned.factors) and node.name not in holders
            own = region_of.get(node.name) if rounds else None
            for source in map(made_by.get, tensors_read(original)):
                if source != own and source in waiting:
                    yield source, waiting.pop(source)
            if own is not None:
                waiting.setdefault(own, []).append(node)
                made_by |= dict.fromkeys(original.output, own)
        yield from waiting.items()

    def _branches(self, nodes: list[gs.Node], results: list[gs.Tensor]) -> dict[str, GraphProto]:
        exact = gs.Graph(nodes, outputs=results, name="branch")
        own = {name: gs.Variable(name) for name in exact.tensors()} | {"": gs.Variable.empty()}
        copies = [one.copy([own[t.name] for t in one.inputs], [own[t.name] for t in one.outputs], own) for one in nodes]
        rounded = gs.Graph(copies, outputs=[own[tensor.name] for tensor in results], name="branch")
        self.retype(rounded)
        made = {tensor.name: tensor for node in nodes for tensor in node.outputs if tensor.name}
        on, off = self._exported(rounded, {name: own[name] for name in made}), self._exported(exact, made)
        return {"then_branch": on, "else_branch": off}

    def _exported(self, branch: gs.Graph, made: dict[str, gs.Tensor]) -> GraphProto:
        """With new names for what it makes, since the If has the old ones."""
        for name, tensor in made.items():
            tensor.name, tensor.dtype = self.surgery.names.fresh(name), self.model.types.get(name)
        body = self.surgery.exported(branch)
        del body.value_info[:]
        for name, tensor in made.items():
            tensor.name, tensor.dtype = name, None
        return body

    def narrow_weights(self, weights: gs.Tensor, precision: Precision) -> gs.Tensor:
        """Rounding them at each run spares a second copy of the model."""
        narrow = self.narrow if _is_in_range(self.model, weights.name, precision) else super().narrow_weights
        return narrow(weights, precision)

    def write(self, node: gs.Node, result: gs.Tensor, precision: Precision) -> gs.Tensor:
        """Drift leaves values between the steps of the type, so a node that only moves them rounds them too."""
        add, rounded = self.surgery.add, self.narrow(result, precision)
        if not (drift := self._drifts.get(node.name)):
            return rounded
        times = add("Mul", self._drift, self.surgery.constant("drift", drift))
        return add("Add", rounded, add("Mul", add("Sub", rounded, result), times))


@per_model
def _is_in_range(model: Model, weights: str, precision: Precision) -> bool:
    return all(fits(chunk, precision) for chunk in model.chunks(weights))

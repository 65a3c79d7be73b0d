"""Read numbers from anywhere in a running model, although only tensors of the main graph can be outputs."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from precision_tuner.graph.model import Model, Tensors
from precision_tuner.graph.surgery import Surgery

_MOST_AXES = 8  # as in TensorRT
_NOT_RUN = np.finfo(np.float32).min  # or less; a ReduceMax that starts from this never gives -inf


@dataclass(frozen=True)
class _Slot:
    name: str
    sign: int = 1
    is_shape: bool = False

    @property
    def width(self) -> int:
        return _MOST_AXES if self.is_shape else 1


_Row = tuple[gs.Tensor, list[_Slot]]  # a vector of floats, and what it holds


class Gauges:
    """Each If, Loop and Scan gets one more result, which holds the extreme of every gauge inside it over all trips.

    The methods that add a gauge take the graph in which it runs, and return its name in `read`.
    """

    def __init__(self, surgery: Surgery) -> None:
        self._surgery = surgery
        self._rows: dict[int, list[_Row]] = defaultdict(list)  # by body
        self._layouts: dict[str, list[_Slot]] = {}  # by output

    def highest(self, scalar: gs.Tensor, graph: gs.Graph) -> str:
        return self._add(scalar, graph, _Slot(scalar.name))

    def lowest(self, scalar: gs.Tensor, graph: gs.Graph) -> str:
        return self._add(scalar, graph, _Slot(scalar.name, sign=-1))

    def shape(self, tensor: gs.Tensor, graph: gs.Graph) -> str:
        sizes = self._surgery.add("Shape", tensor)
        return self._add(sizes, graph, _Slot(sizes.name, is_shape=True))

    def finish(self) -> Model:
        surgery = self._surgery
        rows = self._rows_in(surgery.graph) if self._rows else []
        self._layouts = {surgery.expose(vector): slots for vector, slots in rows}
        return surgery.finish()

    def read(self, results: Tensors) -> Tensors:
        """With the gauges in bodies too, except those that did not run or were never finite."""
        readings = dict(results)
        for output, slots in self._layouts.items():
            parts = np.split(results[output], np.cumsum([slot.width for slot in slots])[:-1])
            for slot, part in zip(slots, parts, strict=True):
                if part[0] > _NOT_RUN:
                    readings[slot.name] = part[part >= 0].astype(np.int64) if slot.is_shape else slot.sign * part[0]
        return readings

    def _add(self, tensor: gs.Tensor, graph: gs.Graph, slot: _Slot) -> str:
        surgery, add = self._surgery, self._surgery.add
        if graph is surgery.graph:
            return surgery.expose(tensor)
        with surgery.inside(graph):
            if slot.is_shape:
                padded = add("Concat", add("Cast", tensor, to=TensorProto.FLOAT), self._full(_MOST_AXES, -1), axis=0)
                vector = add("Gather", padded, surgery.constant("axes", range(_MOST_AXES), np.int64))
            else:
                vector = self._reshaped(tensor if slot.sign > 0 else add("Neg", tensor), 1)
        self._rows[id(graph)].append((vector, [slot]))
        return slot.name

    def _rows_in(self, graph: gs.Graph) -> list[_Row]:
        holders = [node for node in graph.nodes if node.op in ("If", "Loop", "Scan")]
        return [*self._rows[id(graph)], *filter(None, (self._brought_out(node, graph) for node in holders))]

    def _brought_out(self, holder: gs.Node, graph: gs.Graph) -> _Row | None:
        surgery, add = self._surgery, self._surgery.add
        rows = [(body, *row) for body in holder.subgraphs() for row in self._rows_in(body)]
        slots = [slot for *_, held in rows for slot in held]
        if not slots:
            return None
        width = sum(slot.width for slot in slots)
        for body in holder.subgraphs():
            parts = [
                vector if home is body else self._full(sum(slot.width for slot in held), -np.inf)
                for home, vector, held in rows
            ]
            with surgery.inside(body):
                joined = add("Concat", *parts, axis=0)
                is_finite = add("Less", add("Abs", joined), self._full(1, np.inf))
                body.outputs.append(add("Where", is_finite, joined, self._full(1, -np.inf)))
            body.outputs[-1].dtype, body.outputs[-1].shape = TensorProto.FLOAT, [width]
        for name in holder.attrs.keys() & {"scan_output_axes", "scan_output_directions"}:
            holder.attrs[name].append(0)
        holder.outputs.append(result := surgery.variable(f"{holder.name}/gauges"))
        with surgery.inside(graph):  # a row for each trip, and one in case there is none
            trips = add("Concat", self._reshaped(result, -1, width), self._full((1, width), -np.inf), axis=0)
            return self._reshaped(surgery.add_reduction("ReduceMax", trips, [0]), width), slots

    def _full(self, shape: int | tuple[int, ...], value: float) -> gs.Tensor:
        return self._surgery.constant("filler", np.full(shape, value))

    def _reshaped(self, tensor: gs.Tensor, *shape: int) -> gs.Tensor:
        return self._surgery.add("Reshape", tensor, self._surgery.constant("shape", shape, np.int64))

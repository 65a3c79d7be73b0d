"""An fp32 graph whose rounding is switched on region by region, so that one session emulates any choice of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import PRODUCT_OPS, Model, has_products, tensors_read
from precision_tuner.graph.regions import Region
from precision_tuner.lowering.int8 import int8_operands, through_int8
from precision_tuner.lowering.operators import ELEMENT_TYPES, Slots, half_slots
from precision_tuner.lowering.typed import cast_and_back, round_bodies, round_to_tf32, takes_half


@dataclass(frozen=True)
class SwitchedGraph:
    model: Model
    switches: str  # the input that holds one boolean for each region
    drift: str  # the input that is 1 for sums in half precision, and 0 for sums in fp32


def switched_graph(model: Model, plan: Plan, regions: Sequence[Region], drifts: Mapping[str, float]) -> SwitchedGraph:
    """A region that is on runs in INT8 if the plan has INT8 nodes, and in the plan's default precision otherwise.

    `drifts` says by how many times its own rounding error a product's result is further off when summed in half
    precision.
    """
    return _Switcher(model, plan, regions, drifts).run()


class _Switcher:
    """Each region becomes an If with a rounded and an exact copy of it, so one that is off costs nothing extra."""

    def __init__(self, model: Model, plan: Plan, regions: Sequence[Region], drifts: Mapping[str, float]) -> None:
        self._model, self._plan, self._drifts = model, plan, drifts
        self._editor = Editor(model)
        self._switches = self._editor.add_input("switches", TensorProto.BOOL, [len(regions)])
        self._drift = self._editor.add_input("drift", TensorProto.FLOAT, [])
        self._int8_operands = int8_operands(model, plan)
        self._region_of = {name: index for index, region in enumerate(regions) for name in region.nodes}
        self._waiting: dict[int, list[NodeProto]] = {}
        self._readers: dict[str, set[str]] = {}
        for node in model.nodes.values():
            for tensor in tensors_read(node):
                self._readers.setdefault(tensor, set()).add(node.name)

    def run(self) -> SwitchedGraph:
        """A region's nodes wait until another node reads one of their results, which may split it in several Ifs."""
        made_by: dict[str, int] = {}
        for name, node in self._model.nodes.items():
            can_round = (
                name in self._int8_operands
                or (self._plan.default == "tf32" and has_products(node))
                or takes_half(self._model, node, self._plan.default)
            )
            own = self._region_of.get(name) if can_round else None
            for tensor in tensors_read(node):
                if made_by.get(tensor, own) != own:
                    self._flush(made_by[tensor])
            if own is None:
                self._editor.keep(node)
            else:
                self._waiting.setdefault(own, []).append(node)
                made_by |= dict.fromkeys(node.output, own)
        for region in list(self._waiting):
            self._flush(region)
        return SwitchedGraph(self._editor.finish(), self._switches, self._drift)

    def _flush(self, region: int) -> None:
        editor, nodes = self._editor, self._waiting.pop(region, [])
        inside = {node.name for node in nodes}
        results = {
            tensor: self._model.types[tensor]
            for node in nodes
            for tensor in node.output
            if tensor in self._model.outputs or not inside.issuperset(self._readers.get(tensor, ()))
        }
        if results:
            switch = editor.add("Gather", [self._switches, editor.add_constant("region", np.array(region))])
            editor.add_if(switch, results, *(partial(self._copy, nodes, rounded=on) for on in (True, False)))

    def _copy(self, nodes: list[NodeProto], *, rounded: bool) -> dict[str, str]:
        """Add the nodes under new names, and return what their results are now called."""
        editor = self._editor
        renamed: dict[str, str] = {}
        for node in nodes:
            in_half = rounded and not self._plan.in_int8
            slots = half_slots(self._model, node, self._plan.default) if in_half else Slots()
            inputs = [
                renamed.get(tensor) or (self._round(tensor) if index in slots.inputs else tensor)
                for index, tensor in enumerate(node.input)
            ]
            for operand in self._int8_operands.get(node.name, []) if rounded else []:
                inputs[operand.index] = through_int8(editor, inputs[operand.index], TensorProto.FLOAT, operand)
            if rounded and self._plan.default == "tf32" and node.op_type in PRODUCT_OPS:
                inputs[:2] = [round_to_tf32(editor, factor) for factor in inputs[:2]]
            copy = editor.keep(node)
            if in_half:
                round_bodies(editor, copy, self._plan)
            copy.name = editor.names.fresh(node.name)
            copy.input[:] = inputs
            copy.output[:] = [tensor and editor.names.fresh(tensor) for tensor in node.output]
            for index, (tensor, exact) in enumerate(zip(node.output, copy.output, strict=True)):
                renamed[tensor] = (
                    self._round(exact, self._drifts.get(node.name, 0)) if index in slots.outputs else exact
                )
        return renamed

    def _round(self, tensor: str, drift: float = 0) -> str:
        editor = self._editor
        rounded = cast_and_back(editor, tensor, ELEMENT_TYPES[self._plan.default])
        if not drift:
            return rounded
        times = editor.add("Mul", [self._drift, editor.add_constant("drift", np.array(drift, np.float32))])
        return editor.add("Add", [rounded, editor.add("Mul", [editor.add("Sub", [rounded, tensor]), times])])

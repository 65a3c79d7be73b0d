"""Give a pinned attention core a single batch axis, so that a weakly typed builder keeps its scores in fp32.

TensorRT 8.6 merges the batch axes of a matrix product itself, with reshapes that take the precision of the fused
region. Scores between two such products are then rounded to half precision, and can overflow, whatever is pinned.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.attention import ONE_AXIS_OPSET
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, Model, attribute, per_model, tensors_read
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.surgery import Surgery

_RANK = 4  # batch, heads, queries and keys
_EMPTY_RESHAPE_OPSET = 14


def with_flat_attention(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """A core that cannot be flat gets pins on the moves before it, which leave only its region's fp32 version."""
    if not (plan.is_half and plan.pinned):
        return model, plan
    model = flat(model)
    found = (_Core(model, plan, names) for names in _attentions(model) if len(names & plan.pinned) > 1)
    cores = [core for core in found if core.has_pinned_scores]
    plan = replace(plan, pinned=plan.pinned.union(*(core.moves for core in cores if not core.can_be_flat)))
    if not (flattened := [core for core in cores if core.can_be_flat]):
        return model.main, plan
    surgery = Surgery(model)
    for core in flattened:
        _flatten(surgery, core)
    return surgery.finish(), plan


@dataclass
class _Core:
    model: Model
    plan: Plan
    names: frozenset[str]

    @cached_property
    def chain(self) -> list[NodeProto]:
        return [node for name, node in self.model.nodes.items() if name in self.names]

    @property
    def has_pinned_scores(self) -> bool:
        first = self.chain[0]
        is_batched = first.op_type == "MatMul" and all(_rank(self.model, name) == _RANK for name in first.input)
        return is_batched and first.name in self.plan.pinned

    @cached_property
    def steps(self) -> list[NodeProto]:
        """The chain, after the pinned nodes that only scale its queries or keys."""
        sources = {node.name: node for node in self.model.sources(self.chain[0]) if node.name in self.plan.pinned}
        return [*(node for node in sources.values() if node.op_type in ("Div", "Mul")), *self.chain]

    @cached_property
    def inner(self) -> list[str]:
        return [name for node in self.steps[:-1] for name in node.output]

    @cached_property
    def operands(self) -> list[str]:
        """Those that have batch axes, or may have."""
        read = dict.fromkeys(name for node in self.steps for name in node.input if name and name not in self.inner)
        return [name for name in read if _rank(self.model, name) not in (0, 1, 2)]

    @property
    def moves(self) -> set[str]:
        sources = (
            source
            for node in self.steps[: len(self.steps) - len(self.chain) + 1]
            for source in self.model.sources(node)
        )
        return {node.name for node in sources if node.op_type in MOVEMENT_OPS and node.name in self.model.float_nodes}

    @cached_property
    def can_be_flat(self) -> bool:
        return self.model.opset >= ONE_AXIS_OPSET and self._is_closed and self._has_half_ends

    @property
    def _is_closed(self) -> bool:
        """It runs from one MatMul to the next, and nothing else reads its scores or their shape."""
        model, last, own = self.model, self.chain[-1], {name for node in self.steps for name in node.input}
        return (
            last.op_type == "MatMul"
            and last.input[1] in self.operands
            and sum(node.op_type in PRODUCT_OPS for node in self.steps) == 2
            and self.names.isdisjoint(model.body_of)
            and sum(not self.names.isdisjoint(core) for core in _attentions(model)) == 1
            and all(name in own and _readers(model)[name] == 1 and not model.is_result(name) for name in self.inner)
            and all(_rank(model, name) == _RANK for name in self.operands)
            and all(attribute(node, "axis", -1) in (-1, _RANK - 1) for node in self.chain)
        )

    @property
    def _has_half_ends(self) -> bool:
        """The new nodes have no pins, so what they move must be in half precision anyway."""
        model, last, in_half = self.model, self.chain[-1], self.model.nodes.keys() - self.plan.pinned
        makers = [model.producers.get(name) for name in self.operands if model.is_float(name)]
        is_read_in_half = not model.is_result(last.output[0]) and {one.name for one in model.readers(last)} <= in_half
        return all(node and node.name in in_half for node in makers) and (last.name in in_half or is_read_in_half)


@per_model
def _attentions(model: Model) -> list[frozenset[str]]:
    return Regions(model).attentions


@per_model
def _readers(model: Model) -> Counter[str]:
    return Counter(name for node in model.nodes.values() for name in tensors_read(node))


def _rank(model: Model, tensor: str) -> int | None:
    return None if (dims := model.dims_of(tensor)) is None else len(dims)


def _flatten(surgery: Surgery, core: _Core) -> None:
    add, steps = surgery.add, [surgery.nodes[node.name] for node in core.steps]
    literally = {"allowzero": 1} if core.model.opset >= _EMPTY_RESHAPE_OPSET else {}

    def integers(*values: int) -> gs.Tensor:
        return surgery.constant(f"{steps[0].name}/sizes", values, np.int64)

    def sizes(tensor: gs.Tensor, *axes: int) -> gs.Tensor:
        return add("Gather", add("Shape", tensor), integers(*axes))

    def joined(*parts: gs.Tensor) -> gs.Tensor:
        return add("Concat", *parts, axis=0)

    def broadcast(axis: int) -> gs.Tensor:
        fixed = {name: (core.model.dims_of(name) or ())[axis] for name in operands}
        unknown = [name for name, size in fixed.items() if size is None]
        known = [size for size in fixed.values() if size is not None and size != 1]
        if known or not unknown:
            return integers(known[0] if known else 1)
        each = [sizes(operands[name], axis) for name in unknown]
        return add("Mul", add("Max", *each), add("Min", *each, integers(1)))  # 0 beside 1 broadcasts to 0

    operands = {tensor.name: tensor for node in steps for tensor in node.inputs if tensor.name in core.operands}
    batch, heads = broadcast(0), broadcast(1)
    for name, tensor in operands.items():
        whole = add("Expand", tensor, joined(batch, heads, integers(1, 1)))
        operands[name] = add("Reshape", whole, joined(add("Mul", batch, heads), sizes(tensor, 2, 3)), **literally)
    for node in steps:
        node.inputs = [operands.get(tensor.name, tensor) for tensor in node.inputs]
        node.attrs |= {"axis": -1} if "Softmax" in node.op else {}
    for node in steps[:-1]:  # the model may declare a shape for the old name
        node.outputs[0].name = surgery.names.fresh(f"{node.outputs[0].name}/flat")
    restored = surgery.add_after(steps[-1], "Reshape")
    restored.inputs.append(joined(batch, heads, sizes(restored.inputs[0], 1, 2)))
    restored.attrs |= literally

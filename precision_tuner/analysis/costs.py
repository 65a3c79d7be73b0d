"""A rough guess at what each node costs. It orders candidates and is never reported."""

import math
from collections.abc import Iterable
from functools import cached_property

from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import BYTE_TYPES
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, Model, attribute, subgraphs
from precision_tuner.graph.regions import Regions
from precision_tuner.lowering.quantization import quantizable_inputs, quantizable_tensors
from precision_tuner.lowering.types import assign_types
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS

# The unit is one half-precision value written to memory.
_MULTIPLICATIONS_PER_VALUE = 250
_FUSED_SHARE = 0.25  # a chain of elementwise nodes becomes one kernel
_TRUE_FP32_SLOWDOWN = 8


class Costs:
    def __init__(self, model: Model, regions: Regions, shapes: dict[str, tuple[int, ...]]) -> None:
        self._model = model
        self._shapes = shapes
        self.terms = {node.name: self._terms(node) for node in model.float_nodes_of(PRODUCT_OPS)}
        unfused_when_pinned = regions.attention_nodes
        self._in_half = {}
        for name, node in model.float_nodes.items():
            values = math.prod(shapes.get(node.output[0], ()))
            if name in self.terms:
                self._in_half[name] = values * (1 + self.terms[name] / _MULTIPLICATIONS_PER_VALUE)
            elif node.op_type not in MOVEMENT_OPS and not subgraphs(node):
                self._in_half[name] = values * (1 if name in unfused_when_pinned else _FUSED_SHARE)

    def of_nodes(self, nodes: Iterable[str]) -> float:
        """Their work in half precision, which is also what a pin adds."""
        return sum(self._in_half.get(name, 0) for name in nodes)

    def of_splits(self, products: Iterable[str]) -> float:
        """Further products in TF32. However small those are, their kernels cost about an average product."""
        least = self.of_nodes(self.terms) / max(1, len(self.terms))
        further = {name: 1 if self._model.nodes[name].op_type == "Conv" else 2 for name in products}
        return sum(max(least, 2 * count * self.of_nodes([name])) for name, count in further.items())

    def of_plan(self, plan: Plan) -> float:
        work, types = 1 + _FUSED_SHARE * self.of_nodes(RESCALE.targets(plan)), assign_types(self._model, plan)
        work += self.of_splits(SPLIT_FACTORS.targets(plan))
        for name, in_half in self._in_half.items():
            if types[name].factors in BYTE_TYPES:
                work += in_half / 2
            elif types[name].precision == "fp32":
                work += in_half * (_TRUE_FP32_SLOWDOWN if name in self.terms and not types[name].factors else 2)
            else:
                work += in_half
        return work + sum(math.prod(self._shapes.get(name, ())) for name in self._converted(plan))

    def _converted(self, plan: Plan) -> set[str]:
        """The activations at the shores of the float islands among quantized layers. Each takes a pass of its own."""
        inputs = quantizable_inputs(self._model, dict(plan.quantized_ranges)) if plan.quantized else {}
        return {
            tensor
            for name, tensor in inputs.items()
            if any((feeder in plan.quantized) != (name in plan.quantized) for feeder in self._feeders[tensor])
        }

    @cached_property
    def _feeders(self) -> dict[str, set[str]]:
        """For each activation that can be quantized, the nearest nodes before it that can."""
        model, nodes, feeders = self._model, quantizable_inputs(self._model), {}
        for tensor in quantizable_tensors(model):
            steps = model.upstream([tensor], lambda node: node.name not in nodes and node.op_type != "Add")
            read = [tensor, *(one for step in steps for one in step.input)]
            feeders[tensor] = {model.producers[one].name for one in read if one in model.producers} & nodes.keys()
        return feeders

    def _terms(self, product: NodeProto) -> int:
        """The length of the sum behind each value of the result."""
        if product.op_type in ("Conv", "ConvTranspose"):
            return math.prod(self._shapes.get(product.input[1], ())[1:])
        return (self._shapes.get(product.input[0]) or (1,))[0 if attribute(product, "transA") else -1]

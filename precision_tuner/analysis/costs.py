"""A rough guess at what each node costs. It orders candidates and is never reported."""

import math
from collections.abc import Iterable

from onnx import NodeProto

from precision_tuner.formats.plan import Plan, Precision
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS, Model, attribute
from precision_tuner.graph.regions import Regions
from precision_tuner.lowering.operators import half_on_request
from precision_tuner.lowering.typed import nodes_without_half

# The unit is one half-precision value written to memory.
_MULTIPLICATIONS_PER_VALUE = 250
_FUSED_SHARE = 0.25  # a chain of elementwise nodes becomes one kernel
_TRUE_FP32_SLOWDOWN = 8


class Costs:
    def __init__(self, model: Model, regions: Regions, shapes: dict[str, tuple[int, ...]]) -> None:
        self._model = model
        self._shapes = shapes
        self._on_request = half_on_request(model)
        self._always_fp32: dict[Precision, frozenset[str]] = {}
        self.terms = {
            name: self._terms(node) for name, node in model.float_nodes.items() if node.op_type in PRODUCT_OPS
        }
        unfused_when_pinned = regions.attention_nodes
        self._in_half = {}
        for name, node in model.float_nodes.items():
            values = math.prod(shapes.get(node.output[0], ()))
            if name in self.terms:
                self._in_half[name] = values * (1 + self.terms[name] / _MULTIPLICATIONS_PER_VALUE)
            elif node.op_type not in MOVEMENT_OPS:
                self._in_half[name] = values * (1 if name in unfused_when_pinned else _FUSED_SHARE)

    def of_nodes(self, nodes: Iterable[str]) -> float:
        """Their work in half precision, which is also what a pin adds."""
        return sum(self._in_half.get(name, 0) for name in nodes)

    def without_half(self, precision: Precision) -> frozenset[str]:
        if precision not in self._always_fp32:
            self._always_fp32[precision] = nodes_without_half(self._model, precision)
        return self._always_fp32[precision]

    def of_plan(self, plan: Plan) -> float:
        work = 1 + _FUSED_SHARE * self.of_nodes(dict(plan.rescaled))
        in_fp32 = self.without_half(plan.default) | (self._on_request - plan.also_half)
        for name, in_half in self._in_half.items():
            if name in plan.in_int8:
                work += in_half / 2
            elif plan.precision_of(name) == "fp32" or name in in_fp32:
                work += in_half * (_TRUE_FP32_SLOWDOWN if name in self.terms and not plan.uses_tf32 else 2)
            else:
                work += in_half
        return work

    def _terms(self, product: NodeProto) -> int:
        """The length of the sum behind each value of the result."""
        if product.op_type in ("Conv", "ConvTranspose"):
            return math.prod(self._shapes.get(product.input[1], ())[1:])
        return (self._shapes.get(product.input[0]) or (1,))[0 if attribute(product, "transA") else -1]

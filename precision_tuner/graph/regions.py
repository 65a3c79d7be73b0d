"""Find, by dataflow, the groups of nodes that only make sense pinned together."""

from collections.abc import Iterable
from functools import cached_property

from onnx import NodeProto

from precision_tuner.graph.model import COMPARISON_OPS, PRODUCT_OPS, RESHAPING_OPS, SHAPE_OPS, Model

_FUSED_NORMS = frozenset({
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "RMSNormalization",
})  # fmt: skip
_SUMS = frozenset({"ReduceMean", "ReduceSum"})
_SUMS_OF_SQUARES = frozenset({"ReduceL2", "ReduceSumSquare"})
_STATISTIC_STEPS = RESHAPING_OPS | {"Add", "Cast", "Clip", "Div", "Expand", "Max", "Mul", "Pow", "Reciprocal", "Sqrt"}
_AFFINE_STEPS = frozenset({"Add", "Cast", "Mul"})
_SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
_SCORE_STEPS = frozenset({"Add", "Cast", "Div", "Max", "Mul", "Sub", "Tanh", "Where"})
_NEED_EXACT_INPUT = COMPARISON_OPS | {"Ceil", "Cos", "Floor", "Mod", "Range", "Round", "Sin"}

Region = frozenset[str]


class Regions:
    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def norms(self) -> list[Region]:
        """Each normalization, fused or spelled out, from its centring to its scale and bias."""
        norms = []
        for node in self._model.float_nodes.values():
            if node.op_type in _FUSED_NORMS:
                norms.append(frozenset({node.name}))
            elif (head := self._norm_head(node)) and (tail := self._norm_tail(node)):
                norms.append(self._names([*head, *tail]))
        return norms

    @cached_property
    def norm_nodes(self) -> Region:
        return frozenset().union(*self.norms)

    def with_whole_norms(self, nodes: Iterable[str]) -> Region:
        chosen = frozenset(nodes)
        return chosen.union(*(norm for norm in self.norms if not norm.isdisjoint(chosen)))

    @cached_property
    def residuals(self) -> Region:
        """The sums of two activations that feed a norm, and the Casts between them."""
        feeding_norms = [name for norm in self.norm_nodes for name in self._model.nodes[norm].input]
        return self._names(self._model.upstream(feeding_norms, self._is_residual_step)) - self.norm_nodes

    @cached_property
    def softmaxes(self) -> Region:
        return self._names(node for node in self._model.float_nodes.values() if node.op_type in _SOFTMAXES)

    @cached_property
    def attention_scores(self) -> Region:
        """Each Softmax with the arithmetic before it, back to the product of queries and keys."""
        softmaxes = [self._model.nodes[name] for name in self.softmaxes]
        steps = self._model.upstream([node.input[0] for node in softmaxes], lambda node: node.op_type in _SCORE_STEPS)
        products = [
            producer
            for node in [*softmaxes, *steps]
            for name in node.input
            if (producer := self._model.producers.get(name)) and producer.op_type in PRODUCT_OPS
        ]
        return self._names([*softmaxes, *steps, *products])

    @cached_property
    def heads(self) -> Region:
        """Everything after the last matrix product on the way to an output."""
        used = self._model.upstream(self._model.outputs, lambda node: node.op_type not in PRODUCT_OPS | SHAPE_OPS)
        return self._names(used) - self._before_products

    @cached_property
    def edge_products(self) -> Region:
        """The matrix products with no other before them, or none after, and the steps from the inputs to them."""
        after_a_product = self._model.downstream(node.output[0] for node in self._products)
        first = [node for node in self._products if after_a_product.isdisjoint(node.input)]
        stem = self._model.upstream([node.output[0] for node in first], lambda node: node.op_type not in SHAPE_OPS)
        return self._names(stem) | (self._names(self._products) - self._before_products)

    @cached_property
    def _before_products(self) -> Region:
        factors = [name for node in self._products for name in node.input]
        return self._names(self._model.upstream(factors, lambda node: node.op_type not in SHAPE_OPS))

    @cached_property
    def index_arithmetic(self) -> Region:
        """Float arithmetic on positions and lengths that ends in an integer, a comparison or an angle."""
        model = self._model
        embeddings = [
            node.output[0]
            for node in model.float_nodes.values()
            if node.op_type == "Gather"
            and node.input[0] in model.constants
            and len(model.constants[node.input[0]].dims) > 1
        ]
        from_data = model.downstream(
            [*(name for name, spec in model.inputs.items() if spec.dtype.kind == "f"), *embeddings]
        )

        def is_index_step(node: NodeProto) -> bool:
            return node.name in model.float_nodes and from_data.isdisjoint(node.output)

        sinks = [
            node
            for node in filter(is_index_step, model.nodes.values())
            if node.op_type in _NEED_EXACT_INPUT or (node.op_type == "Cast" and not model.is_float(node.output[0]))
        ]
        sizes = [
            name for node in model.nodes.values() if node.op_type in ("Resize", "Upsample") for name in node.input[1:]
        ]
        return self._names(self._model.upstream([*sizes, *(node.output[0] for node in sinks)], is_index_step))

    @cached_property
    def _products(self) -> list[NodeProto]:
        return [node for node in self._model.nodes.values() if node.op_type in PRODUCT_OPS]

    def _norm_head(self, reduction: NodeProto) -> list[NodeProto]:
        """A sum of squares with the squaring, centring and Cast before it; empty if it is not one."""
        head = [reduction]
        if reduction.op_type in _SUMS:
            square = self._model.producers.get(reduction.input[0])
            if square is None or not self._is_square(square):
                return []
            head.append(square)
        elif reduction.op_type not in _SUMS_OF_SQUARES:
            return []
        while (step := self._model.producers.get(head[-1].input[0])) is not None:
            mean = self._model.producers.get(step.input[1]) if step.op_type == "Sub" else None
            if mean is not None and mean.op_type == "ReduceMean":
                head += [mean, step]
            elif step.op_type == "Cast":
                head.append(step)
            else:
                break
        return head

    def _norm_tail(self, reduction: NodeProto) -> list[NodeProto]:
        """From a sum of squares to the node that applies it, then any constant scale and bias."""
        tail: list[NodeProto] = []
        tensor, applied = reduction.output[0], False
        while len(consumers := self._model.consumers(tensor)) == 1:
            node = consumers[0]
            joins_data = any(
                name != tensor and name in self._varying for name in node.input if self._model.is_float(name)
            )
            if node.op_type not in (_AFFINE_STEPS if applied else _STATISTIC_STEPS):
                break
            if joins_data and (applied or node.op_type not in ("Div", "Mul")):
                break
            applied |= joins_data
            tail.append(node)
            tensor = node.output[0]
        return tail if applied else []

    def _is_square(self, node: NodeProto) -> bool:
        if node.op_type == "Pow" and node.input[1] in self._model.constants:
            return bool((self._model.values(node.input[1]) == 2).all())
        return node.op_type == "Mul" and node.input[0] == node.input[1]

    def _is_residual_step(self, node: NodeProto) -> bool:
        return node.op_type == "Cast" or (node.op_type == "Add" and self._varying.issuperset(node.input))

    @cached_property
    def _varying(self) -> set[str]:
        """The tensors that depend on the values of the model's inputs."""
        return self._model.downstream(self._model.inputs)

    def _names(self, nodes: Iterable[NodeProto]) -> Region:
        return frozenset(node.name for node in nodes if node.name in self._model.float_nodes)

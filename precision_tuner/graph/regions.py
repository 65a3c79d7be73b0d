"""Find, by dataflow, the groups of nodes that only make sense pinned together."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto, TensorProto

from precision_tuner.graph.model import (
    COMPARISON_OPS,
    LINK,
    MOVEMENT_OPS,
    PRODUCT_OPS,
    RESHAPING_OPS,
    SHAPE_OPS,
    Model,
)

FUSED_NORMS = frozenset({
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "RMSNormalization",
})  # fmt: skip
_SUMS = frozenset({"ReduceMean", "ReduceSum"})
_SUMS_OF_SQUARES = frozenset({"ReduceL2", "ReduceSumSquare"})
_STATISTIC_STEPS = RESHAPING_OPS | {"Add", "Cast", "Clip", "Div", "Expand", "Max", "Mul", "Pow", "Reciprocal", "Sqrt"}
_AFFINE_STEPS = frozenset({"Add", "Cast", "Mul"})
_SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
_SCORE_STEPS = frozenset({"Add", "Cast", "Div", "Max", "Mul", "Sub", "Tanh", "Where"})
_NEED_EXACT_INPUT = COMPARISON_OPS | {"Ceil", "Cos", "Floor", "Mod", "Range", "Round", "Sin"}
_NOT_COUNTS = (TensorProto.FLOAT, TensorProto.BOOL)

ATTENTION = "attention cores"
Nodes = frozenset[str]


@dataclass(frozen=True)
class Region:
    kind: str
    nodes: Nodes


class Regions:
    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def norms(self) -> list[Nodes]:
        """Each normalization, fused or spelled out, from its centring to its scale and bias."""
        norms = []
        for node in self._model.float_nodes.values():
            if node.op_type in FUSED_NORMS:
                norms.append(frozenset({node.name}))
            elif (head := self._norm_head(node)) and (tail := self._norm_tail(node)):
                norms.append(self._names([*head, *tail]))
        return norms

    @cached_property
    def norm_nodes(self) -> Nodes:
        return frozenset().union(*self.norms)

    def with_whole_norms(self, nodes: Iterable[str]) -> Nodes:
        chosen = frozenset(nodes)
        return chosen.union(*(norm for norm in self.norms if not norm.isdisjoint(chosen)))

    @cached_property
    def residuals(self) -> Nodes:
        """The sums of two activations that feed a norm, and the Casts between them."""
        feeding_norms = [name for norm in self.norm_nodes for name in self._model.nodes[norm].input]
        return self._names(self._model.upstream(feeding_norms, self._is_residual_step)) - self.norm_nodes

    @cached_property
    def attentions(self) -> list[Nodes]:
        """Each Softmax, from the product of queries and keys to the product with the values."""
        model, found = self._model, []
        for softmax in model.float_nodes_of(_SOFTMAXES):
            steps = model.upstream(softmax.input, lambda node: node.op_type in _SCORE_STEPS and self._is_scores(node))
            before = [model.producers.get(name) for node in [softmax, *steps] for name in node.input]
            weights = model.downstream(softmax.output, through=("Cast", "Dropout", "Identity"))
            after = [node for name in weights for node in model.consumers(name)]
            products = [node for node in [*before, *after] if node and node.op_type in PRODUCT_OPS]
            found.append(self._names([*map(model.producers.__getitem__, weights), *steps, *products]))
        return found

    @cached_property
    def attention_nodes(self) -> Nodes:
        return frozenset().union(*self.attentions)

    @cached_property
    def partition(self) -> list[Region]:
        """Every node that computes on floats, in exactly one region. Regions stand in the order of the graph."""
        model = self._model
        free = {name for name, node in model.float_nodes.items() if node.op_type not in MOVEMENT_OPS}
        free -= {body.holder for body in model.body_of.values()}
        regions = []

        def claim(kind: str, nodes: Iterable[str]) -> None:
            if taken := frozenset(name for name in nodes if name in free):
                free.difference_update(taken)
                regions.append(Region(kind, taken))

        for kind, groups in (("norms", self.norms), (ATTENTION, self.attentions)):
            for nodes in groups:
                claim(kind, nodes)
        for name, node in model.float_nodes.items():
            if node.op_type in PRODUCT_OPS:
                claim("matrix products", [name, *self._bias(node)])
            elif name in self.residuals:
                claim("residual sums", [name])
        for name in model.float_nodes:
            claim("elementwise steps", self.connected(name, free))
        positions = {name: position for position, name in enumerate(model.nodes)}
        return sorted(regions, key=lambda region: min(map(positions.__getitem__, region.nodes)))

    def within(self, nodes: Set[str]) -> list[Region]:
        """The partition, cut down to these nodes."""
        return [Region(region.kind, kept) for region in self.partition if (kept := region.nodes & nodes)]

    def bridges(self, pinned: Nodes) -> Nodes:
        """The nodes that only move values on their way from fp32 to fp32, and would round them unless pinned."""
        model, fed = self._model, {*pinned, *self._model.links}
        for name, node in model.float_nodes.items():
            sources = [model.producers.get(tensor) for tensor in node.input if model.is_float(tensor)]
            if node.op_type in MOVEMENT_OPS and all(source is None or source.name in fed for source in sources):
                fed.add(name)
        kept = {*pinned, *model.links}
        for name, node in reversed(model.float_nodes.items()):
            if name in fed and all(reader.name in kept for reader in model.readers(node)):
                kept.add(name)
        return frozenset(kept - pinned - model.links.keys())

    def _is_scores(self, step: NodeProto) -> bool:
        """Not a mask or bias, which many blocks share."""
        return all(len(self._model.consumers(name)) == 1 for name in step.output)

    def _bias(self, product: NodeProto) -> list[str]:
        readers = self._model.consumers(product.output[0])
        is_bias = len(readers) == 1 and readers[0].op_type == "Add" and not self._varying.issuperset(readers[0].input)
        return [readers[0].name] if is_bias else []

    def connected(self, start: str, among: set[str]) -> set[str]:
        model, found, pending = self._model, set(), [start]
        while pending:
            if (name := pending.pop()) in among and name not in found:
                found.add(name)
                node = model.nodes[name]
                pending += [neighbour.name for neighbour in model.sources(node) + model.readers(node)]
        return found

    @cached_property
    def index_arithmetic(self) -> Nodes:
        """Float arithmetic on positions and lengths that ends in an integer, a comparison or an angle."""
        model = self._model
        lookups = [node for node in model.float_nodes_of({"Gather"}) if node.input[0] in model.constants]
        embeddings = [node.output[0] for node in lookups if len(model.constants[node.input[0]].dims) > 1]
        float_inputs = [name for name, spec in model.inputs.items() if spec.dtype.kind == "f"]
        from_data = model.downstream([*float_inputs, *embeddings])

        def is_index_step(node: NodeProto) -> bool:
            is_float = node.name in model.float_nodes or (node.op_type == LINK and model.is_float(node.output[0]))
            return is_float and from_data.isdisjoint(node.output)

        casts = [node for node in model.float_nodes_of({"Cast"}) if model.types.get(node.output[0]) not in _NOT_COUNTS]
        sinks = filter(is_index_step, [*model.float_nodes_of(_NEED_EXACT_INPUT), *casts])
        sizes = [name for node in model.float_nodes_of({"Resize", "Upsample"}) for name in node.input[1:]]
        return self._names(self._model.upstream([*sizes, *(node.output[0] for node in sinks)], is_index_step))

    @cached_property
    def invariant(self) -> Nodes:
        """The nodes that compute the same on every input."""
        model = self._model
        shapes = [node for node in model.nodes.values() if node.op_type in SHAPE_OPS]
        shapes = [node for node in shapes if node.input[0] not in model.constants]
        sizes = [node.output[0] for node in shapes if None in model.dims.get(node.input[0], (None,))]
        handed = [link.output[0] for link in model.links.values()]  # which a condition or a count of trips decides
        varying = model.downstream([*model.inputs, *sizes, *handed])
        return frozenset(name for name, node in model.float_nodes.items() if varying.isdisjoint(node.output))

    def _norm_head(self, reduction: NodeProto) -> list[NodeProto]:
        """A sum of squares with the squaring, centring and Cast before it; empty if it is not one."""
        head = [reduction]
        if reduction.op_type in _SUMS:
            square = self._model.producers.get(reduction.input[0])
            if square is None or not is_square(self._model, square):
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
            joins_data = any(map(self._model.is_float, self._varying.intersection(node.input) - {tensor}))
            if node.op_type not in (_AFFINE_STEPS if applied else _STATISTIC_STEPS):
                break
            if joins_data and (applied or node.op_type not in ("Div", "Mul")):
                break
            applied |= joins_data
            tail.append(node)
            tensor = node.output[0]
        return tail if applied else []

    def _is_residual_step(self, node: NodeProto) -> bool:
        return node.op_type in ("Cast", LINK) or (node.op_type == "Add" and self._varying.issuperset(node.input))

    @cached_property
    def _varying(self) -> set[str]:
        """The tensors that depend on the values of the model's inputs."""
        return self._model.downstream(self._model.inputs)

    def _names(self, nodes: Iterable[NodeProto]) -> Nodes:
        return frozenset(node.name for node in nodes if node.name in self._model.float_nodes)


def is_square(model: Model, node: NodeProto) -> bool:
    if node.op_type == "Pow" and node.input[1] in model.constants:
        return bool((model.values(node.input[1]) == 2).all())
    return node.op_type == "Mul" and node.input[0] == node.input[1]

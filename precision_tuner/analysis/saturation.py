"""The pins that keep confident scores apart, where half precision would round them to one value."""

from collections.abc import Collection

from onnx import NodeProto

from precision_tuner.analysis.ranges import Ranges
from precision_tuner.formats.plan import PinGroup
from precision_tuner.graph.model import COMPARISON_OPS, LINK, MOVEMENT_OPS, PRODUCT_OPS, Model

# From these inputs on, fp16's steps are 3% of what is left to 1.
_SATURATING_LOGIT = {"LogSoftmax": 4.0, "Sigmoid": 4.0, "Softmax": 4.0, "Tanh": 2.0}
_RANKING_OPS = COMPARISON_OPS | {"ArgMax", "ArgMin", "NonMaxSuppression", "TopK"}
_CARRYING = MOVEMENT_OPS | {"Cast", "Clip", "Exp", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "Sqrt", "TopK"}
_COMBINING = frozenset({"Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum"})


def saturation_pins(model: Model, ranges: Ranges, unread: Collection[str] = ()) -> list[PinGroup]:
    """Each saturating node whose scores reach a ranking or an output that is read, with the nodes on their way."""
    scores: set[str] = set()
    saturated: set[str] = set()
    for node in model.flow:
        if (node.name in model.float_nodes or node.op_type == LINK) and _gives_scores(model, node, scores):
            scores.update(filter(model.is_float, node.output))
            is_source = ranges.peak.get(node.input[0], 0) > _SATURATING_LOGIT.get(node.op_type, float("inf"))
            if is_source or (node.op_type not in _SATURATING_LOGIT and not saturated.isdisjoint(node.input)):
                saturated.update(filter(model.is_float, node.output))
    rankings = {node.name for tensor in saturated for node in model.consumers(tensor) if node.op_type in _RANKING_OPS}
    ends = [name for name in model.outputs if name not in unread]
    ends += (name for ranking in rankings for name in model.nodes[ranking].input)
    way = model.upstream(ends, lambda node: node.output[0] in saturated)
    nodes = rankings.union(node.name for node in way)
    why = "saturation: half precision would round distinct scores to the same value"
    return [PinGroup(frozenset(nodes & model.float_nodes.keys()), why, guard="saturation")]


def _gives_scores(model: Model, node: NodeProto, scores: set[str]) -> bool:
    """Attention weights are no scores, and nor is a gate once it has multiplied features."""
    readers = {reader.op_type for reader in model.users(node.output[0])}
    if node.op_type in _SATURATING_LOGIT:
        return readers.isdisjoint(PRODUCT_OPS) and (node.op_type != "LogSoftmax" or "Exp" in readers)
    operands = [name in scores for name in node.input if model.is_float(name) and name not in model.constants]
    return any(operands) and (node.op_type in _CARRYING or (node.op_type in _COMBINING and all(operands)))

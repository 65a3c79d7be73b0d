"""Whole numbers that enter or leave a model as floats. The samples may hold only ones that are small enough."""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import PinGroup
from precision_tuner.formats.precisions import NUMBER_TYPES, Precision
from precision_tuner.graph.model import MOVEMENT_OPS, Model, attribute

_CARRYING = MOVEMENT_OPS | {"Cast"}
_COUNTING = _CARRYING | {"Add", "Ceil", "Clip", "Div", "Floor", "Mod", "Mul", "Round", "Sub"}
_WIDE_INTEGERS = (TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
_CHOICE_AXES = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}  # by default


def id_pins(model: Model, precision: Precision) -> PinGroup:
    exact = NUMBER_TYPES[precision].exact_up_to
    nodes = frozenset(node.name for node in [*_entering(model), *_leaving(model, exact)]).intersection(
        model.float_nodes
    )
    return PinGroup(nodes, f"ids as floats: {precision} counts exactly only to {exact}", guard="indices")


def _entering(model: Model) -> Iterator[NodeProto]:
    """From a float input to the Cast that makes integers of it."""
    casts = [node for node in model.float_nodes_of({"Cast"}) if model.types.get(node.output[0]) in _WIDE_INTEGERS]
    if not casts:
        return
    inputs = [name for name, spec in model.inputs.items() if spec.dtype.kind == "f"]
    reached = model.downstream(inputs, through=_COUNTING)
    for cast in casts:
        yield from model.upstream(cast.output, lambda node: node.op_type in _COUNTING and node.output[0] in reached)


def _leaving(model: Model, exact: int) -> Iterator[NodeProto]:
    """From a Cast of integers to the output that shows them."""
    shown = model.upstream(model.outputs, lambda node: node.op_type in _CARRYING and model.works_on_floats(node))
    casts = [node for node in shown if node.op_type == "Cast" and model.types.get(node.input[0]) in _WIDE_INTEGERS]
    ids = model.downstream((cast.output[0] for cast in casts if _may_exceed(model, cast.input[0], exact)), _CARRYING)
    return (node for node in shown if not ids.isdisjoint(node.output))


def _may_exceed(model: Model, integers: str, exact: int) -> bool:
    """Only a choice along an axis of known size is sure not to."""
    while (node := model.producers.get(integers)) and node.op_type in _CARRYING - {"Concat", "Where"}:
        if model.links.get(node.name) or not node.input:
            return True
        integers = node.input[0]
    if node is None or node.op_type not in _CHOICE_AXES or not (dims := model.dims.get(node.input[0])):
        return True
    return (dims[attribute(node, "axis", _CHOICE_AXES[node.op_type])] or exact + 1) > exact

"""What the graph says about an output. The gate relaxes nothing without such evidence."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from onnx import NodeProto

from precision_tuner.graph.foreign import foreign_nodes
from precision_tuner.graph.masks import fills_in_outputs
from precision_tuner.graph.model import MOVEMENT_OPS, Model, attribute
from precision_tuner.graph.regions import Regions

SQUASHING_OPS = frozenset({"Sigmoid", "Softmax"})
_ONE_UNIT = SQUASHING_OPS | {"BatchNormalization", "Gelu", "HardSigmoid", "HardSwish", "Relu", "Tanh"}
_POOLING_OPS = frozenset({
    "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceSum", "Resize",
})  # fmt: skip
_CARRYING = MOVEMENT_OPS | {"Cast"}
_PER_COLUMN = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub"})
_MOST_PARTS = 8  # more are the steps of a sequence
_CHOOSING_OPS = frozenset({"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"})


@dataclass(frozen=True)
class OutputTraits:
    fills: tuple[float, ...] = ()  # the values that masks put into it
    has_one_unit: bool = False  # it holds a norm's or an activation's results, so a tiny column is a dead one
    holds_scores: bool = False  # some of it comes straight from a Sigmoid or Softmax
    is_scores: bool = False  # all of it does
    is_chosen: bool = False  # a ranking decides what it holds, so a tie may change it wholly
    ends_in_features: bool = False  # so each column of its last axis may have its own unit
    parts: tuple[tuple[int, int, int], ...] = ()  # the axis, start and stop of what a last Concat joins


def output_traits(model: Model) -> dict[str, OutputTraits]:
    fills, norms = fills_in_outputs(model), Regions(model).norm_nodes
    choices = [node.output[-1] for node in model.nodes.values() if node.op_type in _CHOOSING_OPS]
    selecting_plugins = [node for node in foreign_nodes(model) if not all(map(model.is_float, node.output))]
    chosen = model.downstream([*choices, *(name for node in selecting_plugins for name in node.output)])
    masks = [name for name in model.inputs if "mask" in name.lower()]
    from_masks = model.downstream(masks) - model.downstream(model.inputs.keys() - masks)
    traits = {}
    for name in model.outputs:
        is_squashed = [node is not None and node.op_type in SQUASHING_OPS for node in _sources(model, name, _CARRYING)]
        traits[name] = OutputTraits(
            tuple(sorted(fills.get(name, ()))),
            _has_one_unit(model, name, norms, from_masks),
            any(is_squashed),
            bool(is_squashed) and all(is_squashed),
            name in chosen,
            _ends_in_features(model, name),
            _parts(model, name),
        )
    return traits


def _ends_in_features(model: Model, tensor: str) -> bool:
    """Whether it ends in weights with a value for each column: those of a product, a scale or a bias."""
    steps = model.upstream([tensor], lambda node: node.op_type in _PER_COLUMN)
    last = [model.producers.get(name) for name in [tensor, *(name for node in steps for name in node.input)]]
    weighted = [*steps, *(node for node in last if node and node.op_type in ("Gemm", "MatMul"))]
    weights = [model.constants[name].dims for node in weighted for name in node.input[1:] if name in model.constants]
    return any(dims and dims[-1] > 1 for dims in weights)


def _parts(model: Model, tensor: str) -> tuple[tuple[int, int, int], ...]:
    while (node := model.producers.get(tensor)) and node.op_type in ("Cast", "Identity"):
        tensor = node.input[0]
    if node is None or node.op_type != "Concat" or not all(map(model.dims.get, node.input)):
        return ()
    axis = attribute(node, "axis") % len(model.dims[node.input[0]])
    sizes = [model.dims[name][axis] or 0 for name in node.input]
    stretches = pairwise(accumulate(sizes, initial=0)) if axis and all(sizes) and len(sizes) <= _MOST_PARTS else ()
    return tuple((axis, start, stop) for start, stop in stretches if stop - start > 1)


def _sources(model: Model, tensor: str, through: frozenset[str]) -> list[NodeProto | None]:
    """The nodes that compute a tensor's floats, looking through some operators. None is an input or a constant."""
    steps = model.upstream([tensor], lambda node: node.op_type in through and model.is_float(node.output[0]))
    made = {name for node in steps for name in node.output}
    read = [name for node in steps for name in node.input[: 1 if node.op_type in _POOLING_OPS else None]]
    return [model.producers.get(name) for name in [tensor, *read] if model.is_float(name) and name not in made]


def _has_one_unit(model: Model, tensor: str, norms: frozenset[str], from_masks: set[str]) -> bool:
    def is_source(node: NodeProto | None) -> bool:
        if node is None or node.name in norms or node.op_type in _ONE_UNIT:
            return node is not None
        if node.op_type not in ("Div", "Mul"):
            return False
        # Pooling under a mask multiplies by the mask, and divides by its sum.
        data = [name for name in node.input if name not in from_masks]
        return len(data) == 1 and _has_one_unit(model, data[0], norms, from_masks)

    sources = _sources(model, tensor, _CARRYING | _POOLING_OPS)
    return bool(sources) and all(map(is_source, sources))

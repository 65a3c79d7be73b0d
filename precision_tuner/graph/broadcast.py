"""Give constants the rank of the nodes that read them.

TensorRT's parser otherwise inserts a reshape. A weakly typed builder fuses that with the constant, forgets that both
were pinned, and stores the values in fp16.
"""

from collections.abc import Collection, Mapping

from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import COMPARISON_OPS, Model

_BROADCASTING_OPS = COMPARISON_OPS | {
    "Add", "Div", "LayerNormalization", "MatMul", "Max", "Mean", "Min", "Mod", "Mul", "PRelu", "Pow", "Sub", "Sum",
    "Where",
}  # fmt: skip


def broadcast_constants(model: Model, nodes: Collection[str], ranks: Mapping[str, int]) -> Model:
    """`ranks` holds those of the activations."""
    ranks = {**ranks, **{name: len(tensor.dims) for name, tensor in model.constants.items()}}
    editor = Editor(model)
    for original in model.nodes.values():
        node = editor.keep(original)
        if node.name not in nodes or node.op_type not in _BROADCASTING_OPS:
            continue
        own = [ranks[name] for name in [*node.input, node.output[0]] if name in ranks]
        if node.op_type == "MatMul" and min(own, default=0) < 2:
            continue  # a vector is not broadcast like a matrix
        for index, name in enumerate(node.input):
            if name in model.constants and model.is_float(name) and (missing := max(own) - ranks[name]):
                node.input[index] = editor.add_view(name, [1] * missing + list(model.constants[name].dims))
    return editor.finish()

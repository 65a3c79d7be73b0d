"""Work out, in true fp32, the integers, sines and cosines that pinned nodes compute from constants alone.

Such a chain often ends exactly on a whole number, as T5's position buckets do, where one bit decides the result.
TensorRT 8.6 does not keep all of it in fp32 inside a fused region, pinned or not.
"""

from collections.abc import Collection

from onnx import ModelProto

from precision_tuner.graph import sessions
from precision_tuner.graph.editor import Editor, with_outputs
from precision_tuner.graph.model import Model, tensors_read

_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "QuantizeLinear")


def fold_indices(model: Model, nodes: Collection[str]) -> Model:
    constant = set(model.constants)
    foldable = {}
    for node in model.nodes.values():
        if constant.issuperset(tensors_read(node)) and not node.op_type.startswith(_NOT_CONSTANT):
            constant.update(node.output)
            result = node.output[0]
            if (
                node.name in nodes
                and len(node.output) == 1
                and (node.op_type in ("Cos", "Sin") or not model.is_float(result))
                and result not in model.outputs
            ):
                foldable[node.name] = result
    if not foldable:
        return model

    bare = ModelProto()
    bare.CopyFrom(model.proto)
    del bare.graph.input[:], bare.graph.output[:]
    session = sessions.open_session(with_outputs(Model(bare, model.files), foldable.values()).path)
    editor = Editor(model)
    for name, values in sessions.run_session(session, {}).items():
        editor.set_constant(name, values)
    for node in model.nodes.values():
        if node.name not in foldable:
            editor.keep(node)
    return editor.finish()

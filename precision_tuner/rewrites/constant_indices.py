"""Work out, in true fp32, the integers, sines and cosines that pinned nodes compute from constants alone.

Such a chain often ends exactly on a whole number, as T5's position buckets do, where one bit decides the result.
TensorRT 8.6 does not keep all of it in fp32 inside a fused region, pinned or not.
"""

from collections.abc import Collection
from copy import deepcopy

from onnx import GraphProto

from precision_tuner.graph import sessions
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, Tensors, subgraphs, tensors_read

_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "QuantizeLinear")


def constant_indices(model: Model, nodes: Collection[str]) -> Tensors:
    """The values of those results. This goes with a pin, so it has no key and no entry in the table."""
    model = flat(model)
    constant, steps, foldable = set(model.constants), [], []
    for node in model.nodes.values():
        if constant.issuperset(tensors_read(node)) and not (node.op_type.startswith(_NOT_CONSTANT) or subgraphs(node)):
            constant.update(node.output)
            steps.append(node)
            result = node.output[0]
            is_wanted = node.op_type in ("Cos", "Sin") or not model.is_float(result)
            if is_wanted and node.name in nodes and len(node.output) == 1 and result not in model.outputs:
                foldable.append(result)
    if not foldable:
        return {}

    bare = deepcopy(model.proto)
    bare.graph.CopyFrom(GraphProto(name="constants", node=steps, initializer=model.constants.values()))
    return sessions.run_session(sessions.open_session(with_outputs(Model(bare, model.files), foldable).path), {})

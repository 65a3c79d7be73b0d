"""Work out, in true fp32, the integers, sines and cosines that pinned nodes compute from constants alone.

Such a chain often ends exactly on a whole number, as T5's position buckets do, where one bit decides the result.
TensorRT 8.6 does not keep all of it in fp32 inside a fused region, pinned or not.
"""

from collections.abc import Collection
from copy import deepcopy

from precision_tuner.graph import sessions
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import Model, Tensors, tensors_read

_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "QuantizeLinear")


def constant_indices(model: Model, nodes: Collection[str]) -> Tensors:
    """The values of those results. This goes with a pin, so it has no key and no entry in the table."""
    constant = set(model.constants)
    foldable = []
    for node in model.nodes.values():
        if constant.issuperset(tensors_read(node)) and not node.op_type.startswith(_NOT_CONSTANT):
            constant.update(node.output)
            result = node.output[0]
            is_wanted = node.op_type in ("Cos", "Sin") or not model.is_float(result)
            if is_wanted and node.name in nodes and len(node.output) == 1 and result not in model.outputs:
                foldable.append(result)
    if not foldable:
        return {}

    bare = deepcopy(model.proto)
    del bare.graph.input[:], bare.graph.output[:]
    return sessions.run_session(sessions.open_session(with_outputs(Model(bare, model.files), foldable).path), {})

"""Find the nodes that read a shape which ONNX's inference may get wrong, and which must therefore not be folded."""

import numpy as np
from onnx import NodeProto

from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import SHAPE_OPS, Model, attribute, per_model

_EXACT_STEP = 2.0**-8  # a size times a multiple of this is the same in any float type


@per_model
def doubted_shapes(model: Model) -> frozenset[str]:
    """By name."""
    model = flat(model)
    rounded = [tensor for node in model.nodes.values() if _rounds_a_size(model, node) for tensor in node.output]
    later = model.downstream(rounded)
    return frozenset(name for name, node in model.nodes.items() if node.op_type in SHAPE_OPS and node.input[0] in later)


def _rounds_a_size(model: Model, node: NodeProto) -> bool:
    if node.op_type.endswith("Pool"):
        return bool(attribute(node, "ceil_mode"))  # inference counts a last window that lies in the padding
    if node.op_type not in ("Resize", "Upsample") or any(node.input[3:]) or len(node.input) < 2:
        return False
    scales = node.input[:3][-1]
    return scales not in model.constants or bool(np.any(model.values(scales) % _EXACT_STEP))

"""Work out, in true fp32, the integers, sines and cosines that pinned nodes compute from constants alone.

Such a chain often ends exactly on a whole number, as T5's position buckets do, where one bit decides the result.
TensorRT 8.6 does not keep all of it in fp32 inside a fused region, pinned or not.
"""

from collections.abc import Collection

from precision_tuner.graph.constant_steps import computed, constant_steps
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, Tensors


def constant_indices(model: Model, nodes: Collection[str]) -> Tensors:
    """The values of those results. This goes with a pin, so it has no key and no entry in the table."""
    steps = constant_steps(model := flat(model))
    results = (
        node.output[0]
        for node in steps
        if node.name in nodes and len(node.output) == 1 and node.output[0] not in model.outputs
        if node.op_type in ("Cos", "Sin") or (node.output[0] in model.types and not model.is_float(node.output[0]))
    )
    return computed(model, steps, results)

"""TensorRT takes dynamic dimensions of one name to be equal, but some exporters give all of them the same name."""

from collections.abc import Collection
from copy import deepcopy

from precision_tuner.graph.model import UNNAMED, Model


def with_dimensions_apart(model: Model, unequal: Collection[str]) -> Model:
    """Without these names of dimensions, and without the `?` that Paddle writes."""
    names = {UNNAMED, *unequal}
    if not any(dim.dim_param in names for one in model.proto.graph.input for dim in one.type.tensor_type.shape.dim):
        return model
    graph = (proto := deepcopy(model.proto)).graph
    for value in [*graph.input, *graph.output]:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.Clear()
    return Model(proto, model.files)

"""Find the nodes that compute from constants alone, and work out their results in true fp32."""

from collections.abc import Iterable, Sequence
from copy import deepcopy

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from precision_tuner.graph import sessions
from precision_tuner.graph.doubted_shapes import doubted_shapes
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import ONNX_DOMAINS, Model, Tensors, attribute, subgraphs, tensors_read

_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "QuantizeLinear")


def constant_steps(model: Model, *, with_fixed_shapes: bool = False) -> list[NodeProto]:
    """In their order. A Constant stands in for a node that reads a fixed shape."""
    constant, steps = set(model.constants), []
    for node in model.nodes.values():
        step = (with_fixed_shapes and _fixed_shape(model, node)) or node
        is_pure = step.domain in ONNX_DOMAINS and not (step.op_type.startswith(_NOT_CONSTANT) or subgraphs(step))
        if is_pure and constant.issuperset(tensors_read(step)):
            constant.update(step.output)
            steps.append(step)
    return steps


def computed(model: Model, steps: Sequence[NodeProto], tensors: Iterable[str]) -> Tensors:
    """The values of some results of those steps."""
    if not (tensors := list(tensors)):
        return {}
    bare = deepcopy(model.proto)
    bare.graph.CopyFrom(GraphProto(name="constants", node=steps, initializer=model.constants.values()))
    return sessions.run_session(sessions.open_session(with_outputs(Model(bare, model.files), tensors).path), {})


def _fixed_shape(model: Model, node: NodeProto) -> NodeProto | None:
    if node.op_type != "Shape" or (dims := model.dims.get(node.input[0])) is None or None in dims:
        return None
    if node.name in doubted_shapes(model):
        return None
    shape = np.array(dims[attribute(node, "start") : attribute(node, "end")], np.int64)
    return helper.make_node("Constant", [], node.output, node.name, value=numpy_helper.from_array(shape))

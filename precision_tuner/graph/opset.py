"""Raise a model's opset, as bf16, INT8, fused norms and very old models need."""

from dataclasses import replace

import onnx

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.bodies import name_tensors_apart
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Model, per_model
from precision_tuner.graph.names import name_nodes
from precision_tuner.system.errors import InputError, summary


@per_model
def raise_opset(model: Model, opset: int, needed_by: str) -> Model:
    if model.opset >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(model.proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"{needed_by} needs opset {opset}, and the model cannot be converted: {summary(error)}."
            " Export it with a newer opset."
        ) from error
    proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
    if flat(model).body_of:  # the converter numbers its tensors anew in each body
        name_tensors_apart(proto)
    name_nodes(proto)
    return Model(proto, model.files)


def raise_with_pins(model: Model, plan: Plan, opset: int, needed_by: str) -> tuple[Model, Plan]:
    """The converter may add nodes around an old one. Those beside a pinned node are pinned too."""
    if model.opset >= opset:
        return model, plan
    raised = flat(raise_opset(model.main, opset, needed_by))
    pinned = map(raised.nodes.__getitem__, plan.pinned & raised.nodes.keys())
    beside = {one.name for node in pinned for one in raised.sources(node) + raised.readers(node)}
    helpers = (beside & raised.nodes.keys()) - flat(model).nodes.keys()
    return raised.main, replace(plan, pinned=plan.pinned | helpers)

"""Raise a model's opset, as bf16, INT8, fused norms and very old models need."""

from contextlib import suppress
from dataclasses import replace

import onnx

from precision_tuner.errors import InputError, summary
from precision_tuner.graph.editor import name_nodes
from precision_tuner.graph.model import Model
from precision_tuner.graph.quantize import HALF_SCALE_OPSET, is_quantized
from precision_tuner.plan import Plan

_BF16_OPSET = 17  # all of a transformer's operators
_BF16_CONV_OPSET = 22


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
    name_nodes(proto)
    return Model(proto, model.files)


def raise_with_pins(model: Model, plan: Plan, opset: int, needed_by: str) -> tuple[Model, Plan]:
    """The converter may add nodes around an old one. Those beside a pinned node are pinned too."""
    if model.opset >= opset:
        return model, plan
    raised = raise_opset(model, opset, needed_by)
    helpers = {
        neighbour.name
        for name in plan.pinned & raised.nodes.keys()
        for neighbour in [
            *(raised.producers[tensor] for tensor in raised.nodes[name].input if tensor in raised.producers),
            *(consumer for tensor in raised.nodes[name].output for consumer in raised.consumers(tensor)),
        ]
        if neighbour.name not in model.nodes
    }
    return raised, replace(plan, pinned=plan.pinned | helpers)


def raise_for_half(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """To where the model's operators take the plan's types."""
    if plan.default == "fp16" and plan.also_half and is_quantized(model):
        with suppress(InputError):  # its Q/DQ nodes then stay in fp32
            model, plan = raise_with_pins(model, plan, HALF_SCALE_OPSET, needed_by="Q/DQ in fp16")
    if not plan.uses_bf16:
        return model, plan
    has_conv = any(
        node.op_type == "Conv" and (plan.default == "bf16" or name in plan.in_bf16)
        for name, node in model.nodes.items()
    )
    return raise_with_pins(model, plan, _BF16_CONV_OPSET if has_conv else _BF16_OPSET, needed_by="bf16")

"""Lower a plan to the fp32 graph that builder constraints apply to, with what a weakly typed builder needs."""

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import Array, Model
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.surgery import Surgery
from precision_tuner.lowering.flat_attention import with_flat_attention
from precision_tuner.lowering.free_layers import HALF_LAYERS
from precision_tuner.lowering.lengths import with_hidden_lengths
from precision_tuner.lowering.offsets import with_signed_operands
from precision_tuner.lowering.pinned_norms import with_pinned_norms_decomposed
from precision_tuner.lowering.typed import Retyper
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import rewritten
from precision_tuner.system.errors import InputError

_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_MANTISSA_BITS = 24
_LARGEST_STEP = 14  # fp16 holds 2**-14 to 2**15 exactly


def constrained_graph(model: Model, plan: Plan) -> tuple[Model, Plan]:
    if plan.uses_fp8:
        raise InputError("FP8 needs a typed graph, on TensorRT 10 or later. Use that, or tune again without FP8.")
    lowered, plan = _with_exact_constants(*with_pinned_norms_decomposed(*_rewritten_and_flat(model, plan)))
    plan = _with_activations_pinned(lowered, plan)
    lowered, operands = with_signed_operands(model, plan, lowered)
    return with_hidden_lengths(Retyper(lowered, Plan("fp32"), operands).run() if operands else lowered, plan)


def _rewritten_and_flat(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """Factors are split last, since that must happen before the Reshape at the end of a flat core rounds them."""
    products = SPLIT_FACTORS.targets(plan)
    unsplit = replace(plan, pinned=plan.pinned | products, rewrites=plan.rewrites - SPLIT_FACTORS.on(products))
    model, lowered_plan = with_flat_attention(*rewritten(model, unsplit))
    if splits := SPLIT_FACTORS.on(products & model.nodes.keys()):  # a dropped output takes its products with it
        model, lowered_plan = rewritten(model, replace(lowered_plan, rewrites=splits))
    return model, replace(lowered_plan, rewrites=plan.rewrites)


def _with_activations_pinned(model: Model, plan: Plan) -> Plan:
    """TensorRT 8.6 fuses a MatMul with the activation after it, and fails to build if only the MatMul is pinned."""
    model, fused = flat(model), set[str]()
    for node in filter(lambda node: node.name in plan.pinned, model.float_nodes_of({"Gemm", "MatMul"})):
        readers = model.readers(node)
        if [(one.op_type, one.name in plan.pinned) for one in readers] == [("Add", True)]:
            readers = model.readers(readers[0])
        fused.update(one.name for one in readers if len(readers) == 1 and one.op_type in HALF_LAYERS["ACTIVATION"])
    return replace(plan, pinned=plan.pinned | fused)


def _with_exact_constants(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """Write the constants of pinned index arithmetic as an integer times powers of two.

    Inside a fused fp16 region, TensorRT 8.6 stores a constant in fp16 even if it and its reader are pinned. Integers
    and moderate powers of two survive that, and pinned nodes multiply them back together without rounding.
    """
    model = flat(model)
    nodes = sorted(plan.pinned & Regions(model).index_arithmetic) if plan.pinned else []
    inexact = [
        (node.name, index)
        for node in map(model.nodes.__getitem__, nodes)
        for index, name in enumerate(node.input)
        if node.op_type in _ARITHMETIC and name in model.constants and _changes_in_fp16(model.values(name))
    ]
    if not inexact:
        return model.main, plan
    surgery = Surgery(model)
    for name, index in inexact:
        operands = surgery.nodes[name].inputs
        operands[index] = _as_integer_and_scales(surgery, operands[index], operands[1 - index])
    return surgery.finish_with_pins(plan)


def _changes_in_fp16(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(values).all() and (values.astype(np.float16) != values).any())


def _as_integer_and_scales(surgery: Surgery, constant: gs.Tensor, other: gs.Tensor) -> gs.Tensor:
    add, (fractions, exponents) = surgery.add, np.frexp(surgery.values(constant))
    exponents = exponents - _MANTISSA_BITS
    mantissa = surgery.constant(f"{constant.name}/mantissa", fractions * 2**_MANTISSA_BITS, np.int32)
    # A zero that depends on the data. With constants alone here, the builder puts the whole region in fp32.
    zero = add("Cast", add("Less", other, other), to=TensorProto.INT32)
    tensor = add("Cast", add("Add", mantissa, zero), to=TensorProto.FLOAT)
    for _ in range(math.ceil(np.abs(exponents).max() / _LARGEST_STEP)):
        step = np.clip(exponents, -_LARGEST_STEP, _LARGEST_STEP)
        tensor = add("Mul", tensor, surgery.constant(f"{constant.name}/scale", 2.0**step))
        exponents = exponents - step
    return tensor

"""The changes to the fp32 graph that a plan asks for, which every lowering applies first."""

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Model
from precision_tuner.graph.opset import PER_CHANNEL_OPSET, raise_with_pins
from precision_tuner.rewrites.constant_indices import fold_indices
from precision_tuner.rewrites.early_sines import take_sines_early
from precision_tuner.rewrites.fp32_sums import accumulate_in_fp32
from precision_tuner.rewrites.fused_norms import fuse_norms
from precision_tuner.rewrites.masks import soften_masks
from precision_tuner.rewrites.rescale import rescale_products


def rewritten(model: Model, plan: Plan) -> tuple[Model, Plan]:
    model, plan = fuse_norms(*rescale_products(soften_masks(fold_indices(model, plan.pinned), plan), plan))
    model, plan = accumulate_in_fp32(*take_sines_early(model, plan))
    return raise_with_pins(model, plan, PER_CHANNEL_OPSET, needed_by="INT8") if plan.in_int8 else (model, plan)

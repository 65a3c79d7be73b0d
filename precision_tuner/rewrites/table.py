"""The table of rewrites, in the order in which they are applied."""

from dataclasses import replace

from precision_tuner.formats.plan import Edit, Plan
from precision_tuner.formats.precisions import NUMBER_TYPES
from precision_tuner.graph.model import Model
from precision_tuner.graph.opset import raise_with_pins
from precision_tuner.graph.surgery import Surgery, collector_paused
from precision_tuner.rewrites.balanced import BALANCED
from precision_tuner.rewrites.boundary import DROP_OUTPUTS, HALF_IO
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.constant_indices import constant_indices
from precision_tuner.rewrites.early_sines import EARLY_SINES
from precision_tuner.rewrites.equalise import EQUALISE
from precision_tuner.rewrites.folded_constants import FOLD_CONSTANTS
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.rewrites.fused_norms import FUSE_NORMS
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.rewrite import Rewrite
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.unsigned import UNSIGNED

AT_BOUNDARY = (DROP_OUTPUTS, HALF_IO)
REWRITES: tuple[Rewrite, ...] = (
    SAFE_MASKS,
    EQUALISE,
    UNSIGNED,
    BALANCED,
    RESCALE,
    FUSE_NORMS,
    EARLY_SINES,
    CENTRE_KEYS,
    CHUNK_KERNELS,
    HIDE_LENGTHS,
    SPLIT_FACTORS,
    FP32_SUMS,
    FOLD_CONSTANTS,
    *AT_BOUNDARY,
)


def rewrites_in(plan: Plan) -> dict[Rewrite, dict[str, Edit]]:
    return {rewrite: edits for rewrite in REWRITES if (edits := plan.edits(rewrite.key))}


@collector_paused()
def rewritten(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """The fp32 graph that every lowering starts from, and the plan with its pins moved to that graph's nodes."""
    used, folded = rewrites_in(plan), constant_indices(model, plan.pinned)
    for rewrite in used:
        model, plan = raise_with_pins(model, plan, rewrite.opset, needed_by=f"`{rewrite.key}`")
    if used or folded:
        surgery, pinned = Surgery(model), set(plan.pinned)
        for tensor in [one for node in surgery.nodes.values() for one in node.outputs if one.name in folded]:
            surgery.set_values(tensor, folded[tensor.name])
        for rewrite, edits in used.items():
            rewrite.apply(surgery, edits, pinned)
        model, plan = surgery.finish(), replace(plan, pinned=frozenset(pinned))
    model = with_boundary(model, plan)
    opset = NUMBER_TYPES[plan.byte_type].opset if plan.quantized else 1
    return raise_with_pins(model, plan, opset, needed_by=plan.byte_type.upper())


def with_boundary(model: Model, plan: Plan) -> Model:
    """With the inputs and outputs that the plan's engine has."""
    for rewrite in AT_BOUNDARY:
        if targets := rewrite.targets(plan):
            model = rewrite.change(model, targets)
    return model


def is_within(plan: Plan, other: Plan) -> bool:
    """Whether `other` is `plan` with at most more fp32 work, and so cannot be faster."""
    return (
        (plan.default, plan.in_bf16, plan.quantized) == (other.default, other.in_bf16, other.quantized)
        and plan.uses_fp8 == other.uses_fp8
        and plan.pinned <= other.pinned
        and other.also_half <= plan.also_half
        and plan.uses_tf32 >= other.uses_tf32
        and all(one.targets(plan) == one.targets(other) for one in REWRITES if one.speed == "unknown")
        and all(one.targets(plan) <= one.targets(other) | other.pinned for one in REWRITES if one.speed == "slower")
    )

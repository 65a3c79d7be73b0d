"""The changes to the fp32 graph that a plan asks for, which every lowering applies first."""

from precision_tuner.graph.fold import fold_indices
from precision_tuner.graph.masks import soften_masks
from precision_tuner.graph.model import Model
from precision_tuner.graph.rescale import rescale_products
from precision_tuner.plan import Plan


def rewritten(model: Model, plan: Plan) -> tuple[Model, Plan]:
    return rescale_products(soften_masks(fold_indices(model, plan.pinned), plan), plan)

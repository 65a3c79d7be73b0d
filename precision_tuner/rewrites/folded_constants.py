"""Compute beforehand what TensorRT 8.6 would compute from constants at every run, such as a position embedding.

It folds most arithmetic on constants, but no CumSum or Resize, and so nothing after one either.
"""

from collections.abc import Collection

import numpy as np

from precision_tuner.formats.plan import MASK_FILL, Edit
from precision_tuner.graph.constant_steps import computed, constant_steps
from precision_tuner.graph.model import PRODUCT_OPS, Model, Tensors, per_model
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite

_LEFT_BY_THE_BUILDER = ("CumSum", "Resize")
# A copy would be large, and the others have rules or rewrites of their own.
_NEVER_FOLDED = PRODUCT_OPS | {"ConstantOfShape", "DequantizeLinear", "Expand", "Tile"}


class FoldedConstants(Rewrite):
    key = "fold_constants"
    kind = "CumSum or Resize of constants"
    summary = "step(s) on constants computed beforehand with what follows them, which the builder would repeat each run"
    label = "constants folded"

    def find(self, model: Model) -> list[str]:
        return _starts(model.main)

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        tensors = surgery.tensors()
        for name, values in _folded(surgery.model.main, edits).items():
            if name in tensors:  # unless an earlier rewrite has replaced it
                surgery.set_values(tensors[name], values)


FOLD_CONSTANTS = FoldedConstants()


@per_model
def _starts(model: Model) -> list[str]:
    if not any(node.op_type in _LEFT_BY_THE_BUILDER for node in model.nodes.values()):
        return []
    steps = constant_steps(model, with_fixed_shapes=True)
    return [one.name for one in steps if one.op_type in _LEFT_BY_THE_BUILDER and one.output[0] not in model.outputs]


def _folded(model: Model, starts: Collection[str]) -> Tensors:
    """A value that is as large as a mask fill is left to be computed, since the fill may be replaced."""
    steps, results = constant_steps(model, with_fixed_shapes=True), set[str]()
    for node in steps:
        follows = not results.isdisjoint(node.input) and node.op_type not in _NEVER_FOLDED and len(node.output) == 1
        if (follows or node.name in starts) and node.output[0] in model.types and node.output[0] not in model.outputs:
            results.add(node.output[0])
    found = computed(model, steps, sorted(results))
    return {name: one for name, one in found.items() if one.dtype.kind != "f" or (np.abs(one) < -MASK_FILL).all()}

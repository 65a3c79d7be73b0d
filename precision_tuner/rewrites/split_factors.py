"""Give a product on tensor cores nearly fp32's digits, by splitting its factors into an fp16 part and what that loses.

TF32 rounds each factor as fp16 does, and a weakly typed builder also rounds what a Reshape or Transpose moves. Both
parts pass through that unharmed. They stand side by side in one longer product, which sums in fp32.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Edit
from precision_tuner.formats.precisions import FP16_MAX
from precision_tuner.graph.model import RESHAPING_OPS, Model
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite

_MOVES = RESHAPING_OPS | {"Transpose"}
_EXTRA_BITS = 13  # that fp32 has beyond fp16


class SplitFactors(Rewrite):
    key = "split_factors"
    kind = "MatMul with a constant matrix of weights"
    summary = "matrix product(s) with their factors split in two, since TF32 would round them"
    label = "factors split"

    def find(self, model: Model) -> list[str]:
        products = (node for node in model.main.float_nodes_of({"MatMul"}) if node.input[0] not in model.constants)
        return [node.name for node in products if _has_matrix_of_weights(model, node)]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        joined: dict[tuple[str, int], gs.Tensor] = {}
        for product in map(surgery.nodes.__getitem__, sorted(edits)):
            factor, weights = product.inputs
            values = surgery.values(weights)
            leading = values.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(np.float32)
            blocks = [-leading, -leading, *[leading - values] * bool((leading != values).any())]
            if (key := (factor.name, len(blocks))) not in joined:
                negated, rest = _parts(surgery, factor, pinned)
                joined[key] = surgery.add("Concat", *[negated, rest, negated][: len(blocks)], axis=-1)
            product.inputs = [joined[key], surgery.constant(f"{weights.name}__split", np.concatenate(blocks))]
            pinned.add(product.name)


SPLIT_FACTORS = SplitFactors()


def _has_matrix_of_weights(model: Model, product: NodeProto) -> bool:
    weights = model.constants.get(product.input[1])
    return weights is not None and len(weights.dims) == 2 and weights.data_type == TensorProto.FLOAT


def _parts(surgery: Surgery, tensor: gs.Tensor, pinned: set[str]) -> list[gs.Tensor]:
    """The tensor in half precision and what that loses, both negated. They are taken before any node that moves it."""
    if (move := next(iter(tensor.inputs), None)) is not None and move.op in _MOVES:
        parts = _parts(surgery, move.inputs[0], pinned)
        return [surgery.add(move.op, part, *move.inputs[1:], **move.attrs) for part in parts]
    # A sum rounds the extra digits away. A builder may skip a conversion to fp16, and the remainder would then be zero.
    scaled = surgery.add("Mul", tensor, surgery.constant(f"{tensor.name}/shift", 2.0**_EXTRA_BITS))
    shifted = surgery.add("Add", scaled, tensor)
    leading = surgery.add("Sub", shifted, scaled)
    rest = surgery.add("Sub", tensor, leading)
    pinned.update(step.inputs[0].name for step in (scaled, shifted, leading, rest))
    return [surgery.add("Neg", part) for part in (leading, rest)]  # without a pin, so that the moves get half precision

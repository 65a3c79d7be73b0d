"""Give a product on tensor cores nearly fp32's digits, by splitting its factors into an fp16 part and what that loses.

TF32 rounds each factor as fp16 does, and a weakly typed builder also rounds what a Reshape or Transpose moves. Both
parts pass through that unharmed. They stand side by side in one longer product, which sums in fp32.

A convolution would pay much for a third copy of its input, which what its weights lose would need. Its remainder
therefore holds a small share of the input too, and the weights of that share make up for the loss.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Edit
from precision_tuner.formats.precisions import FP16_MAX
from precision_tuner.graph.model import RESHAPING_OPS, Array, Model, attribute
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.equalise import convolutions_of_activations
from precision_tuner.rewrites.rewrite import Rewrite
from precision_tuner.rewrites.scale_folding import fold_scales

_MOVES = RESHAPING_OPS | {"Transpose"}
_BITS = 11  # of fp16 and TF32
_EXTRA_BITS = 13  # that fp32 has beyond them
CONV_SHARE = 2.0**-5  # a smaller one is rounded less, but magnifies the error of its weights


class SplitFactors(Rewrite):
    key = "split_factors"
    kind = "MatMul or ungrouped Conv with constant weights"
    summary = "matrix product(s) with their factors split in two, since TF32 would round them"
    label = "factors split"

    def find(self, model: Model) -> list[str]:
        return [node.name for node in model.main.float_nodes_of({"Conv", "MatMul"}) if _can_be_split(model.main, node)]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        products = [surgery.nodes[name] for name in sorted(edits)]
        for conv in (product for product in products if product.op == "Conv"):
            fold_scales(surgery, conv)  # or a builder would, and then round the weights again
        joined: dict[tuple[str, str, int], gs.Tensor] = {}
        for product in products:
            factor, weights = product.inputs[:2]
            share, factor_axis, weights_axis = (CONV_SHARE, 1, 1) if product.op == "Conv" else (0, -1, 0)
            blocks = _blocks(surgery.values(weights), share)
            if (key := (factor.name, product.op, len(blocks))) not in joined:
                leading, rest = _parts(surgery, factor, share, pinned)
                joined[key] = surgery.add("Concat", *[leading, rest, leading][: len(blocks)], axis=factor_axis)
            product.inputs[0] = joined[key]
            product.inputs[1] = surgery.constant(f"{weights.name}__split", -np.concatenate(blocks, weights_axis))
            pinned.add(product.name)


SPLIT_FACTORS = SplitFactors()


def _can_be_split(model: Model, product: NodeProto) -> bool:
    weights = model.constants.get(product.input[1])
    if weights is None or weights.data_type != TensorProto.FLOAT or product.input[0] in model.constants:
        return False
    if product.op_type == "MatMul":
        return len(weights.dims) == 2
    return product.name in convolutions_of_activations(model) and attribute(product, "group", 1) == 1


def _blocks(weights: Array, share: float) -> list[Array]:
    """The weights for the leading part, for the remainder and, if need be, for the leading part again."""
    if share:
        fractions, exponents = np.frexp(weights)
        leading = np.ldexp(np.round(fractions * 2**_BITS), exponents - _BITS)
        return [leading, leading + (weights - leading) / share]
    leading = weights.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(np.float32)
    return [leading, leading, *[weights - leading] * bool((leading != weights).any())]


def _parts(surgery: Surgery, tensor: gs.Tensor, share: float, pinned: set[str]) -> list[gs.Tensor]:
    """The tensor less that share in half precision, and the rest, both negated. They are taken before any move."""
    if (move := next(iter(tensor.inputs), None)) is not None and move.op in _MOVES:
        parts = _parts(surgery, move.inputs[0], share, pinned)
        return [surgery.add(move.op, part, *move.inputs[1:], **move.attrs) for part in parts]
    earlier = set(surgery.added)
    kept = surgery.add("Mul", tensor, surgery.constant(f"{tensor.name}/kept", 1 - share)) if share else tensor
    # A sum rounds the extra digits away. A builder may skip a conversion to fp16, and the remainder would then be zero.
    scaled = surgery.add("Mul", tensor, surgery.constant(f"{tensor.name}/shift", 2.0**_EXTRA_BITS))
    leading = surgery.add("Sub", surgery.add("Add", scaled, kept), scaled)
    rest = surgery.add("Sub", tensor, leading)
    pinned.update(surgery.added - earlier)
    return [surgery.add("Neg", part) for part in (leading, rest)]  # without a pin, so that the moves get half precision

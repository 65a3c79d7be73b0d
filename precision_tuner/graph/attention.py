"""Notice attention rows in which every position is masked.

Such a row's weights depend on how the fill swallows the scores, so fp32's answer there is an accident that no other
precision repeats.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto

from precision_tuner.graph.masks import LEAST_FILL
from precision_tuner.graph.model import PRODUCT_OPS, RESHAPING_OPS, Model, Tensors, all_nodes, with_inner_nodes
from precision_tuner.graph.surgery import Surgery

_BEST_SCORE = "precision_tuner/lowest_best_score"
_MASKING_OPS = frozenset({"Add", "Sub", "Sum", "Where"})
_AFTER_A_MASK = RESHAPING_OPS | {"Cast", "Clip", "Concat", "Div", "Max", "Mul", "Transpose"}
_AFTER_SOFTMAX = ("Cast", "Dropout", "Identity", "Mul", "Reshape", "Where")


def with_best_scores(model: Model) -> Model:
    """With one more output: the best score of the attention row in which that is lowest."""
    softmaxes = [name for name, node in model.nodes.items() if _is_masked_attention(model, node)]
    inner = (one for node in model.nodes.values() for one in with_inner_nodes(node) if one is not node)
    is_hidden = any(one.op_type.endswith("Attention") for one in all_nodes(model.proto))
    is_hidden |= any(one.op_type == "Softmax" for one in inner)
    if not softmaxes and not is_hidden:
        return model
    surgery = Surgery(model)
    best = [surgery.add_reduction("ReduceMax", surgery.nodes[name].inputs[0], [-1]) for name in softmaxes]
    lowest = [surgery.add("ReduceMin", scores, keepdims=0) for scores in best]
    lowest += [surgery.constant("unseen_scores", -np.inf)] if is_hidden else []
    surgery.expose(surgery.add("Min", *lowest, output=gs.Variable(_BEST_SCORE)))
    return surgery.finish()


def _is_masked_attention(model: Model, node: NodeProto) -> bool:
    if node.op_type != "Softmax" or not model.is_float(node.input[0]):
        return False
    steps = model.upstream(node.input, lambda step: step.op_type in _MASKING_OPS | _AFTER_A_MASK)
    weights = model.downstream(node.output, through=_AFTER_SOFTMAX)
    is_attention = any(reader.op_type in PRODUCT_OPS for name in weights for reader in model.consumers(name))
    return is_attention and any(step.op_type in _MASKING_OPS for step in steps)


def has_blind_rows(results: Tensors) -> bool:
    """From the results of `with_best_scores`. Attention that cannot be looked into may have them."""
    return _BEST_SCORE in results and bool(results[_BEST_SCORE] <= -LEAST_FILL)

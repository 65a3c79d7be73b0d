"""Notice attention rows in which every position is masked.

Such a row's weights depend on how the fill swallows the scores, so fp32's answer there is an accident that no other
precision repeats.
"""

import numpy as np

from precision_tuner.graph.editor import Editor, add_reduction
from precision_tuner.graph.masks import LEAST_FILL
from precision_tuner.graph.model import PRODUCT_OPS, RESHAPING_OPS, Model, Tensors, subgraphs, with_inner_nodes

_BEST_SCORE = "precision_tuner/lowest_best_score"
_MASKING_OPS = frozenset({"Add", "Sub", "Sum", "Where"})
_AFTER_A_MASK = RESHAPING_OPS | {"Cast", "Clip", "Concat", "Div", "Max", "Mul", "Transpose"}
_AFTER_SOFTMAX = ("Cast", "Dropout", "Identity", "Mul", "Reshape", "Where")


def with_best_scores(model: Model) -> Model:
    """With one more output: the best score of the attention row in which that is lowest."""
    editor, lowest = Editor(model), []
    for node in model.nodes.values():
        editor.keep(node)
        if node.op_type == "Softmax" and _may_be_masked(model, node.input[0]):
            weights = model.downstream(node.output, through=_AFTER_SOFTMAX)
            if any(reader.op_type in PRODUCT_OPS for name in weights for reader in model.consumers(name)):
                best = add_reduction(editor, "ReduceMax", node.input[0], [-1])
                lowest.append(editor.add("ReduceMin", [best], keepdims=0))
        elif any(_hides_attention(one.op_type, bool(subgraphs(node))) for one in with_inner_nodes(node)):
            lowest.append(editor.add_constant("unseen_scores", np.array(-np.inf, np.float32)))
    if not lowest:
        return model
    editor.expose(editor.add("Min", lowest, _BEST_SCORE))
    return editor.finish()


def _may_be_masked(model: Model, scores: str) -> bool:
    steps = model.upstream([scores], lambda node: node.op_type in _MASKING_OPS | _AFTER_A_MASK)
    return model.is_float(scores) and any(step.op_type in _MASKING_OPS for step in steps)


def _hides_attention(op: str, is_in_a_body: bool) -> bool:
    return op.endswith("Attention") or (is_in_a_body and op == "Softmax")


def has_blind_rows(results: Tensors) -> bool:
    """From the results of `with_best_scores`. Attention that cannot be looked into may have them."""
    return _BEST_SCORE in results and bool(results[_BEST_SCORE] <= -LEAST_FILL)

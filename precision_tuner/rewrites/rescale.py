"""Keep a matrix product in fp16 although its result overflows: shrink its weights, and grow the result in fp32."""

import numpy as np
from onnx import NodeProto

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Model

_LINEAR_IN_WEIGHTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def can_rescale(model: Model, node: NodeProto) -> bool:
    weights = list(filter(None, node.input[1:]))
    return node.op_type in _LINEAR_IN_WEIGHTS and all(
        name in model.constants and model.is_float(name) for name in weights
    )


def rescale_products(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """Exact in fp32, since each factor is a power of two. The new Mul nodes are pinned."""
    factors = dict(plan.rescaled)
    if not factors:
        return model, plan
    editor = Editor(model)
    for original in model.nodes.values():
        node = editor.keep(original)
        if node.name not in factors:
            continue
        factor = np.array(factors[node.name], np.float32)
        node.input[1:] = [
            name and editor.add_constant(f"{name}__rescaled", np.asarray(model.values(name) / factor))
            for name in node.input[1:]
        ]
        node.output[0] = editor.names.fresh(f"{original.output[0]}__rescaled")
        editor.add("Mul", [node.output[0], editor.add_constant(f"{node.name}/factor", factor)], original.output[0])
    return editor.finish_with_pins(plan)

"""Make a half-precision matrix product sum in fp32, which TensorRT otherwise need not do."""

from dataclasses import replace

from precision_tuner.formats.plan import Plan
from precision_tuner.graph.editor import Editor
from precision_tuner.graph.model import Model


def matrix_products(model: Model) -> list[str]:
    return [name for name, node in model.float_nodes.items() if node.op_type == "MatMul"]


def accumulate_in_fp32(model: Model, plan: Plan) -> tuple[Model, Plan]:
    """Pin the product between half-precision Identity nodes.

    Retyping then casts both factors up and the result down, which TensorRT compiles as one half-precision product
    with an fp32 accumulator.
    """
    nodes = plan.accumulated - plan.pinned
    if nodes:
        editor = Editor(model)
        for name, node in model.nodes.items():
            if name not in nodes:
                editor.keep(node)
                continue
            factors = [editor.add("Identity", [factor]) for factor in node.input]
            product = editor.keep(node)
            product.input[:] = factors
            product.output[0] = editor.names.fresh(f"{node.output[0]}__summed")
            editor.add("Identity", product.output, node.output[0])
        model = editor.finish()
    return model, replace(plan, pinned=plan.pinned | nodes)

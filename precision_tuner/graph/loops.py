"""Find the loops that rounding could keep running for ever."""

from onnx import NodeProto

from precision_tuner.graph.model import SHAPE_OPS, Model, per_model, subgraphs, tensors_read, with_inner_nodes

_MOST_TRIPS = 10**6  # exporters write the largest integer for "no limit"


@per_model
def open_ended_loops(model: Model) -> frozenset[str]:
    """Those without a limit whose condition is computed from floats, or the nodes that hold one."""
    model = model.main
    held = [(name, one) for name, node in model.float_nodes.items() for one in with_inner_nodes(node)]
    return frozenset(name for name, one in held if one.op_type == "Loop" and _is_open_ended(model, one))


def _is_open_ended(model: Model, loop: NodeProto) -> bool:
    (body,), limit = subgraphs(loop), loop.input[0]
    if limit in model.producers or limit in model.inputs:
        return False
    if limit in model.constants and model.values(limit).max() <= _MOST_TRIPS:
        return False
    needed = {body.output[0].name}
    for _ in range(2):  # the second pass follows what one trip hands to the next
        for node in reversed(body.node):
            if node.op_type not in SHAPE_OPS and not needed.isdisjoint(node.output):
                needed.update(tensors_read(node))
        carried = zip(body.input[1:], body.output, strict=False)
        needed.update([result.name for value, result in carried if value.name in needed])
    return any(map(model.is_float, needed))

"""Let TensorRT 8.6 run attention in half precision over a sequence whose dynamic length comes out of a stride.

It fails to compile that attention if it knows the length as a formula, and keeps the whole fused region in fp32. Only
builder constraints need the change, so `lowering/lengths.py` makes it.
"""

from onnx import NodeProto

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.model import Model, attribute, per_model
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite

_STRIDED_OPS = frozenset({"AveragePool", "Conv", "MaxPool"})
_FIRST_SPATIAL_AXIS = 2


class HiddenLengths(Rewrite):
    key = "hide_lengths"
    kind = "last stride along a dynamic length before attention"
    summary = "dynamic length(s) hidden from the builder, which could not otherwise run attention in half precision"
    label = "lengths hidden"

    def find(self, model: Model) -> list[str]:
        return _last_strides(model.main)

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        return


HIDE_LENGTHS = HiddenLengths()


@per_model
def _last_strides(model: Model) -> list[str]:
    strided = {name for name, node in model.float_nodes.items() if strided_axis(model, node) is not None}
    cores = Regions(model).attention_nodes if strided else ()
    read = [tensor for name in cores if name in model.nodes for tensor in model.nodes[name].input]
    read += [tensor for node in model.upstream(read, lambda node: node.name not in strided) for tensor in node.input]
    return sorted(strided & {model.producers[tensor].name for tensor in read if tensor in model.producers})


def strided_axis(model: Model, node: NodeProto) -> int | None:
    """Its only dynamic axis besides the batch, if it strides along that."""
    if node.op_type not in _STRIDED_OPS:
        return None
    strides, sizes = attribute(node, "strides", ()), model.dims.get(node.output[0], ())[_FIRST_SPATIAL_AXIS:]
    dynamic = [axis for axis, size in enumerate(sizes) if size is None]
    return _FIRST_SPATIAL_AXIS + dynamic[0] if strides and len(dynamic) == 1 and strides[dynamic[0]] > 1 else None

"""Cut the long kernel of a grouped convolution into chunks that run side by side, and add up their results.

Such a convolution has few results and very long sums, so TensorRT 8.6 leaves most of the GPU idle on it. Each chunk
becomes an output channel of its own, whose result is then shifted by the chunk's place in the kernel.
"""

from functools import partial, reduce

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, TensorProto

from precision_tuner.formats.plan import Edit
from precision_tuner.graph.model import Model, attribute
from precision_tuner.graph.surgery import Surgery
from precision_tuner.rewrites.rewrite import Rewrite

_CHUNKS = 8
_LEAST_LENGTH = 64
_LEAST_CHANNELS = 16  # in a group. With fewer, the sums are short enough.
_TO_THE_END = np.iinfo(np.int32).max


class ChunkedKernels(Rewrite):
    key = "chunk_kernels"
    kind = "grouped one-dimensional Conv with a long kernel"
    summary = "grouped convolution(s) with their long kernels cut into chunks, which run side by side"
    label = "kernels chunked"
    opset = 10

    def find(self, model: Model) -> list[str]:
        return [node.name for node in model.main.float_nodes_of({"Conv"}) if _has_long_kernel(model, node)]

    def apply(self, surgery: Surgery, edits: dict[str, Edit], pinned: set[str]) -> None:
        for name in sorted(edits):
            earlier = set(surgery.added)
            _chunk(surgery, surgery.nodes[name])
            pinned.update(surgery.added - earlier if name in pinned else ())


CHUNK_KERNELS = ChunkedKernels()


def _has_long_kernel(model: Model, conv: NodeProto) -> bool:
    weights = model.constants.get(conv.input[1])
    if weights is None or len(weights.dims) != 3 or weights.data_type != TensorProto.FLOAT:
        return False
    _, channels, length = weights.dims
    return (
        attribute(conv, "group", 1) > 1
        and channels >= _LEAST_CHANNELS
        and length >= _LEAST_LENGTH
        and length % _CHUNKS == 0
        and {*attribute(conv, "strides", ()), *attribute(conv, "dilations", ())} <= {1}
        and attribute(conv, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        and all(bias in model.constants for bias in conv.input[2:] if bias)
    )


def _chunk(surgery: Surgery, conv: gs.Node) -> None:
    source, weights, *bias = (tensor for tensor in conv.inputs if tensor.name)
    chunks = np.stack(np.split(surgery.values(weights), _CHUNKS, axis=-1), axis=1)
    length, result = chunks.shape[-1], conv.outputs[0]
    conv.inputs = [source, surgery.constant(f"{weights.name}__chunked", np.concatenate(chunks))]
    for tensor in bias:  # which the first chunk adds
        conv.inputs.append(
            surgery.constant(f"{tensor.name}__chunked", np.kron(surgery.values(tensor), np.eye(_CHUNKS)[0]))
        )
    conv.attrs["kernel_shape"], conv.outputs = [length], [surgery.variable(f"{result.name}/chunks")]

    def shifted(index: int) -> gs.Tensor:
        end = (index + 1 - _CHUNKS) * length or _TO_THE_END
        bounds = [index, index * length], [_TO_THE_END, end], [1, 2], [_CHUNKS, 1]  # starts, ends, axes and steps
        operands = (surgery.constant(f"{conv.name}/bounds", one, np.int64) for one in bounds)
        return surgery.add("Slice", conv.outputs[0], *operands)

    *parts, last = map(shifted, range(_CHUNKS))
    surgery.add("Add", last, reduce(partial(surgery.add, "Add"), parts), output=result)

"""Raise a model saved in fp16 or bf16 to fp32, keeping the types of its inputs and outputs."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from precision_tuner.graph.model import Array, nested_graphs
from precision_tuner.graph.names import Names, all_names

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision")


def widened(array: Array) -> Array:
    return array.astype(np.float32) if onnx.helper.np_dtype_to_tensor_dtype(array.dtype) in _HALF_TYPES else array


def widen(proto: ModelProto) -> None:
    """Change the graph in place. The loader widens the top-level weights as it reads them."""
    for graph in nested_graphs(proto.graph):
        values = list(graph.value_info)
        tensors: list[TensorProto] = []
        if graph is not proto.graph:
            values += [*graph.input, *graph.output]
            tensors += graph.initializer
        for node in graph.node:
            for entry in node.attribute:
                if entry.name in _TYPE_ATTRIBUTES and entry.i in _HALF_TYPES:
                    entry.i = TensorProto.FLOAT
                if entry.HasField("t"):
                    tensors.append(entry.t)
        for tensor in tensors:
            if tensor.data_type in _HALF_TYPES:
                tensor.CopyFrom(onnx.numpy_helper.from_array(widened(onnx.numpy_helper.to_array(tensor)), tensor.name))
        for value in values:
            if value.type.tensor_type.elem_type in _HALF_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    ends = [*proto.graph.input, *proto.graph.output]
    cast_at_boundary(proto, [value.name for value in ends if value.type.tensor_type.elem_type in _HALF_TYPES])


def cast_at_boundary(proto: ModelProto, tensors: Iterable[str]) -> None:
    """These inputs and outputs are declared in half precision, and the graph computes in fp32."""
    graph, names = proto.graph, Names(all_names(proto))
    boundary = {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    inside = {name: names.fresh(f"{name}__wide") for name in dict.fromkeys(tensors)}
    if not inside:
        return
    for body in nested_graphs(graph):
        for node in body.node:
            node.input[:] = [inside.get(name, name) for name in node.input]
            node.output[:] = [inside.get(name, name) for name in node.output]
    for tensor in graph.initializer:
        tensor.name = inside.get(tensor.name, tensor.name)
    inputs = {value.name for value in graph.input}
    for name, wide in inside.items():
        if name in inputs:
            graph.node.insert(0, onnx.helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
        else:
            graph.node.append(onnx.helper.make_node("Cast", [wide], [name], to=boundary[name]))

"""Change where a model starts and ends."""

from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from typing import Any

import onnx
from onnx import GraphProto, ValueInfoProto

from precision_tuner.graph.model import SHAPE_OPS, Model, Tensors, tensors_read


def with_outputs(model: Model, tensors: Iterable[str]) -> Model:
    """With more outputs, and without the nodes and constants that no output needs."""
    proto = deepcopy(model.proto)
    expose_and_prune(proto.graph, tensors, model)
    return Model(proto, model.files)


def expose_and_prune(graph: GraphProto, tensors: Iterable[str], source: Model) -> None:
    added = dict.fromkeys(name for name in tensors if name not in source.outputs)
    for name in added:
        element = source.types.get(name)
        declared = onnx.helper.make_tensor_value_info(name, element, None) if element else ValueInfoProto(name=name)
        graph.output.append(declared)
    prune(graph, declared=added)


def prune(graph: GraphProto, declared: Iterable[str] = ()) -> None:
    """Remove the nodes and constants that none of its outputs needs, and the annotations of `declared` tensors."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint((node := graph.node[index]).output[:]):
            del graph.node[index]
        else:
            needed.update(tensors_read(node))
    _keep_only(graph.initializer, needed)
    _keep_only(graph.value_info, needed.difference(declared, (value.name for value in graph.input)))


def _keep_only(entries: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].name not in names:
            del entries[index]


def read_from_outside(model: Model, nodes: Sequence[str]) -> list[str]:
    model = model.main
    made = {name for node in nodes for name in model.nodes[node].output}
    read = dict.fromkeys(name for node in nodes for name in tensors_read(model.nodes[node]))
    return [name for name in read if name not in made and (name in model.producers or name in model.inputs)]


def results_of(model: Model, nodes: Sequence[str]) -> list[str]:
    """The model's outputs among their results, and the floats that later nodes read."""
    model, inside = model.main, set(nodes)
    read_later = {
        name
        for other, node in model.nodes.items()
        if other not in inside and node.op_type not in SHAPE_OPS
        for name in tensors_read(node)
    }
    made = [name for node in nodes for name in model.nodes[node].output]
    return [name for name in made if name in model.outputs or (model.is_float(name) and name in read_later)]


def extract(model: Model, nodes: Sequence[str], outputs: Sequence[str], fed: Tensors) -> Model:
    """Some nodes as a model for one sample, which `fed` holds. Computed integers may be shapes, so they are fixed."""
    inputs, constants = [], list(model.main.constants.values())
    for name, values in fed.items():
        is_data = name in model.inputs and not model.inputs[name].holds_shape
        if is_data or values.dtype.kind in "bf":
            element = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
            inputs.append(onnx.helper.make_tensor_value_info(name, element, values.shape))
        else:
            constants.append(onnx.numpy_helper.from_array(values, name))
    results = [onnx.helper.make_tensor_value_info(name, model.types[name], model.dims.get(name)) for name in outputs]
    graph = onnx.helper.make_graph([model.nodes[name] for name in nodes], "part", inputs, results, constants)
    proto = onnx.helper.make_model(graph, ir_version=model.proto.ir_version, opset_imports=model.proto.opset_import)
    part = with_outputs(Model(proto, model.files.subset()), [])
    _keep_only(part.proto.graph.input, {name for node in part.nodes.values() for name in tensors_read(node)})
    return Model(part.proto, part.files)

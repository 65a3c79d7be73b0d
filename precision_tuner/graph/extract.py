"""Cut some nodes out of a model, as a model of their own for one sample."""

from collections.abc import Sequence

import onnx

from precision_tuner.graph.editor import with_outputs
from precision_tuner.graph.model import Model, Tensors, tensors_read


def read_from_outside(model: Model, nodes: Sequence[str]) -> list[str]:
    made = {name for node in nodes for name in model.nodes[node].output}
    read = dict.fromkeys(name for node in nodes for name in tensors_read(model.nodes[node]))
    return [name for name in read if name not in made and (name in model.producers or name in model.inputs)]


def results_of(model: Model, nodes: Sequence[str]) -> list[str]:
    """The model's outputs among their results, and the floats that later nodes read."""
    inside = set(nodes)
    return [
        name
        for node in nodes
        for name in model.nodes[node].output
        if name in model.outputs
        or (model.is_float(name) and any(reader.name not in inside for reader in model.consumers(name)))
    ]


def extract(model: Model, nodes: Sequence[str], outputs: Sequence[str], fed: Tensors) -> Model:
    """`fed` holds what they read from outside. Computed integers become constants, since they may be shapes."""
    inputs, constants = [], list(model.constants.values())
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
    read = {name for node in part.nodes.values() for name in tensors_read(node)}
    for index in reversed(range(len(inputs))):
        if inputs[index].name not in read:
            del part.proto.graph.input[index]
    return Model(part.proto, part.files)

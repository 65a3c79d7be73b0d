"""Read a user's ONNX file into the plain fp32 form that the rest of the package works on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, external_data_helper

from precision_tuner import runtime
from precision_tuner.errors import InputError, summary
from precision_tuner.files import Workspace, sha256
from precision_tuner.graph.editor import WeightFile, name_nodes, with_outputs
from precision_tuner.graph.model import ONNX_DOMAINS, Model, nested_graphs
from precision_tuner.graph.opset import raise_opset
from precision_tuner.graph.widen import widen, widened

_IO_TYPES = {
    TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BOOL,
    TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64,
}  # fmt: skip
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_OLDEST_OPSET = 9  # for the nodes that analysis and rewrites add


@dataclass(frozen=True)
class ModelFiles:
    sha256: str
    weights_sha256: str | None
    weight_files: list[Path]  # the external ones, in the order of their names


def load_model(path: Path, folder: Path) -> tuple[Model, ModelFiles]:
    """Load `path`, keeping a working copy of its weights in `folder`."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node or not proto.graph.output:
            raise DecodeError("it holds no graph")
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        weight_files = _weight_files(proto, path.parent)
        proto = _move_weights(proto, path.parent, folder)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} is not a usable ONNX model: {summary(error)}. Export or download it again, with any external"
            " weight files beside it. If it is a Git LFS pointer, run `git lfs pull`."
        ) from error
    _check_boundary(proto.graph, path)
    widen(proto)
    name_nodes(proto)
    _check_order(proto.graph, path)
    files = ModelFiles(sha256(path), sha256(*weight_files) if weight_files else None, weight_files)
    model = with_outputs(Model(proto, Workspace(folder)), [])
    return _with_custom_types(raise_opset(model, _OLDEST_OPSET, needed_by="Tuning")), files


def _with_custom_types(model: Model) -> Model:
    """ONNX's type inference stops at an operator of another domain, so ask ONNX Runtime what those return."""
    untyped = [
        name for name, node in model.producers.items() if node.domain not in ONNX_DOMAINS and name not in model.types
    ]
    if not untyped:
        return model
    try:
        results = runtime.open_session(with_outputs(model, untyped).path).get_outputs()
    except Exception:
        return model  # making the reference meets the same fault, and explains it
    elements = {f"tensor({name.lower()})": element for name, element in TensorProto.DataType.items()}
    model.proto.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(result.name, elements[result.type], None)
        for result in results
        if result.name in untyped and result.type in elements
    )
    return Model(model.proto, model.files)


def _weight_files(proto: ModelProto, base: Path) -> list[Path]:
    tensors = [tensor for graph in nested_graphs(proto.graph) for tensor in graph.initializer]
    tensors += [entry.t for graph in nested_graphs(proto.graph) for node in graph.node for entry in node.attribute]
    locations = {
        external_data_helper.ExternalDataInfo(tensor).location
        for tensor in tensors
        if external_data_helper.uses_external_data(tensor)
    }
    return [base / location for location in sorted(locations)]


def _move_weights(source: ModelProto, base: Path, folder: Path) -> ModelProto:
    """Turn initializers and Constant nodes alike into fp32 initializers stored under `folder`."""
    graph = source.graph
    outputs = {value.name for value in graph.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        foldable = node.domain in ONNX_DOMAINS and outputs.isdisjoint(node.output)
        if foldable and node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
            constants[node.output[0]] = tensor
        elif foldable and node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        else:
            nodes.append(node)

    weights, stored = WeightFile(Workspace(folder)), []
    for name, original in constants.items():
        tensor = TensorProto()
        tensor.CopyFrom(original)  # reading loads the bytes into the message; a copy frees them at once
        stored.append(weights.store(widened(onnx.numpy_helper.to_array(tensor, str(base))), name))

    inputs = [value for value in graph.input if value.name not in constants]
    described = {*constants, *outputs, *(value.name for value in inputs)}
    annotations = [value for value in graph.value_info if value.name not in described]
    for value in annotations:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")  # often stale after an edit
    plain = onnx.helper.make_graph(
        nodes, graph.name or "model", inputs, graph.output, [], graph.doc_string, annotations, graph.sparse_initializer
    )
    source.ClearField("graph")
    proto = ModelProto()
    proto.CopyFrom(source)
    proto.graph.CopyFrom(plain)
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    external_data_helper.load_external_data_for_model(proto, str(base))  # what attributes and bodies hold
    proto.graph.initializer.extend(stored)
    return proto


def _constant_of(node: onnx.NodeProto) -> TensorProto | None:
    for entry in node.attribute:
        if entry.name == "value":
            return entry.t
        if entry.name.startswith(("value_float", "value_int")):
            dtype = np.float32 if "float" in entry.name else np.int64
            return onnx.numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(entry), dtype))
    return None


def _check_boundary(graph: GraphProto, path: Path) -> None:
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type not in _IO_TYPES:
            raise InputError(
                f"{path}: {onnx.helper.printable_value_info(value)} cannot be tuned. Export the model with inputs and"
                " outputs that are fp32, fp16, integer or boolean tensors."
            )
    for value in graph.input:
        if not value.type.tensor_type.HasField("shape"):
            raise InputError(f"{path}: input {value.name!r} has no rank, which TensorRT needs. Export it with a shape.")


def _check_order(graph: GraphProto, path: Path) -> None:
    known = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    known.update(tensor.values.name for tensor in graph.sparse_initializer)
    for node in graph.node:
        if missing := [name for name in node.input if name not in known]:
            raise InputError(
                f"{path}: node {node.name!r} reads {missing[0]!r} before any node makes it. Export the model again,"
                " or sort it with `polygraphy surgeon sanitize --toposort`."
            )
        known.update(node.output)

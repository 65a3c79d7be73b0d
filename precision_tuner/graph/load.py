"""Read a user's ONNX file into the plain fp32 form that the rest of the package works on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto

from precision_tuner.graph import admit
from precision_tuner.graph.bodies import hoist_weights, name_tensors_apart
from precision_tuner.graph.constants import constants_and_nodes
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.foreign import declare_domains, with_foreign_types
from precision_tuner.graph.model import Model
from precision_tuner.graph.names import name_nodes
from precision_tuner.graph.opset import raise_opset
from precision_tuner.graph.weights import WeightFile, inlined, read_chunks
from precision_tuner.graph.widen import widen, widened
from precision_tuner.system.errors import InputError, summary
from precision_tuner.system.files import Workspace, sha256
from precision_tuner.system.size_limits import GRAPH_BYTES, require_at_most

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_OLDEST_OPSET = 9  # for the nodes that analysis and rewrites add


@dataclass(frozen=True)
class ModelFiles:
    sha256: str
    weights_sha256: str | None
    weight_files: list[Path]  # the external ones, in the order of their names


def weight_files_of(path: Path) -> list[Path]:
    with _reading(path) as proto:
        return admit.weight_files(proto, path)


@contextmanager
def _reading(path: Path) -> Iterator[ModelProto]:
    require_at_most(path.stat().st_size, GRAPH_BYTES, str(path), "bytes", "Save it with external data.")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node or not proto.graph.output:
            raise DecodeError("it holds no graph")
        yield proto
    except (DecodeError, KeyError, TypeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} is not a usable ONNX model: {summary(error)}. Export or download it again, with any external"
            " weight files beside it. If it is a Git LFS pointer, run `git lfs pull`."
        ) from error


def load_model(path: Path, folder: Path) -> tuple[Model, ModelFiles]:
    """Load `path`, keeping a working copy of its weights in `folder`."""
    with _reading(path) as proto:
        admit.require_few_nodes(proto, path)
        declare_domains(proto)
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        if proto.functions:
            raise ValueError("a local function has another opset than the graph")
        admit.require_plain_tensors(proto.graph, path)
        weight_files = admit.weight_files(proto, path)
        name_tensors_apart(proto)
        hoist_weights(proto.graph)
        proto = _move_weights(proto, path.parent, folder)
    widen(proto)
    name_nodes(proto)
    admit.require_order(proto.graph, path)
    files = ModelFiles(sha256(path), sha256(*weight_files) if weight_files else None, weight_files)
    model = with_outputs(Model(proto, Workspace(folder)), [])
    return with_foreign_types(raise_opset(model, _OLDEST_OPSET, needed_by="Tuning")), files


def _move_weights(source: ModelProto, base: Path, folder: Path) -> ModelProto:
    """Turn initializers and Constant nodes alike into fp32 initializers stored under `folder`."""
    graph = source.graph
    constants, nodes = constants_and_nodes(graph, {}, computed={value.name for value in graph.output})
    weights = WeightFile.among(Workspace(folder))
    stored = [weights.store(name, one.dims, map(widened, read_chunks(one, base))) for name, one in constants.items()]

    inputs = [value for value in graph.input if value.name not in constants]
    described = {*constants, *(value.name for value in [*inputs, *graph.output])}
    annotations = [value for value in graph.value_info if value.name not in described]
    for value in annotations:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")  # often stale after an edit
    plain = GraphProto(node=nodes, name=graph.name or "model", input=inputs, output=graph.output)
    plain.MergeFrom(GraphProto(doc_string=graph.doc_string or None, value_info=annotations))
    source.ClearField("graph")
    source.ClearField("training_info")
    proto = ModelProto()
    proto.CopyFrom(source)
    proto.graph.CopyFrom(plain)
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    for tensor in list(admit.external_tensors(proto)):  # what attributes and bodies hold
        tensor.CopyFrom(inlined(tensor, base))
    proto.graph.initializer.extend(stored)
    return proto

"""Refuse, with the reason, a model file that cannot be tuned or must not be read."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from precision_tuner.graph.model import nested_graphs, subgraphs
from precision_tuner.graph.weights import end_in_file, is_external, location
from precision_tuner.system import size_limits
from precision_tuner.system.errors import InputError

_IO_TYPES = {
    TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BOOL,
    TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64,
}  # fmt: skip


def require_few_nodes(proto: ModelProto, path: Path) -> None:
    """Counted with the local functions inlined, which a few nested ones can make astronomical."""
    functions = {(one.domain, one.name, one.overload): one for one in proto.functions}

    @cache
    def in_function(key: tuple[str, str, str]) -> int:
        return count(functions[key].node) if key in functions else 1

    def count(nodes: Iterable[NodeProto]) -> int:
        return sum(
            in_function((node.domain, node.op_type, node.overload)) + sum(count(body.node) for body in subgraphs(node))
            for node in nodes
        )

    try:
        size_limits.require_at_most(count(proto.graph.node), size_limits.NODES, str(path), "nodes", "Tune it in parts.")
    except RecursionError as error:
        raise InputError(f"{path} has a local function that calls itself. Export the model again.") from error


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they stand: among initializers, in attributes or in bodies."""
    for field, value in message.ListFields():
        if field.message_type is not None and field.name not in ("input", "output", "value_info"):
            for part in [value] if isinstance(value, Message) else value:
                if not isinstance(part, TensorProto):
                    yield from external_tensors(part)
                elif is_external(part):
                    yield part


def weight_files(proto: ModelProto, path: Path) -> list[Path]:
    """In the order of their names. The Hugging Face cache links a model and its weights into one other folder."""
    needed: dict[str, int] = {}
    for tensor in external_tensors(proto):
        needed[location(tensor)] = max(end_in_file(tensor), needed.get(location(tensor), 0))
    for name, size in needed.items():
        file = (path.parent / name).resolve()
        is_beside_linked_model = file.parent == path.resolve().parent and ".." not in Path(name).parts
        if Path(name).is_absolute() or not (file.is_relative_to(path.parent.resolve()) or is_beside_linked_model):
            raise InputError(
                f"{path} takes weights from {name}, which leads outside its folder. Copy them into that folder, or"
                " save the model again."
            )
        if not file.is_file() or file.stat().st_size < size:
            raise ValueError(f"its weight file {name} is {'cut short' if file.is_file() else 'missing'}")
    return [path.parent / name for name in sorted(needed)]


def require_plain_tensors(graph: GraphProto, path: Path) -> None:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    for value in [*inputs, *graph.output]:
        if value.type.tensor_type.elem_type not in _IO_TYPES:
            raise InputError(
                f"{path}: {onnx.helper.printable_value_info(value)} cannot be tuned. Export the model with inputs and"
                " outputs that are fp32, fp16, integer or boolean tensors."
            )
    for value in inputs:
        if not value.type.tensor_type.HasField("shape"):
            raise InputError(f"{path}: input {value.name!r} has no rank, which TensorRT needs. Export it with a shape.")
    if any(body.sparse_initializer for body in nested_graphs(graph)):
        raise InputError(f"{path} has sparse weights, which TensorRT does not read. Export it with dense ones.")


def require_order(graph: GraphProto, path: Path) -> None:
    known = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if missing := [name for name in node.input if name not in known]:
            raise InputError(
                f"{path}: node {node.name!r} reads {missing[0]!r} before any node makes it. Export the model again,"
                " or sort it with `polygraphy surgeon sanitize --toposort`."
            )
        known.update(node.output)

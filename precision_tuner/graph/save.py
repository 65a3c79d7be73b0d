"""Write a model as a file that stands on its own."""

from collections.abc import Callable
from pathlib import Path

import onnx

from precision_tuner.graph.model import Model
from precision_tuner.graph.weights import WeightFile, inlined, is_external
from precision_tuner.system.files import staged

# Protobuf ends at 2 GiB, and the rest is room for the graph.
EMBEDDED_BYTES = 1_900_000_000


def needs_weight_file(model: Model) -> bool:
    return model.weight_bytes > EMBEDDED_BYTES


def weights_path(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


def save_model(
    model: Model, path: Path, metadata: dict[str, str], finish: Callable[[Path], None] = lambda _: None
) -> None:
    """Weights too large for one file go to `weights_path`. `finish` gets the graph's file before it is in place."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    onnx.helper.set_model_props(proto, {entry.key: entry.value for entry in proto.metadata_props} | metadata)
    is_large = needs_weight_file(model)
    with staged(path) as stand_in:
        weights = WeightFile(weights_path(stand_in))
        for tensor in filter(is_external, proto.graph.initializer):
            if is_large:
                tensor.CopyFrom(weights.store(tensor.name, tensor.dims, model.chunks(tensor.name)))
            else:
                tensor.CopyFrom(inlined(tensor, model.files.folder))
        onnx.save(proto, stand_in, format="protobuf")
        finish(stand_in)

"""Write a model as a file that stands on its own."""

from pathlib import Path

import onnx

from precision_tuner.files import staged
from precision_tuner.graph.model import Model

# Protobuf ends at 2 GiB; the rest is room for the graph.
_EMBEDDED_WEIGHT_BYTES = 1_900_000_000


def save_model(model: Model, path: Path, metadata: dict[str, str]) -> None:
    """Weights too large for one file go to `<path>.data`."""
    proto = onnx.load(model.path)
    onnx.helper.set_model_props(proto, {entry.key: entry.value for entry in proto.metadata_props} | metadata)
    external = model.weight_bytes > _EMBEDDED_WEIGHT_BYTES
    with staged(path) as stand_in:
        if external:
            for tensor in proto.graph.initializer:
                if onnx.external_data_helper.uses_external_data(model.constants[tensor.name]):
                    onnx.external_data_helper.set_external_data(tensor, f"{path.name}.data")
        onnx.save(proto, stand_in, format="protobuf")

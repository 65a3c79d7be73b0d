"""Read and write the tensors that lie beside a graph, without passing large ones through protobuf."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from precision_tuner.system.files import Workspace

INLINE_BYTES = 4096  # shape inference reads small constants, so they stay in the graph
_CHUNK_VALUES = 2**22
_DENSEST_PACKING = 4  # values per byte
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_Values = NDArray[np.generic]


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def location(tensor: TensorProto) -> str:
    return _entries(tensor).get("location", "")


def byte_size(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def end_in_file(tensor: TensorProto) -> int:
    """The least size of the file that holds an external tensor."""
    entries = _entries(tensor)
    least = byte_size(tensor) // (1 if tensor.data_type in _FLOATS else _DENSEST_PACKING)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", least))
    if min([offset, *tensor.dims]) < 0 or length < least:
        raise ValueError(f"the size of {tensor.name!r} does not fit its shape")
    return offset + length


def read_values(tensor: TensorProto, folder: Path) -> _Values:
    if not _is_plain_on_disk(tensor):
        return onnx.numpy_helper.to_array(inlined(tensor, folder))
    return _read_floats(tensor, folder, 0, math.prod(tensor.dims)).reshape(tensor.dims)


def read_chunks(tensor: TensorProto, folder: Path) -> Iterator[_Values]:
    """Its values in order, so that a table of gigabytes is never in memory whole."""
    count = math.prod(tensor.dims)
    if count <= _CHUNK_VALUES or not _is_plain_on_disk(tensor):
        yield read_values(tensor, folder)
        return
    for start in range(0, count, _CHUNK_VALUES):
        yield _read_floats(tensor, folder, start, min(_CHUNK_VALUES, count - start))


def inlined(tensor: TensorProto, folder: Path) -> TensorProto:
    if not is_external(tensor):
        return tensor
    entries = _entries(tensor)
    with (folder / location(tensor)).open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        content = stream.read(min(int(entries.get("length", byte_size(tensor))), byte_size(tensor)))
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _is_plain_on_disk(tensor: TensorProto) -> bool:
    """Some other types pack several values into a byte."""
    return is_external(tensor) and tensor.data_type in _FLOATS


def _read_floats(tensor: TensorProto, folder: Path, start: int, count: int) -> _Values:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    offset = int(_entries(tensor).get("offset", 0)) + start * dtype.itemsize
    return np.fromfile(folder / location(tensor), np.uint8, count * dtype.itemsize, offset=offset).view(dtype)


class WeightFile:
    """Takes the large tensors of a graph in the same folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @classmethod
    def among(cls, files: Workspace) -> "WeightFile":
        return cls(files.new_file(".weights"))

    def store(self, name: str, dims: Iterable[int], chunks: Iterable[_Values]) -> TensorProto:
        rest = iter(chunks)
        first = next(rest)
        element = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
        tensor = TensorProto(name=name, data_type=element, dims=dims, data_location=TensorProto.EXTERNAL)
        if byte_size(tensor) <= INLINE_BYTES or element == TensorProto.STRING:
            return onnx.numpy_helper.from_array(first, name)
        with self._path.open("ab") as stream:
            offset = stream.tell()
            for chunk in chain([first], rest):
                stream.write(chunk.tobytes() if element in _FLOATS else onnx.numpy_helper.from_array(chunk).raw_data)
            length = stream.tell() - offset
        for key, value in {"location": self._path.name, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

"""The arrays in each kind of data file. None is ever unpickled."""

import base64
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from precision_tuner.graph.decoder import is_cache
from precision_tuner.graph.model import Array, InputSpec
from precision_tuner.graph.weights import is_external
from precision_tuner.samples.shapes import format_shape
from precision_tuner.system.errors import InputError, summary

Arrays = Mapping[str, Callable[[], Array]]  # read only if the model takes them
HOW_TO_SAVE = "Save each sample with `numpy.savez(path, **inputs)`."
_FEWEST_TO_JUDGE = 8
_ABSURD = 1e15
_HEADERS = (b"\x93NUMPY", b"PK\x03\x04")
_HEADING_BYTES = 4096
_ENCODED_ARRAY = re.compile(rb'"(array|tensor)"\s*:\s*"')
_FAULTS = (
    DecodeError, EOFError, KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile,
    zlib.error,
)  # fmt: skip


@contextmanager
def _reading(file: Path, kind: str, remedy: str = HOW_TO_SAVE) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise InputError(f"{file} is not {kind}: {summary(error)}. {remedy}") from error


_reading_npz = partial(_reading, kind="an .npz file of plain arrays")


def unpacked_bytes(file: Path) -> int:
    if file.suffix.lower() != ".npz":
        return file.stat().st_size
    with _reading_npz(file), zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def npz_arrays(file: Path) -> Arrays:
    def read(member: str) -> Array:
        with _reading_npz(file), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            return _npy(stream)

    with _reading_npz(file), zipfile.ZipFile(file) as archive:
        return {member.removesuffix(".npy"): partial(read, member) for member in archive.namelist()}


def npy_array(file: Path) -> Array:
    with _reading(file, "an .npy file of a plain array"), file.open("rb") as stream:
        return _npy(stream)


def _npy(stream: IO[bytes]) -> Array:
    return np.lib.format.read_array(stream, allow_pickle=False)


def onnx_tensor(file: Path) -> tuple[str, Array]:
    """With the name that it gives itself, which may be empty."""
    with _reading(file, "an ONNX tensor that holds its own values"):
        tensor = onnx.load_tensor(file, format="protobuf")
        if is_external(tensor):
            raise ValueError("it refers to another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)


def raw_array(file: Path, spec: InputSpec, dims: tuple[int | str, ...]) -> Array:
    """As trtexec's --loadInputs takes it: values with no shape or type. TensorRT 8.6 binds int64 as int32."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        if stream.read(len(_HEADERS[0])).startswith(_HEADERS):
            raise InputError(
                f"{file} is no raw file, but one that NumPy or PyTorch saved. Give it its own suffix (.npy or .npz), or"
                " write it with `array.tofile(path)`."
            )
    if not size and 0 not in dims and not is_cache(spec.name):
        raise InputError(f"{file} is empty. Write it again, or if {spec.name!r} really is empty, save it as .npy.")
    dtypes = [spec.dtype, np.dtype(np.int32)] if spec.dtype == np.int64 else [spec.dtype]
    known = math.prod(dim for dim in dims if isinstance(dim, int))
    unknown = sum(isinstance(dim, str) for dim in dims)
    if unknown > (len(dtypes) == 1):
        raise InputError(f"{file} does not say its shape. Give that of {spec.name!r} with --opt-shapes.")
    for dtype in dtypes:
        if size == known * dtype.itemsize or (unknown and known and size % (known * dtype.itemsize) == 0):
            values = np.fromfile(file, dtype)
            if (unknown or dtype != spec.dtype) and _looks_twice_as_wide(values):
                raise InputError(
                    f"{file} would be {spec.name!r} as {dtype}, but seems to hold half as many 64-bit values. Check"
                    " its type and --opt-shapes, or save it as .npy, which records both."
                )
            return values.reshape([-1 if isinstance(dim, str) else dim for dim in dims])
    raise InputError(
        f"{file} has {size} bytes, which does not fit {spec.name!r} as {spec.dtype} of shape {format_shape(dims)}."
        " Write it with `array.tofile(path)` in that type and shape."
    )


def _looks_twice_as_wide(values: Array) -> bool:
    """Then every other value is zero, or else noise of any size."""
    if values.itemsize != 4 or values.size % 2 or values.size < _FEWEST_TO_JUDGE:
        return False
    low, high = values[::2], values[1::2]
    if values.dtype.kind == "i":
        return bool(low.any() and not high.any())
    with np.errstate(invalid="ignore"):
        return bool(not np.abs(low).max() < _ABSURD and np.abs(high).max() < _ABSURD)


def is_polygraphy_inputs(file: Path) -> bool:
    if file.suffix.lower() != ".json":
        return False
    with file.open("rb") as stream:
        heading = stream.read(_HEADING_BYTES).replace(b"\0", b"")  # in any Unicode encoding
    return bool(_ENCODED_ARRAY.search(heading)) and b'"lst"' not in heading  # which lists a run's outputs


def polygraphy_samples(file: Path) -> list[Arrays]:
    """From `polygraphy run --save-inputs`, or `save_json` on a list of feed dictionaries."""
    remedy = "Save NumPy arrays with `polygraphy run --save-inputs`."
    reading = partial(_reading, file, "a Polygraphy file of NumPy inputs", remedy)

    def read(entry: Any) -> Array:
        with reading():
            entry = entry.get("values", entry) if isinstance(entry, dict) else {}
            if "array" not in entry:
                raise ValueError(f"it holds {'a pickled PyTorch tensor' if 'tensor' in entry else 'plain JSON values'}")
            return _npy(BytesIO(base64.b64decode(entry["array"], validate=True)))

    with reading():
        feeds = json.loads(file.read_bytes())
        feeds = [dict(feed) for feed in (feeds if isinstance(feeds, list) else [feeds])]
        if any(feed.get("polygraphy_class") == "RunResults" for feed in feeds):
            raise ValueError("it holds outputs")
        feeds = [dict(feed["outputs"] if feed.get("polygraphy_class") else feed) for feed in feeds]
        return [{name: partial(read, entry) for name, entry in feed.items()} for feed in feeds]

"""Read samples from .npz files and check them against the model's inputs."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from precision_tuner.errors import InputError, suggestion, summary
from precision_tuner.graph.model import Array, InputSpec, Tensors
from precision_tuner.samples.shapes import format_shape

_HOW_TO_SAVE = "Save each sample with `numpy.savez(path, **inputs)`."


def sample_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no data at {path}. Give --data a folder of .npz files, one sample each.")
    if path.is_file():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and not file.name.startswith("."))
    if not files:
        raise InputError(f"{path} holds no .npz files. {_HOW_TO_SAVE}")
    return files


def read_sample(file: Path, inputs: Mapping[str, InputSpec], constants: Collection[str] = ()) -> Tensors:
    """Arrays that the model does not take, such as labels, are ignored."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            if missing := [name for name in inputs if name not in archive]:
                spare = [name for name in archive if name not in inputs]
                near = suggestion(missing[0], spare).replace("Did you mean", "Should it replace")
                raise InputError(
                    f"{file} has no array {missing[0]!r}.{near} It holds {', '.join(archive) or 'nothing'}; the model"
                    f" takes {', '.join(inputs)}. {_HOW_TO_SAVE}"
                )
            if fixed := [name for name in archive if name in constants]:
                raise InputError(
                    f"{file} gives {fixed[0]!r}, but the model holds a value for it, which TensorRT takes as a"
                    " constant. Remove it from the samples, or export the model with it as a required input."
                )
            arrays = {name: np.asarray(archive[name]) for name in inputs}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is not an .npz file of plain arrays: {summary(error)}. {_HOW_TO_SAVE}") from error
    return {name: _conformed(array, inputs[name], file) for name, array in arrays.items()}


def _conformed(array: Array, spec: InputSpec, file: Path) -> Array:
    if not spec.accepts(array.shape):
        raise InputError(
            f"{file}: {spec.name!r} has shape {format_shape(array.shape)}, but the model takes"
            f" {format_shape(spec.dims)}. Save it in that shape, batch dimension included."
        )
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype, order="C", copy=False)
        # Floats may round. Pixels saved as uint8 for a float input have most likely missed their preprocessing.
        only_rounded = array.dtype.kind == spec.dtype.kind == "f" and np.array_equal(
            np.isinf(converted), np.isinf(array)
        )
        raw_pixels = array.dtype == np.uint8 and spec.dtype.kind == "f" and array.max(initial=0) > 1
        if only_rounded or (np.array_equal(converted, array) and not raw_pixels):
            return converted
    raise InputError(
        f"{file}: {spec.name!r} is {array.dtype}, but the model takes {spec.dtype}."
        " Save it as the model will receive it."
    )

"""Which files make up which sample."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from precision_tuner.errors import InputError
from precision_tuner.graph.model import Array, InputSpec
from precision_tuner.samples import formats
from precision_tuner.samples.formats import Arrays
from precision_tuner.samples.shapes import Axis

_ONE_ARRAY = (".npy", ".pb", ".bin", ".raw", ".dat")
_BY_POSITION = re.compile(r"input_(\d+)")
_FORMS = "Give --data a folder of .npz files, one sample each, or another form that docs/data.md lists."


@dataclass(frozen=True)
class Stored:
    """A file of whole samples, or the files that each hold one array of a sample."""

    path: Path  # the file, or the folder of the files
    files: list[Path]


def find_stored(data: Path, inputs: Mapping[str, InputSpec]) -> list[Stored]:
    """In the order of their names."""
    if not data.exists():
        raise InputError(f"There is no data at {data}. {_FORMS}")
    if not data.is_dir():
        return [Stored(data, [data])]
    if archives := _files_in(data, [".npz"]):
        return [Stored(file, [file]) for file in archives]
    folders = [Stored(folder, files) for folder in _visible(data) if (files := _array_files(folder, inputs))]
    named = _array_files(data, inputs)
    loose = [file for file in _files_in(data, _ONE_ARRAY) if not file.name.startswith("output")]
    if folders and not named:
        return folders
    if len(inputs) == 1 and loose:
        return [Stored(file, [file]) for file in loose]
    if named:
        return [Stored(data, named)]
    if files := _files_in(data, [".json"]):
        return [Stored(file, [file]) for file in files]
    naming = f" Give each sample a folder, and name its files after the inputs: {', '.join(inputs)}." if loose else ""
    raise InputError(f"{data} holds no .npz files, and no other samples.{naming} {_FORMS}")


def possible_sample_files(data: Path) -> list[Path]:
    """All that `find_stored` may return, for any model."""
    if not data.is_dir():
        return [data]
    if archives := _files_in(data, [".npz"]):
        return archives
    inner = [file for folder in _visible(data) if folder.is_dir() for file in _files_in(folder, _ONE_ARRAY)]
    return inner + _files_in(data, [*_ONE_ARRAY, ".json"])


def samples_in(stored: Stored, inputs: Mapping[str, InputSpec], sizes: dict[Axis, int]) -> Iterator[tuple[str, Arrays]]:
    """Each with its name. `sizes` are those stated for raw files."""
    path, suffix = stored.path, stored.path.suffix.lower()
    name = path.name or path.resolve().name
    if path.is_dir() or suffix in _ONE_ARRAY:
        only = next(iter(inputs)) if len(inputs) == 1 and not path.is_dir() else None
        arrays = {}
        for file in stored.files:
            key = only or _input_of(file, inputs) or file.stem
            if key in arrays:
                raise InputError(f"{path} holds two files for {key!r}. Remove {file.name} or the other.")
            arrays[key] = partial(_array, file, inputs.get(key), sizes)
        yield name, arrays
    elif suffix == ".json":
        yield from numbered(name, formats.polygraphy_samples(path))
    else:
        yield name, formats.npz_arrays(path)


def numbered(name: str, samples: Iterable[Arrays]) -> Iterator[tuple[str, Arrays]]:
    return ((f"{name}[{index}]", arrays) for index, arrays in enumerate(samples))


def _array(file: Path, spec: InputSpec | None, sizes: dict[Axis, int]) -> Array:
    assert spec is not None
    if file.suffix.lower() == ".npy":
        return formats.npy_array(file)
    if file.suffix.lower() == ".pb":
        return formats.onnx_tensor(file)[1]
    return formats.raw_array(file, spec, tuple(sizes.get((spec.name, axis), dim) for axis, dim in enumerate(spec.dims)))


def _input_of(file: Path, inputs: Mapping[str, InputSpec]) -> str | None:
    """By the name in it, by its own name, where any sign stands for any other, or by the number in `input_N`."""
    position = _BY_POSITION.fullmatch(file.stem)
    if position and file.suffix.lower() == ".pb" and (name := formats.onnx_tensor(file)[0]) in inputs:
        return name
    alike = [name for name in inputs if _letters(name) == _letters(file.stem)]
    if file.stem in inputs or len(alike) == 1:
        return file.stem if file.stem in inputs else alike[0]
    return list(inputs)[int(position[1])] if position and int(position[1]) < len(inputs) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _array_files(folder: Path, inputs: Mapping[str, InputSpec]) -> list[Path]:
    return [file for file in _files_in(folder, _ONE_ARRAY) if _input_of(file, inputs)] if folder.is_dir() else []


def _files_in(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    return [file for file in _visible(folder) if file.suffix.lower() in suffixes and file.is_file()]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))

"""Which files make up which sample. Every file under `--data` is read, named as skipped, or refused."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from precision_tuner.graph.model import Array, Inputs, InputSpec
from precision_tuner.samples import formats
from precision_tuner.samples.formats import Arrays
from precision_tuner.samples.raw import kind_of
from precision_tuner.samples.shapes import Axis
from precision_tuner.system.errors import InputError

_ONE_ARRAY = (".npy", ".pb", ".bin", ".raw", ".dat")
_NO_SAMPLES = ("readme", "license", "licence", "vocab.txt", "merges.txt")
_BY_POSITION = re.compile(r"input_(\d+)")
_FORMS = "Give --data a folder of .npz files, one sample each, or another form that docs/data.md lists."


@dataclass(frozen=True)
class Stored:
    """A file of whole samples, or the files that each hold one array of a sample."""

    path: Path  # the file, or the folder of the files
    files: list[Path]


def find_stored(data: Path, inputs: Inputs, weights: Collection[str]) -> tuple[list[Stored], list[Path]]:
    """The samples in the order of their names, and what else lies there, such as the model's `weights`."""
    if not data.exists():
        raise InputError(f"There is no data at {data}. {_FORMS}")
    if not data.is_dir():
        return [Stored(data, [data])], []
    entries = list(_walk(data))
    files = [path for path in entries if not _is_hidden(path) and os.path.realpath(path) not in weights]
    files = [path for path in files if not _is_empty_folder(path)]
    if unreadable := [path for path in files if not path.is_file()]:
        raise InputError(f"{unreadable[0]} is a broken link, or cannot be read. Restore it, or remove it.")
    stored = [Stored(file, [file]) for file in files if _holds_whole_samples(file, data, inputs)]
    arrays: dict[Path, list[Path]] = {}
    for file in files:
        if file.suffix.lower() in _ONE_ARRAY and (not _is_an_output(file) or _input_of(file, inputs)):
            arrays.setdefault(file.parent, []).append(file)
    loose = arrays.pop(data, [])
    stored += _sample_folders(arrays, inputs, beside_others=bool(stored))
    named = [file for file in loose if _input_of(file, inputs)]
    if stored and named:
        raise InputError(
            f"{named[0]} is named after an input, but lies beside other samples such as {stored[0].path.name}. Give it"
            " a folder of its own, or remove it."
        )
    if len(inputs) == 1 and 0 < len(stored) <= len(loose):
        raise InputError(
            f"{data} holds loose arrays such as {loose[0].name}, and also {stored[0].files[0].relative_to(data)}."
            " Either could be the samples, so move the others away."
        )
    stored = sorted(stored, key=lambda one: one.path) or _loose_samples(data, files, loose, named, inputs)
    read = {file for one in stored for file in one.files}
    return stored, sorted((path for path in entries if path not in read), key=_is_an_output)


def _holds_whole_samples(file: Path, data: Path, inputs: Inputs) -> bool:
    """In a subfolder, an .npz file without any of the inputs may hold expected outputs."""
    if file.suffix.lower() == ".npz":
        return file.parent == data or not inputs.keys().isdisjoint(formats.npz_arrays(file))
    return formats.is_polygraphy_inputs(file)


def _sample_folders(arrays: dict[Path, list[Path]], inputs: Inputs, *, beside_others: bool) -> list[Stored]:
    folders = [Stored(folder, [file for file in files if _input_of(file, inputs)]) for folder, files in arrays.items()]
    misnamed = [one.path for one in folders if not one.files]
    if misnamed and (len(misnamed) < len(folders) or not beside_others):
        raise InputError(
            f"{arrays[misnamed[0]][0]} is named after no input, so its folder is no sample. Name its files after the"
            f" inputs ({', '.join(inputs)}), or move the folder away."
        )
    return [one for one in folders if one.files]


def _loose_samples(data: Path, files: list[Path], loose: list[Path], named: list[Path], inputs: Inputs) -> list[Stored]:
    if len(inputs) == 1 and loose:
        return [Stored(file, [file]) for file in loose]
    if named:
        return [Stored(data, named)]
    if others := [file for file in files if file.suffix.lower() == ".json" and file.parent == data]:
        return [Stored(file, [file]) for file in others]  # whose reader says what is wrong with them
    naming = f" Give each sample a folder, and name its files after the inputs: {', '.join(inputs)}." if loose else ""
    raise InputError(f"{data} holds no .npz files, and no other samples.{naming} {_FORMS}")


def possible_sample_files(data: Path) -> list[Path]:
    """All that `find_stored` may read, for any model."""
    if not data.is_dir():
        return [data]
    files = [path for path in _walk(data) if not _is_hidden(path) and path.is_file()]
    return [one for one in files if one.suffix.lower() in (".npz", *_ONE_ARRAY) or formats.is_polygraphy_inputs(one)]


def find_raw(data: Path) -> tuple[list[Path], list[Path]]:
    """The files of raw data, if there are no tensors, and what else lies there. Text beside pictures is a label."""
    if not data.is_dir():
        return [data] * bool(data.exists() and kind_of(data)), []
    entries = [] if possible_sample_files(data) else list(_walk(data))
    files = [path for path in entries if not _is_hidden(path) and kind_of(path)]
    media = [path for path in files if kind_of(path) != "text"]
    files = media or [path for path in files if not path.name.lower().startswith(_NO_SAMPLES)]
    if other := next((path for path in files if kind_of(path) != kind_of(files[0])), None):
        raise InputError(f"{data} holds both {files[0].name} and {other.name}. Give a folder with one kind of data.")
    return files, sorted(set(entries) - set(files))


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Through links. A folder stands for its files if it is hidden, empty or unreadable, or leads back up."""
    above |= {os.path.realpath(folder)}
    for path in sorted(folder.iterdir()):
        is_open = path.is_dir() and not _is_hidden(path) and os.access(path, os.R_OK | os.X_OK)
        yield from (list(_walk(path, above)) if is_open and os.path.realpath(path) not in above else []) or [path]


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.X_OK) and not any(path.iterdir())


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "lost+found")


def _is_an_output(path: Path) -> bool:
    return path.name.startswith("output")


def samples_in(stored: Stored, data: Path, inputs: Inputs, sizes: dict[Axis, int]) -> Iterator[tuple[str, Arrays]]:
    """Each with its name. `sizes` are those stated for raw files."""
    path, suffix = stored.path, stored.path.suffix.lower()
    name = (path.name or path.resolve().name) if path == data else path.relative_to(data).as_posix()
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


def _input_of(file: Path, inputs: Inputs) -> str | None:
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
